"""The commands that read files, on the export of a mean for each event."""

import numpy as np
import pytest
from scipy import stats

from tests.support.logs import answer, refusal, run

HEADER = "decision_id,variant,probability,reward,matured,value,events\n"


def saved(tmp_path, trials):
    """`trials` are (variant, the mean of its events, their number)."""
    rows = (
        f"d{at},{variant},0.5,{value if events else ''},true,{value if events else ''},{events}\n"
        for at, (variant, value, events) in enumerate(trials)
    )
    (tmp_path / "export.csv").write_text(HEADER + "".join(rows))
    return tmp_path / "export.csv"


def test_analyze_gives_the_services_figures_for_every_kind_of_metric(service, tmp_path):
    amounts = {"reward_range": [0, 100], "clip_rewards": True}
    metrics = [{"name": "order", "aggregate": "mean"} | amounts, "click"]
    service.create(policy="uniform", window_seconds=5, aggregate="mean", metrics=metrics, **amounts)
    rng, decisions = np.random.default_rng(0), service.choose_many(100)
    for metric in ("reward", "order"):
        requests = [
            {
                "decision_id": each["decision_id"],
                "metric": metric,
                "event_id": n,
                "reward": rng.uniform(0, 120),
            }
            for each in decisions
            for n in range(rng.integers(3))
        ]
        service.ok("POST", "/reward/batch", {"requests": requests})
    service.reward_many(decisions[::3], metric="click")
    service.clock.advance(10)
    report, files = service.report(), {}
    for format in ("csv", "jsonl"):
        files[format] = tmp_path / f"export.{format}"
        files[format].write_text(service.send("GET", f"/admin/experiments/test/history?format={format}").text)
        assert "a mean for each event" in refusal("evaluate", files[format], "--policy", "uniform")
    named = [(), ("--reward-column", "value:order"), ("--reward-column", "value:click")]
    for option, part in zip(named, [report, *report["metrics"]], strict=True):
        found = answer("analyze", files["csv"], *option)["variants"]
        assert [(each["trials"], each["rate"]) for each in found] == [
            (each["trials"], pytest.approx(each["observed_rate"])) for each in part["variants"]
        ]
    assert answer("evaluate", files["csv"], *named[2], "--policy", "uniform")["logged_value"] == 0.34


@pytest.mark.parametrize("column", [(), ("--reward-column", "reward"), ("--reward-column", "value")])
def test_with_an_event_or_none_it_is_welchs_test_on_the_events(tmp_path, column):
    values = 1e9 + np.random.default_rng(0).normal(0, 1, (2, 40))
    trials = [(name, value, 1) for name, own in zip("ab", values.tolist(), strict=True) for value in own]
    result = answer("analyze", saved(tmp_path, trials + [("a", 0, 0), ("b", 0, 0)] * 9), *column)
    assert [(each["trials"], each["events"]) for each in result["variants"]] == [(49, 40)] * 2
    expected = stats.ttest_ind(*(values - 1e9), equal_var=False).pvalue
    assert result["comparisons"][0]["p_value"] == pytest.approx(expected, rel=1e-4)


def test_the_interval_allows_for_one_users_events_being_alike(tmp_path):
    rng = np.random.default_rng(0)
    values, events = rng.normal(50, 10, (2, 300)), rng.integers(0, 9, (2, 300))
    trials = zip(np.repeat(["a", "b"], 300), values.ravel().tolist(), events.ravel(), strict=True)
    low, high = answer("analyze", saved(tmp_path, trials))["comparisons"][0]["interval"]
    draws = rng.integers(0, 300, (4000, 300))
    resampled = (values * events)[:, draws].sum(-1) / events[:, draws].sum(-1)
    assert (high - low) / 2 == pytest.approx(1.96 * resampled.var(1).sum() ** 0.5, rel=0.05)


def test_a_trial_with_no_event_is_never_given_a_worth(tmp_path):
    file = saved(tmp_path, [("a", 1, 1), ("a", 0, 0), ("b", 1, 2), ("b", 0, 0)])
    assert "adds nothing" in run("analyze", file).stdout
    assert "Leave out --missing-reward" in refusal("analyze", file, "--missing-reward", 0)
    assert "amounts" in refusal("simulate", file)
    assert "'b' has no event" in refusal("analyze", saved(tmp_path, [("a", 1, 1), ("a", 2, 1), ("b", 0, 0)]))
    file.write_text(HEADER + "d1,a,0.5,,true,,2\n")
    assert "row 2, column `events`" in refusal("analyze", file)
