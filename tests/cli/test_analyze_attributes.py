"""`analyze --by` and `--covariate`."""

import csv

import numpy as np
import pytest
from scipy import stats

from tests.support.logs import answer, refusal, run
from whicharm.inference.fixed_horizon import Sample, welch
from whicharm.learners.context.observations import Contexts
from whicharm.offline.covariates import adjust
from whicharm.offline.files.results.trials import Trials


@pytest.fixture
def saved(tmp_path):
    def save(order=slice(None), name="results.csv", **columns):
        rows = np.array(list(columns.values()), object).T[order]
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([list(columns), *rows.tolist()])
        return tmp_path / name

    return save


def shoppers(count=4000, seed=0):
    """`new` adds 2 to each user's spend, most of which their earlier spend foretells."""
    rng = np.random.default_rng(seed)
    is_new, before = rng.random(count) < 0.5, rng.gamma(4, 10, count).round(2)
    return {
        "user_id": [f"u{n}" for n in range(count)],
        "group": np.where(is_new, "new", "old").tolist(),
        "revenue": (30 + before + 2 * is_new + rng.normal(0, 10, count)).round(2).tolist(),
        "before": before.tolist(),
        "device": rng.choice(["phone", "desktop", ""], count).tolist(),
    }


def failed(report):
    return {check["check"]: check for check in report["health"] if not check["ok"]}


def test_a_covariate_gives_what_a_regression_on_it_does(saved):
    users = shoppers()
    design = np.array([np.equal(users["group"], "new"), users["before"], np.ones(4000)]).T
    (effect, *_), (residuals,), *_ = np.linalg.lstsq(design, users["revenue"])
    error = np.sqrt(residuals / 3997 * np.linalg.inv(design.T @ design)[0, 0])
    plain, report = (
        answer("analyze", saved(**users)),
        answer("analyze", saved(**users), "--covariate", "before"),
    )
    (one,) = report["comparisons"]
    assert one["difference"] == pytest.approx(effect, abs=error / 5)
    assert np.ptp(one["interval"]) == pytest.approx(2 * 1.96 * error, rel=0.02)
    assert report["variance_removed"] == pytest.approx(0.8, abs=0.02)
    old, new = report["variants"]
    assert new.pop("adjusted_rate") - old.pop("adjusted_rate") == pytest.approx(one["difference"])
    assert [old, new] == plain["variants"] and not failed(report)
    assert not {"variance_removed", "breakdowns"} & set(plain)
    assert "take out 80% of the variance" in run("analyze", saved(**users), "--covariate", "before").stdout


def test_the_order_of_the_rows_changes_nothing(saved):
    users, options = shoppers(1500), ("--covariate", "before,device")
    (one,) = answer("analyze", saved(**users), *options)["comparisons"]
    (other,) = answer("analyze", saved(np.argsort(users["revenue"]), **users), *options)["comparisons"]
    assert other["interval"] == pytest.approx(one["interval"], rel=1e-9)


def test_a_useless_covariate_leaves_the_classic_test(saved):
    users = shoppers(8000)
    users["revenue"] = [int(each > 90) for each in users["revenue"]]
    plain, report = (
        answer("analyze", saved(**users)),
        answer("analyze", saved(**users), "--covariate", "device"),
    )
    assert (report["variance_removed"], report["test"]) == (0, "two_proportions")
    assert report["comparisons"] == plain["comparisons"]
    printed = run("analyze", saved(**users), "--covariate", "before").stdout
    assert "successes" in printed and "Welch" in printed and " pp" in printed


