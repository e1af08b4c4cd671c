"""The job `guard`: updates the guardrails' sequential tests, and disables the variants that they catch.

It disables each variant once, so that an operator can enable it again. It retracts a catch that the whole
window does not bear out.
"""

from collections import defaultdict

import numpy as np
from msgspec.structs import replace

from whicharm.history import jobs, progress, recaps, sequential_tests, totals
from whicharm.history.changes import Author
from whicharm.history.progress import Catch, MetricProgress
from whicharm.inference.guardrails import Harm
from whicharm.inference.sequential_test import SequentialTest
from whicharm.model.clock import in_words
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.writer.amending import amend
from whicharm.writer.comparing import Comparer
from whicharm.writer.jobs import Turn
from whicharm.writer.notices import notify, request_announcement

_LONGEST_PAUSE_MS = 10_000


def guard(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    was_requested = jobs.clear_request(connection, experiment, "guard")
    state = progress.read(connection, experiment)
    comparer = Comparer(turn, experiment, state)
    tests = {metric: comparer.update(metric) for metric in experiment.guardrails}
    state.guard_at_ms = comparer.next_due_ms(experiment.guardrails, _LONGEST_PAUSE_MS)
    reasons: defaultdict[int, list[str]] = defaultdict(list)  # by the id of the variant to disable
    if comparer.is_behind:
        jobs.request(connection, experiment, "guard")  # the past must not be acted on as if it were now
    elif experiment.definition.state != "archived" and (was_requested or any(tests.values())):
        for metric, updated in tests.items():
            extremes = totals.read(connection, experiment, metric).extremes
            test = updated or sequential_tests.read(connection, experiment, metric, extremes)
            _retract(turn, experiment, metric, test, state.of(metric))
            for variant, finding in _catch(turn, experiment, metric, test, state.of(metric)).items():
                reasons[variant].append(finding)
        request_announcement(connection, experiment)
        if experiment.definition.auto_conclude:
            jobs.request(connection, experiment, "end")
    progress.write(connection, state)
    if was_requested or any(tests.values()):
        recaps.outdate(connection, experiment.id)
    if reasons:
        variants = tuple(
            replace(variant, enabled=False) if variant_id in reasons else variant
            for variant_id, variant in experiment.variants.items()
        )
        author = Author(reason=" ".join(finding for findings in reasons.values() for finding in findings))
        amend(connection, experiment, replace(experiment.definition, variants=variants), turn.now_ms, author)


def _catch(
    turn: Turn, experiment: Experiment, metric: Metric, test: SequentialTest, own: MetricProgress
) -> dict[int, str]:
    """Records and announces the variants newly shown to do harm. Returns why to disable each, by its id."""
    roster, may_disable, findings = experiment.roster, experiment.definition.state != "concluded", {}
    harm = Harm(test, metric, roster.control, len(experiment.guardrails))
    # Young trials have misled about a retracted variant before.
    is_caught = harm.shown & roster.enabled & (harm.is_whole | ~np.isin(roster.ids, own.retracted))
    for slot in np.flatnonzero(is_caught).tolist():
        variant, name = roster.ids[slot], roster.names[slot]
        if variant in (own.stopped if may_disable else own.harmed):
            continue
        by = f" by over {100 * metric.tolerance:g}%" if metric.tolerance else ""
        horizon_ms = sequential_tests.ages_of(experiment, metric)[harm.horizon[slot]]
        when = "" if harm.is_whole[slot] else f", in the first {in_words(horizon_ms / 1000)} after a visit"
        own_title, control = roster.titles[slot], roster.titles[roster.control]
        finding = (
            f"The guardrail “{metric.name}” showed “{own_title}” to be worse than “{control}”{by}{when}."
        )
        own.harmed = sorted({*own.harmed, variant})
        own.retracted = [each for each in own.retracted if each != variant]
        own.catches[variant] = Catch(int(test.trials[slot]), float(harm.past_tolerance[slot]))
        if may_disable:
            own.stopped.append(variant)
            findings[variant] = finding
        outcome = "It is now disabled." if may_disable else "The test is over, so nothing was changed."
        data = {"metric": metric.name, "variant": name, "disabled": may_disable}
        notify(turn.connection, experiment, "guardrail_tripped", turn.now_ms, f"{finding} {outcome}", **data)
    return findings


def _retract(
    turn: Turn, experiment: Experiment, metric: Metric, test: SequentialTest, own: MetricProgress
) -> None:
    """Retracts and announces each catch whose trials are final by now, and refute it."""
    roster = experiment.roster
    for variant, catch in list(own.catches.items()):
        slot, harm = roster.slot_of[variant], Harm(test, metric, roster.control, len(experiment.guardrails))
        if test.final_trials[slot] >= catch.trials and harm.refutes(catch.harm)[slot]:
            del own.catches[variant]
            own.harmed = [each for each in own.harmed if each != variant]
            own.stopped = [each for each in own.stopped if each != variant]
            own.retracted = sorted({*own.retracted, variant})
            name = roster.names[slot]
            text = (
                f"The guardrail `{metric.name}` caught “{name}” on early results, which the whole window has"
                " not borne out." + " You can enable it again." * (not roster.enabled[slot])
            )
            data = {"metric": metric.name, "variant": name}
            notify(turn.connection, experiment, "guardrail_retracted", turn.now_ms, text, **data)
