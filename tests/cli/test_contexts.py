import json

import numpy as np
import pytest

from tests.support.logs import answer, refusal, run
from whicharm.offline.files.features import read_classified
from whicharm.offline.files.table import TextFile

CLASSES = "colour,size,kind\n" + "red,1.5,apple\nyellow,20,banana\nred,2.5,apple\nyellow,,banana\n" * 5
QUICK = ("--runs", 2, "--decisions", 600)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "file").write_bytes(text.encode())
        return tmp_path / "file"

    return save


def trials(lift=0.2, seed=0, count=3000):
    """Phones prefer `a`, and desktops `b`. The age is idle."""
    rng = np.random.default_rng(seed)
    for device, variant, age, luck in zip(
        *rng.integers(2, size=(2, count)), *rng.random((2, count)), strict=True
    ):
        context = {"device": ["phone", "desktop"][device], "age": int(60 * age)}
        yield "ab"[variant], int(luck < 0.1 + lift * (device == variant)), context


def as_csv(rows, header="variant,reward,probability,device,age"):
    return (
        header
        + "\n"
        + "".join(f"{variant},{reward},0.5,{of['device']},{of['age']}\n" for variant, reward, of in rows)
    )


def as_json_lines(rows):
    records = (
        {"variant": variant, "reward": reward, "probability": 0.5, "context": of}
        for variant, reward, of in rows
    )
    return "".join(json.dumps(record) + "\n" for record in records)


def test_evaluate_finds_what_the_features_would_have_earned(saved):
    value = answer("evaluate", saved(as_csv(trials())), "--features", "device,age")["features"]
    assert value["paid"]
    assert value["interval"][0] < 0.095 < value["interval"][1]
    device, age = value["findings"]
    assert device["matters"] > 0.99 > 0.2 > age["matters"]
    assert {group["values"]: group["variant"] for group in device["groups"]} == {"phone": "a", "desktop": "b"}


def test_evaluate_finds_no_gain_from_idle_features(saved):
    log = saved(as_csv(trials(lift=0)))
    assert "shows no gain" in run("evaluate", log, "--features", "device,age", "--policy", "uniform").stdout


def test_evaluate_seeks_low_rewards_if_told_to(saved):
    value = answer("evaluate", saved(as_csv(trials())), "--features", "device", "--direction", "lower")[
        "features"
    ]
    assert value["paid"]
    assert value["interval"][0] < -0.095 < value["interval"][1]


def test_evaluate_gives_a_reason_for_a_short_log(saved):
    value = answer("evaluate", saved(as_csv(trials(count=50))), "--features", "device")["features"]
    assert (value["paid"], value["interval"]) == (None, None)
    assert "effective sample size" in value["reason"]


def test_both_forms_of_an_export_read_as_plain_columns_do(saved):
    rows = list(trials(count=500))
    texts = (
        as_csv(rows),
        as_csv(rows, "variant,reward,probability,context:device,context:age"),
        as_json_lines(rows),
    )
    plain, *exports = (answer("evaluate", saved(text), "--features", "device,age") for text in texts)
    assert exports == [plain, plain]


@pytest.mark.parametrize(
    ("write", "features", "cause"),
    [
        (as_csv, "devise", "no column is named `devise`"),
        (as_json_lines, "devise", "no row has a value for `devise`"),
        (as_csv, "reward", "one column cannot be two"),
        (as_csv, "age,,device", "different names"),
        (as_csv, "age,Age", "different names"),
        (as_csv, ",".join(f"f{at}" for at in range(33)), "at most 32"),
    ],
)
def test_evaluate_refuses_wrong_features(saved, write, features, cause):
    assert cause in refusal("evaluate", saved(write(trials(count=20))), "--features", features)


def test_evaluate_needs_something_to_try(saved):
    assert "--features" in refusal("evaluate", saved(as_csv(trials(count=20))))


def test_simulate_plays_a_file_of_classes(saved):
    summary = answer("simulate", saved(CLASSES), "--class-column", "kind", *QUICK)
    assert summary["regret"]["mean"] < 60
    assert summary["without_features"][0]["regret"]["mean"] == pytest.approx(300, rel=0.05)
    assert [finding["name"] for finding in summary["findings"]] == ["colour", "size"]


def test_simulate_plays_a_built_in_case_the_same_way_twice():
    words = "simulate", "--context", "number", "--drift", "step", "--delay", 0.1, *QUICK
    assert "with features" in run(*words).stdout
    assert run(*words).stdout == run(*words).stdout != run(*words, "--seed", 1).stdout


def test_cells_are_numbers_only_in_a_column_of_numbers(saved):
    text = "Fruit\nland;price;kind\nNO;１,５;a\nNA;NA;b\n7;1.200,50;a\nTRUE;ask;b\n"
    rows = read_classified(TextFile(saved(text)), "kind")
    assert list(rows.contexts) == [["NO", 1.5], ["NA", None], ["7", 1200.5], ["true", "ask"]]


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        (CLASSES, ["--class-column", "sort"], "no column is named `sort`"),
        (CLASSES, ["--class-column", "kind", "--drift", "step"], "cannot go with --class-column"),
        (CLASSES, ["--class-column", "kind", "--orders", "0.1,0.1,0.1"], "each of the 2 variants"),
        (CLASSES, ["--class-column", "kind", "--decisions", 10**8], "at most 5,000,000"),
        (CLASSES, ["--context", "base"], "cannot go with --context"),
        (CLASSES, ["--features", "size"], "--class-column"),
        (CLASSES + "red,1,Apple\n", ["--class-column", "kind"], "one spelling"),
        ("size,kind\n1,a\n2,a\n", ["--class-column", "kind"], "two classes"),
        ("size;kind\n1,234;a\n2;b\n", ["--class-column", "kind"], "ambiguous"),
        ("size,kind\n" + "".join(f"1,k{at}\n" for at in range(51)), ["--class-column", "kind"], "50 classes"),
    ],
)
def test_simulate_refuses_wrong_input(saved, text, words, cause):
    assert cause in refusal("simulate", saved(text), *words)


def test_codes_sent_as_text_stay_text_in_json_lines(saved):
    rows = (
        (variant, reward, {"shop": str(101 + 2 * (of["age"] % 10) + (of["device"] == "phone"))})
        for variant, reward, of in trials(lift=0.5)
    )
    value = answer("evaluate", saved(as_json_lines(rows)), "--features", "shop")["features"]
    assert value["difference"] > 0.18


def test_a_feature_with_a_trailing_minus_is_a_number(saved):
    rows = read_classified(TextFile(saved("balance,kind\n1.2-,a\n3.5,b\n")), "kind")
    assert list(rows.contexts) == [[-1.2], [3.5]]


def test_comments_in_json_lines_are_skipped(saved):
    lines = as_json_lines(trials(count=20))
    clean = answer("evaluate", saved(lines), "--policy", "uniform")
    assert answer("evaluate", saved(f"# From {{shop}}\n\n// by day\n{lines}"), "--policy", "uniform") == clean
    assert "it is JSON" in refusal("analyze", saved("# From the shop\n" + lines))


def test_evaluate_refuses_the_export_of_a_duel(saved):
    log = saved("variant,rival,reward,probability,matured\na,b,1,0.5,true\n")
    assert "duel" in refusal("evaluate", log, "--policy", "uniform")