@pytest.mark.parametrize("kind", ["clicks", "amounts", "mean"])
def test_adjusted_intervals_cover_the_truth_under_an_uneven_split(kind):
    rng, scores, removed = np.random.default_rng(0), [], []
    for _ in range(60):
        variants, before = (rng.random(1000) < 0.25).astype(int), rng.random(1000)
        events = rng.poisson(1.0, 1000).astype(float) if kind == "mean" else None
        if kind == "clicks":
            values, truth = 1.0 * (rng.random(1000) < before**2 * (1 - 0.3 * variants)), -0.1
        else:
            values, truth = before * (10 + 5 * variants) + rng.normal(0, 2, 1000), 2.5
        weights = np.ones(1000) if events is None else events
        samples = [
            Sample(count := (weights[own] > 0).sum(), count * np.average(values[own], weights=weights[own]))
            for own in (variants == 0, variants == 1)
        ]
        contexts = Contexts.of(before[:, None].tolist(), 1)
        adjusted = adjust(samples, Trials(variants, values * weights, events, ["x"], contexts), ["x"])
        found = welch(*adjusted.samples[::-1])
        scores.append((found.difference - truth) / np.ptp(found.interval) * 2 * 1.96)
        removed.append(adjusted.variance_removed)
    assert abs(np.mean(scores)) < 0.35 and 0.8 < np.std(scores) < 1.2 and np.mean(removed) > 0.25


def test_an_error_that_both_means_share_widens_only_the_lift():
    variant, control, shared = Sample(500, 7500, 2000), Sample(500, 5000, 2000), 0.09
    plain, found = welch(variant, control), welch(variant, control, shared)
    assert (found.interval, found.p_value) == (plain.interval, plain.p_value)
    own = 2000 / 499 / 500
    for lift in found.lift_interval:
        error = np.sqrt(own * (1 + (1 + lift) ** 2) + shared * lift**2)
        assert abs(15 - 10 * (1 + lift)) / error == pytest.approx(stats.t.ppf(0.975, 998))


def test_groups_have_their_own_rates_and_only_a_real_difference_is_named(saved):
    rng, users = np.random.default_rng(1), shoppers(20_000)
    is_new, device = np.equal(users["group"], "new"), np.array(users["device"])
    clicks = 1 * (rng.random(20_000) < 0.1 + 0.1 * (is_new & (device == "phone")))
    path = saved(**users | {"revenue": clicks.tolist()})
    by_device, by_spend = answer("analyze", path, "--by", "Device", "--by", "before")["breakdowns"]
    assert (by_device["differs"], by_spend["differs"]) == (True, False)
    assert len(by_spend["groups"]) == 4 and sum(each["trials"] for each in by_spend["groups"]) == 20_000
    assert {each["name"] for each in by_device["groups"]} == {"phone", "desktop", "missing"}
    for group in by_device["groups"]:
        own = device == group["name"].replace("missing", "")
        old, new = group["variants"]
        assert [old["rate"], new["rate"]] == pytest.approx(
            [clicks[own & at].mean() for at in (~is_new, is_new)]
        )
        assert (new["lift_interval"][0] > 0) == (group["name"] == "phone")
    printed = run("analyze", path, "--by", "device", "--control", "new").stdout
    assert "By device: the groups differ." in printed and "phone: old" in printed


def test_a_user_counts_once_with_the_values_of_their_first_row(saved):
    rows = [(f"u{n}", "ab"[n % 2], 1, "first") for n in range(40)]
    rows += [(f"u{n}", "ab"[n % 2], 2.5, "later") for n in range(40)]
    rows += [("", "ab"[n % 2], 7, "guest") for n in range(30)]
    rows += [("both", "a", 9, "first"), ("both", "b", 9, "first"), ("", "Total", 368, "")]
    columns = dict(zip(["user_id", "group", "revenue", "visit"], zip(*rows, strict=True), strict=True))
    report = answer("analyze", saved(**columns), "--by", "visit")
    groups = report["breakdowns"][0]["groups"]
    found = [(each["name"], each["trials"], each["variants"][1]["rate"]) for each in groups]
    assert found == [("first", 40, 3.5), ("guest", 30, 7)]
    assert report["variants"] == answer("analyze", saved(**columns))["variants"]


