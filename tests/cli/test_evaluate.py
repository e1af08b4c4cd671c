import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.logs import answer, refusal, run
from whicharm.offline.files.cells import unguard
from whicharm.reports.csv_cells import guard

OPEN_BANDIT = Path(__file__).parents[3] / "shared/data/open-bandit-bts.csv"
CLEAN = "variant,reward,probability\n" + "a,1,0.25\nb,0,0.75\nb,1,0.75\nb,0,0.75\n" * 100
UNIFORM = ("--policy", "uniform")


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "log").write_bytes(text.encode())
        return tmp_path / "log"

    return save


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.skipif(not OPEN_BANDIT.exists(), reason="needs the Open Bandit Dataset's sample")
def test_a_thompson_log_predicts_what_the_uniform_log_earned():
    (one,) = answer("evaluate", OPEN_BANDIT, *UNIFORM)["policies"]
    assert (round(one["ips"], 6), round(one["snips"], 6)) == (0.003009, 0.003189)
    assert round(one["effective_sample_size"]) == 656
    assert one["interval"][0] < 0.0046 < one["interval"][1]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        "My log\n\n" + CLEAN.replace("variant,reward,probability", "Arm,CLICK,Propensity Score") + ",,\n",
        CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",FALSE,"),
        CLEAN.replace(",1,", ",t,").replace(",0,", ",f,"),
        CLEAN.replace("0.25", "25%"),
        lines(
            {"action": a, "click": r, "propensity": p}
            for a, r, p in [(1, True, 0.25), (2, 0, 0.75), (2, 1, 0.75), (2, 0, 0.75)] * 100
        ),
    ],
    ids=["clean", "windows", "semicolons", "titled", "truths", "postgres", "percent", "json"],
)
def test_files_read_the_same_however_they_were_saved(saved, text):
    result = answer("evaluate", saved(text), *UNIFORM)
    assert (result["rows"], result["logged_value"]) == (400, 0.5)
    assert result["policies"][0]["estimate"] == pytest.approx(2 / 3)
    assert result["policies"][0]["effective_sample_size"] == pytest.approx(300)


def test_a_probability_rounded_past_one_is_accepted(saved):
    assert answer("evaluate", saved(CLEAN + "a,1,1.0000000001\n"), *UNIFORM)["rows"] == 401


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ("a,1,0", "probability"),
        ("a,1,1.5", "probability"),
        ("a,1,", "probability"),
        ("a,nan,1", "reward"),
        ("a,,1", "reward"),
        (",1,1", "variant"),
        ("A,1,1", "variant"),
        ("a\0,1,1", "variant"),
        ("\u200ba,1,1", "variant"),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(saved, row, column):
    assert f"row 402, column `{column}`" in refusal("evaluate", saved(CLEAN + row), *UNIFORM)


def test_a_padded_name_in_json_is_no_new_variant(saved):
    rows = [{"variant": name, "reward": 1, "probability": 0.5} for name in ("a", "b", "a ")]
    assert "row 3, column `variant`: 'a ' is spelled 'a'" in refusal("evaluate", saved(lines(rows)), *UNIFORM)


def test_a_typed_name_is_found_however_its_accent_is_stored(saved):
    file = saved(CLEAN.replace("a,", "cafe\u0301,").replace("reward", "paye\u0301"))
    result = answer("evaluate", file, "--policy", "always:caf\xe9", "--reward-column", "pay\xe9")
    assert result["policies"][0]["estimate"] == 1


def test_policies_may_share_one_option_before_the_file(saved):
    result = answer("evaluate", "--policy", "always:a", "always:b", "uniform", saved(CLEAN))
    assert [one["estimate"] for one in result["policies"]] == pytest.approx([1, 1 / 3, 2 / 3])


def test_a_missing_reward_must_be_in_the_range(saved):
    words = ("--reward-range", "0,1", "--missing-reward", 5)
    assert "`--missing-reward`" in refusal("evaluate", saved(CLEAN + "a,,1"), *UNIFORM, *words)


def test_a_missing_column_is_named_and_can_be_given(saved):
    file = saved(CLEAN.replace("probability", "chance"))
    assert "no column is named `probability`" in refusal("evaluate", file, *UNIFORM)
    assert answer("evaluate", file, *UNIFORM, "--probability-column", "chance")["rows"] == 400


