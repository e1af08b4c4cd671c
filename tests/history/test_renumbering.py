"""Retiring variants leaves the others' rollups, and the gain, as disabling them would."""

from contextlib import closing
from random import Random

import numpy as np
import pytest

from tests.support.service import Service
from tests.support.traffic import play
from whicharm.history import breakdowns, totals
from whicharm.live.store import connect
from whicharm.reports.report import Results

RATES = dict(zip("abcdefg", (0.5, 0.1, 0.6, 0.2, 0.3, 0.5, 0.2), strict=True))
# By turn: the variant that leaves, and the one that comes.
CHANGES = {2: "ae", 3: "df", 6: "eg"}
CASES = {
    "clicks": {"segments": ["x", "y"], "metrics": [{"name": "saved", "guardrail": {"tolerance": 5}}]},
    "amounts": {"reward_range": [0, 50], "aggregate": "sum", "attributes": ["kind"], "control": "b"},
    "means": {"reward_range": [0, 50], "aggregate": "mean"},
    "features": {"features": ["kind"], "control": "b"},
    "duel": {"kind": "duel", "attributes": ["kind"], "control": "b"},
}


def run(service, switch, fields):
    """Plays an even split whose rewards come up to two turns late, and so often after a retirement."""
    definition = service.create(variants=list("abcd"), policy="uniform", window_seconds=50, **fields)
    luck, waiting = Random(0), []
    for turn in range(9):
        kind = "xy"[turn % 2]
        visitor = {"segment": kind if definition["segments"] else None, "context": {"kind": kind}}
        service.parts.chooser.random.seed(turn)
        for decision in service.choose_many(200, **visitor):
            reward = {"decision_id": decision["decision_id"]}
            is_success = luck.random() < RATES[decision["variant"]]
            if "rival" in decision:
                rewards = [reward | {"preferred": decision["variant" if is_success else "rival"]}]
            else:
                amount = luck.uniform(1, 50 if kind == "x" else 5) if "reward_range" in fields else 1
                rewards = [reward | {"reward": amount, "event_id": 1}] * is_success
                rewards += [reward | {"metric": "saved"}] * (is_success and "metrics" in fields)
            waiting += [(turn + luck.randrange(3), each) for each in rewards]
        if turn in CHANGES:
            service.patch(variants=[{"name": CHANGES[turn][0]} | switch, CHANGES[turn][1]])
        service.clock.advance(20)
        service.ok("POST", "/reward/batch", {"requests": [each for due, each in waiting if due == turn]})
        service.drain()
    service.clock.advance(600)
    assert service.audit().faults == []
    return service.report(), [row | {"decision_id": None} for row in service.history()]


def arrays(service):
    """Returns the rollups of the enabled variants."""
    experiment, found = service.parts.reports.experiment("test"), {}
    kept = np.flatnonzero(experiment.roster.enabled)
    with service.database.reading() as connection:
        results = Results(connection, experiment, service.clock())
        for each in (results.main, *results._further):
            found |= {
                f"{each.metric.name} {name}": np.array(array)[..., kept]
                for name, array in (
                    ("counts", each.totals.counts),
                    ("cohorts", each.cohorts.totals()),
                    ("trials", each.test.pairs.trials),
                    ("pairs", each.test.pairs.sums[..., kept, :]),
                )
            }
            found[f"{each.metric.name} extremes"] = each.totals.extremes
            found[f"{each.metric.name} delays"] = each.cohorts.curve(service.clock())[1]
            found[f"{each.metric.name} alpha"] = each.test.alpha
        found["expected"] = np.array(results.progress.expected_trials(len(experiment.roster)))[:, kept]
        found["curve"] = totals.read_curve(connection, experiment).served[..., kept]
        found["beats"] = results.main.test.beats[np.ix_(kept, kept)]
        if stored := breakdowns.read_figures(connection, experiment):
            layout, sums = stored
            columns = [layout.variants.index(experiment.roster.ids[slot]) for slot in kept]
            found["groups"], found["groups' trials"] = sums.sums[..., columns, :], sums.trials
    assert bool(stored) == bool(experiment.attributes)
    return found


