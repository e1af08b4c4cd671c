import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.logs import answer, refusal, run
from whicharm.offline.files.cells import unguard
from whicharm.reports.export import guard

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