@pytest.mark.parametrize(
    ("text", "policy", "cause"),
    [
        ("arm,action,reward,probability\na,b,1,1\n", "uniform", "--variant-column"),
        ("variant,reward,probability\n", "uniform", "no trials"),
        ("variant,reward,probability,matured\na,,1,false\n", "uniform", "matured"),
        ('{"variant":"a","reward":1,"probability":1}\n{"var', "uniform", "row 2"),
        ('{"variant":"a","reward":1,"probability":1,"allocation":3}', "uniform", "`allocation`"),
        (CLEAN, "always:c", "not in the log"),
        (CLEAN, "greedy", "`--policy` takes always:VARIANT"),
    ],
    ids=range(7),
)
def test_bad_input_is_refused_with_its_cause(saved, text, policy, cause):
    assert cause in refusal("evaluate", saved(text), "--policy", policy)


def test_variants_at_probability_zero_leave_no_estimate(saved):
    rows = [{"variant": "a", "reward": 1, "probability": 1, "allocation": {"a": 1, "b": 0}}] * 200
    words = ("evaluate", saved(lines(rows)), *UNIFORM, "--policy", "always:a", "--policy", "always:b")
    uniform, first, second = answer(*words)["policies"]
    assert (uniform["estimate"], first["estimate"], second["estimate"]) == (None, 1, None)
    assert "50% of this policy's decisions" in uniform["reason"]
    assert uniform["reason"] in run(*words).stdout


@settings(derandomize=True, database=None)
@given(st.text("'\"=+-@; \ta"))
def test_the_exports_guard_is_undone_exactly(name):
    assert unguard(guard(name)) == name


BARE = "group,converted\n" + "a,1\nb,0\nb,1\nc,0\na,1\nc,0\n" * 150


@pytest.mark.parametrize("probability", ["even", "0.333333333", "33.3333333%"])
def test_a_log_without_probabilities_takes_one_for_all(saved, probability):
    (one,) = answer("evaluate", saved(BARE), "--policy", "always:b", "--probability", probability)["policies"]
    assert (one["estimate"], one["ips"]) == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        (BARE, "", "--probability even"),
        (BARE, "--probability 0", "takes `even`"),
        (BARE, "--probability nan", "takes `even`"),
        (CLEAN, "--probability even", "it has probabilities"),
        (CLEAN, "--experiment shop", "no `experiment` column"),
    ],
    ids=range(5),
)
def test_options_that_do_not_fit_the_log_are_refused(saved, text, words, cause):
    assert cause in refusal("evaluate", saved(text), *UNIFORM, *words.split())


def test_one_of_two_experiments_must_be_picked(saved):
    rows = "shop,a,1\nshop,b,0\nmail,a,0\nmail,b,1\nmail,c,1\n" * 200
    words = ("evaluate", saved("experiment,variant,reward\n" + rows), "--probability", "even")
    assert "2 experiments. Name one with --experiment" in refusal(*words, *UNIFORM)
    assert "nearest is 'mail'" in refusal(*words, *UNIFORM, "--experiment", "mial")
    for name, value in (("shop", 1), ("mail", 0)):
        (one,) = answer(*words, "--policy", "always:a", "--experiment", name)["policies"]
        assert (one["estimate"], one["mean_weight"]) == pytest.approx((value, 1))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [(10, "row 12, column `decision_id`: 'd3' repeats"), (60_000, "decision ids repeat, in 1 of")],
)
def test_a_repeated_decision_is_refused_near_or_far(saved, rows, cause):
    text = "decision_id,variant,reward,probability\n" + "".join(f"d{at},a,0,1\n" for at in [*range(rows), 3])
    assert cause in refusal("evaluate", saved(text), *UNIFORM)


def test_a_name_in_both_unicode_forms_is_one_variant(saved):
    text = CLEAN.replace("\na,", "\ncaf\xe9,", 50).replace("\na,", "\ncafe\u0301,")
    assert answer("evaluate", saved(text), *UNIFORM)["policies"][0]["estimate"] == pytest.approx(2 / 3)


def test_an_export_from_before_value_is_read_by_its_rewards(saved):
    file = saved("variant,probability,reward,matured\n" + "a,1,4,true\na,1,,true\na,1,9,false\n" * 100)
    assert answer("evaluate", file, *UNIFORM)["logged_value"] == 2
    assert answer("evaluate", file, *UNIFORM, "--missing-reward", -2)["logged_value"] == 1


def test_the_effective_size_is_one_figure(saved):
    file = saved("variant,reward,probability\n" + "a,1,0.5\n" * 5 + "a,0,0.3\n")
    assert answer("evaluate", file, *UNIFORM)["policies"][0]["effective_sample_size"] == pytest.approx(
        5.71, abs=0.01
    )
    printed = run("evaluate", file, *UNIFORM).stdout
    assert "effective sample size is 5," in printed
    assert next(line for line in printed.splitlines() if line.split()[:1] == ["uniform"]).split()[-1] == "5"