@pytest.mark.parametrize("fields", CASES.values(), ids=CASES)
def test_the_others_keep_all_that_they_have_shown(single, tmp_path, fields):
    said = []
    for switch in ({"enabled": False}, {"retired": True}):
        with closing(connect(single)) as store:
            store.command("FLUSHALL")
            with closing(Service(f"sqlite:///{tmp_path}/{len(said)}.db", store)) as service:
                said.append((*run(service, switch, fields), arrays(service)))
    (disabled, old_rows, old_arrays), (retired, new_rows, new_arrays) = said
    assert new_rows == old_rows
    for name, array in old_arrays.items():
        np.testing.assert_allclose(new_arrays[name], array, atol=1e-9, err_msg=name)
    if fields.get("aggregate") == "sum":
        assert new_arrays["reward pairs"][0, -1].any()  # the predictions' sums
    for before, after in zip(disabled["breakdowns"], retired["breakdowns"], strict=True):
        for groups in zip(before["groups"], after["groups"], strict=True):
            old, new = (next(each for each in group["variants"] if each["name"] == "c") for group in groups)
            assert new["rate"] == pytest.approx(old["rate"], rel=0.2)
            if "kind" not in fields:  # a duel has no lift
                assert new["lift_interval"] == pytest.approx(old["lift_interval"], rel=0.05)
    assert retired["gain"]["estimate"] == pytest.approx(disabled["gain"]["estimate"], abs=1e-6)
    assert [each["ok"] for each in retired["health"]] == [each["ok"] for each in disabled["health"]]
    for before, after in zip(
        (each for each in disabled["variants"] if each["enabled"]), retired["variants"], strict=True
    ):
        assert after["interval"][0] < before["rate"] < after["interval"][1]


def test_the_gain_stays_and_takes_in_trials_that_mature_later(service):
    service.create(variants=["a", "b", "c"], window_seconds=60)
    rates = {"a": 0.6, "b": 0.1, "c": 0.1}
    play(service, rates, 1000)
    service.clock.advance(600)
    before = service.report()["gain"]["estimate"]
    play(service, rates, 1000)
    service.retire("a")
    assert service.report()["gain"]["estimate"] == pytest.approx(before, rel=0.05)
    service.clock.advance(600)
    rows, gain = service.history(), service.report()["gain"]
    earned = sum(rates[row["variant"]] - 0.8 / 3 for row in rows)
    assert 1.5 * before < gain["estimate"] and gain["interval"][0] < earned < gain["interval"][1]
    service.patch(window_seconds=90)  # the ledger starts again, from the rows
    low, high = service.report()["gain"]["interval"]
    assert low < earned < high


def test_a_model_of_context_serves_the_variants_that_stay_until_it_is_fitted_again(service):
    service.create(variants=["a", "b", "c"], features=["kind"], window_seconds=10)
    suited = {"x": "b", "y": "c"}
    for _ in range(4):
        for kind, variant in suited.items():
            decisions = service.choose_many(100, context={"kind": kind})
            service.reward_many([each for each in decisions if each["variant"] == variant])
        service.clock.advance(20)
        service.drain()
    service.retire("a")
    for _ in ("before the next fit", "after it"):
        for kind, variant in suited.items():
            served = [each["variant"] for each in service.choose_many(100, context={"kind": kind})]
            assert served.count(variant) > 80
        service.drain()


def test_a_guardrail_disables_the_right_variant_and_forgets_it_once_it_retires(service):
    guardrail = {"name": "error", "direction": "lower", "guardrail": True}
    service.create(variants=list("abcd"), policy="uniform", window_seconds=10, metrics=[guardrail])
    service.retire("a")
    service.reward_many([each for each in service.choose_many(600) if each["variant"] == "c"], metric="error")
    service.clock.advance(60)
    assert service.column("enabled") == [True, False, True]
    service.retire("c")
    service.choose_many(10)
    service.clock.advance(60)
    assert (service.report()["metrics"][0]["harmed"], service.audit().faults) == ([], [])
