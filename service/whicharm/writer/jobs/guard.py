"""The job `guard`: disables variants that fail a guardrail, once each, so an operator can re-enable them."""

from collections import defaultdict
from itertools import compress

from msgspec.structs import replace

from whicharm.history import jobs, ledgers, progress
from whicharm.history.experiments import Author
from whicharm.inference.guardrails import harm
from whicharm.model.metric import Metric
from whicharm.writer.amending import amend
from whicharm.writer.jobs import Turn
from whicharm.writer.notices import notify


def guard(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    jobs.clear_request(connection, experiment, "guard")
    if experiment.definition.state == "archived":
        return
    state, may_disable = progress.read(connection, experiment), experiment.definition.state != "concluded"
    roster = experiment.roster
    reasons: defaultdict[int, list[str]] = defaultdict(list)  # by the id of the variant to disable
    for metric in experiment.guardrails:
        own, test = state.of(metric), ledgers.read(connection, experiment, metric).test
        shown = harm(test, metric, roster.control, len(experiment.guardrails)).shown
        for variant in compress(roster.ids, shown & roster.enabled):
            name = experiment.definition.variants[variant].name
            finding = _finding(metric, name, roster.names[roster.control])
            if variant in (own.stopped if may_disable else own.harmed):
                continue
            own.harmed = sorted({*own.harmed, variant})
            if may_disable:
                own.stopped.append(variant)
                reasons[variant].append(finding)
            outcome = "It is now disabled." if may_disable else "The test is over, so nothing was changed."
            data = {"metric": metric.name, "variant": name, "disabled": may_disable}
            notify(connection, experiment, "guardrail_tripped", turn.now_ms, f"{finding} {outcome}", **data)
    progress.write(connection, state)
    if reasons:
        variants = tuple(
            replace(variant, enabled=False) if position in reasons else variant
            for position, variant in enumerate(experiment.definition.variants)
        )
        author = Author(reason=" ".join(finding for findings in reasons.values() for finding in findings))
        amend(connection, experiment, replace(experiment.definition, variants=variants), turn.now_ms, author)


def _finding(metric: Metric, worse: str, control: str) -> str:
    by = f" by over {100 * metric.tolerance:g}%" if metric.tolerance else ""
    return f"The guardrail `{metric.name}` showed “{worse}” to be worse than “{control}”{by}."
