"""Seeded definitions and histories: a report agrees with itself, and not with how the test was described."""

import html

import numpy as np
import pytest

from tests.reports.reading import DAY, HOUR, listen, read, said, send, visit

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NAMES = ["a", "b", "c", "d"]
KINDS = {
    "clicks": {},
    "errors": {"direction": "lower"},
    "revenue": {"reward_range": [0, 100]},
    "profit": {"reward_range": [-100, 100], "aggregate": "sum"},
    "cost": {"reward_range": [0, 100], "direction": "lower", "missing_reward": 0},
    "order": {"reward_range": [0, 100], "aggregate": "mean"},
    "load": {"reward_range": [0, 100], "aggregate": "mean", "direction": "lower"},
}


def outcome_of(kind, rng):
    """Returns rewards whose rate and size differ among the variants by anything from nothing to much."""
    effects = dict(
        zip(NAMES, np.exp(rng.choice([0.05, 0.3, 0.75]) * rng.permutation([-1, -0.3, 0.9, 1])), strict=True)
    )
    rate = rng.choice([0.03, 0.3, 0.4, 0.45])

    def outcome(variant, rng):
        if rng.random() > rate * (1 if KINDS[kind].get("aggregate") == "mean" else effects[variant]):
            return None
        amount = effects[variant] * rng.uniform(5, 45) - 20 * (kind == "profit")
        return float(amount) if "reward_range" in KINDS[kind] else 1

    return outcome


@pytest.mark.parametrize("seed", range(7))
def test_a_report_and_its_webhooks_agree_at_every_step(service, seed):
    rng, sent, kinds = np.random.default_rng(seed), listen(service), list(KINDS)
    kind, further = (
        kinds[seed % 7],
        dict(zip(("guarded", "other"), rng.choice(kinds, 2).tolist(), strict=True)),
    )
    names, segments = NAMES[: rng.integers(2, 5)], ["phone", "desktop"] * (rng.random() < 0.4)
    service.create(
        variants=names,
        control=str(rng.choice(names)),
        policy=str(rng.choice(["uniform", "tuned_thompson"])),
        tolerated_loss=rng.choice([0.0025, 0.1]),
        segments=segments,
        metrics=[{"name": name, "guardrail": name == "guarded"} | KINDS[of] for name, of in further.items()],
        **KINDS[kind],
    )
    main, metrics = outcome_of(kind, rng), {name: outcome_of(of, rng) for name, of in further.items()}
    announced = 0
    for step, (count, wait) in enumerate([(3, 10), (400, HOUR), (400, 8 * DAY), (400, DAY), (0, 7 * DAY)]):
        for segment in segments or [None]:
            visit(service, count, main, [seed, step, len(segment or "")], metrics=metrics, segment=segment)
        report = read(service, wait)
        if news := sent("recommendation_changed")[announced:]:
            announced += len(news)
            data = news[-1]["data"]
            assert html.unescape(news[-1]["text"]) == f"test: {data['message']}"
            assert (data["action"], data["variant"]) == said(report)[:2] or said(report)[0] == "none"
        (listed,) = service.ok("GET", "/admin/experiments")["experiments"]
        assert listed["recommendation"] == report["recommendation"]
    leader = report["verdict"]["leader"]
    if sum(each["enabled"] for each in report["variants"]) > 1:
        service.patch(variants=[{"name": leader, "enabled": False}])
        read(service)
    service.patch(variants=[{"name": leader, "enabled": True}], state="paused")
    read(service)
    enabled = [each["name"] for each in report["variants"] if each["enabled"]]
    service.patch(state="concluded", winner=str(rng.choice(enabled)))
    read(service)


def figures(report, names, unit):
    """Returns what must not change, as (amounts in the original units, shares), by the original names."""
    amounts, shares = {}, {"loss": report["recommendation"]["expected_loss"]}
    for part in (report, *report["segments"]):
        for each in part["variants"]:
            key = part.get("name"), names[each["name"]]
            amounts[key] = [each["rate"] / unit, *sorted(np.divide(each["interval"], unit))]
            shares[key] = each["lift"] and [each["lift"], *(each["lift_interval"] or [])]
    for each in report["verdict"]["comparisons"]:
        key = "pair", names[each["variant"]], names[each["versus"]]
        amounts[key] = [each["difference"] / unit, *sorted(np.divide(each["interval"], unit))]
    return amounts, shares


@pytest.mark.parametrize("seed", range(4))
def test_figures_do_not_change_with_the_range_the_units_the_names_or_a_mirror(service, seed):
    rng = np.random.default_rng(100 + seed)
    kind = ["revenue", "profit", "cost", "load", "order", "clicks"][seed % 6]
    names, segments = NAMES[: 2 + seed % 2], ["phone", "desktop"] * (seed % 4 == 2)
    outcome, same = outcome_of(kind, rng), dict(zip(names, names, strict=True))
    fields = {"reward_range": [0, 1], "direction": "higher"} | KINDS[kind]
    fields |= {} if fields.get("aggregate") == "mean" else {"missing_reward": 0}
    low, high = fields["reward_range"]
    mirror = {"reward_range": [-high, -low], "direction": ({"higher", "lower"} - {fields["direction"]}).pop()}
    tellings = {  # the changed fields, the unit, and each variant's original name
        "plain": ({}, 1, same),
        "wide": ({"reward_range": [-1e9, 1e9]}, 1, same),
        "cents": ({"reward_range": [100 * low, 100 * high]}, 100, same),
        "renamed": ({"control": "A"}, 1, {name.upper(): name for name in names[::-1]}),
        "mirrored": (mirror, -1, same),
    }
    for name, (changed, unit, originals) in tellings.items():
        service.create(
            name,
            list(originals),
            policy="uniform",
            tolerated_loss=0.05,
            segments=segments,
            **fields | changed,
        )
        for number, segment in enumerate(segments or [None]):
            drawn = service.choose_many(330 * len(names), name, defer=True, segment=segment)
            for variant, original in originals.items():
                ids = [each["decision_id"] for each in drawn if each["variant"] == variant][:280]
                service.ok("POST", "/expose/batch", {"requests": [{"decision_id": each} for each in ids]})
                own = np.random.default_rng([seed, number, names.index(original)])
                rewards = ((each, outcome(original, own)) for each in ids)
                send(service, [(each, unit * reward) for each, reward in rewards if reward is not None])
    for wait in (HOUR, 7 * DAY):
        service.clock.advance(wait)
        reports = {name: read(service, name=name) for name in tellings}
        expected, (action, variant, _) = figures(reports["plain"], same, 1), said(reports["plain"])
        for name, (_, unit, originals) in tellings.items():
            # A mirrored rate is negative, and so has no shares.
            for found, wanted in list(zip(figures(reports[name], originals, unit), expected, strict=True))[
                : 1 if name == "mirrored" else 2
            ]:
                assert found == {
                    key: each and pytest.approx(each, rel=1e-5) for key, each in wanted.items()
                }, name
            if name in ("cents", "renamed"):
                assert said(reports[name])[0] == action
            if name != "mirrored" and action != "ship":
                assert originals.get(said(reports[name])[1]) == variant