def test_one_experiment_of_several_files_is_broken_down(saved):
    users, other = shoppers(600), shoppers(300, seed=1)
    options = ("--by", "device", "--covariate", "before")
    alone = answer("analyze", saved(**users), *options)
    files = saved(name="a.csv", experiment=["x"] * 300, **other), saved(experiment=["y"] * 600, **users)
    mixed = answer("analyze", *files, "--experiment", "y", *options)
    assert mixed["breakdowns"] == alone["breakdowns"]
    assert mixed["variance_removed"] == pytest.approx(alone["variance_removed"])


@pytest.mark.parametrize("aggregate", ["first", "mean"])
def test_an_export_gives_the_reports_breakdown(service, tmp_path, aggregate):
    fields = {"reward_range": [0, 100], "aggregate": aggregate, "window_seconds": 60}
    service.create(policy="uniform", attributes=["plan"], **fields)
    rng = np.random.default_rng(0)
    for plan, size in (("free", 10), ("=pro", 60)):
        decisions = service.choose_many(500, context={"plan": plan})
        for event in (1, 2):
            rewards = [
                {"decision_id": each["decision_id"], "reward": size + 9 * rng.random(), "event_id": event}
                for each in decisions[:: 2 * event]
            ]
            service.ok("POST", "/reward/batch", {"requests": rewards})
    service.clock.advance(600)
    (expected,) = service.report()["breakdowns"]
    (path := tmp_path / "export.csv").write_text(
        service.send("GET", "/admin/experiments/test/history?format=csv").text
    )
    report = answer("analyze", path, "--by", "plan", "--covariate", "context:plan")
    (found,) = report["breakdowns"]
    # The plan foretells an order's size, and not who orders.
    assert report["variance_removed"] == pytest.approx(0.45 if aggregate == "mean" else 0.22, abs=0.02)
    assert len(found["groups"]) == 2
    for own, theirs in zip(found["groups"], expected["groups"], strict=True):
        assert (own["name"], own["trials"]) == (theirs["name"], theirs["trials"])
        for field in ("rate", "lift", "lift_interval"):
            assert own["variants"][1][field] == pytest.approx(theirs["variants"][1][field], rel=0.01)
    assert "is a result of the trial" in refusal("analyze", path, "--covariate", "late_reward")


def test_a_column_that_the_variant_changed_is_caught(saved):
    users = shoppers()
    users["pages"] = (np.array(users["before"]) + 8 * np.equal(users["group"], "new")).tolist()
    for option, is_serious in (("--covariate", True), ("--by", False)):
        check = failed(answer("analyze", saved(**users), option, "pages"))["attribute_balance"]
        assert "`pages`" in check["message"] and check["is_serious"] == is_serious
    assert "significant" not in run("analyze", saved(**users), "--covariate", "pages").stdout


def test_a_named_column_takes_no_other_role(saved):
    users = shoppers(300)
    users["purchases"] = users.pop("before")
    assert "could each be the reward" in refusal("analyze", saved(**users))
    assert answer("analyze", saved(**users), "--covariate", "purchases")["columns"]["reward"] == "revenue"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--by", "country"], "no column is named `country`"),
        (["--by", "group"], "`group` is read as the variant"),
        (["--covariate", "revenue"], "`revenue` is read as the reward"),
        (["--covariate", "before", "--reward-column", "before"], "`before` is the reward"),
        (["--by", "device,Device"], "`--by` takes different names"),
        (["--by", "device", "--variant-columns", "revenue,before"], "need a row per user"),
    ],
)
def test_a_column_that_cannot_serve_is_refused(saved, options, message):
    assert message in refusal("analyze", saved(**shoppers(50)), *options)


def test_totals_are_refused_and_a_few_rows_give_no_groups(saved):
    totals = saved(variant=["a", "b"], trials=[90, 90], successes=[4, 5], device=["phone", "phone"])
    assert "need a row per user" in refusal("analyze", totals, "--by", "device")
    report = answer("analyze", saved(**shoppers(4)), "--by", "device", "--covariate", "before")
    assert (report["breakdowns"][0]["groups"], report["variance_removed"]) == ([], 0)
