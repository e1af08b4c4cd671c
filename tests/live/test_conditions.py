"""What an audience's conditions make of the values that applications send, and which are refused."""

from itertools import product
from random import Random

import msgspec
import pytest

from whicharm.model.audience import COMPARISONS, Audience, example_context
from whicharm.model.definition import define
from whicharm.problems import Problem
from whicharm.web.dashboard import rule_lines

MISSING = [None, [], ["pro"], {}, float("nan"), float("inf"), 10**400]


def conditions(*pairs, attribute="x"):
    audience = [{"attribute": attribute, "op": op, "value": value} for op, value in pairs]
    return define({"name": "test", "variants": ["a", "b"], "audience": audience}).audience


@pytest.mark.parametrize(
    ("op", "value", "meeting", "others", "unusable"),
    [
        ("in", ["pro", 7, 2.5], ["pro", 7, 7.0, "7", "2.5"], ["free", "007", 8, True], ["PRO", ""]),
        ("in", [True], [True, "true"], [False, "false"], [1, 0, "True", "yes"]),
        ("in", [1], [1, "1"], [True], []),
        ("in", ["9007199254740993"], [2**53 + 1], [2**53], []),
        ("not_in", ["pro", 7], ["free", "", True, *MISSING], ["pro", "7", 7.0], []),
        ("<", 10, [9, 9.5, "9", " -3.5 ", "1e0"], [10, "10", 1e300], [True, "", "many", "NaN", "1,5", "٣"]),
        ("<=", 10, [10, "10.0"], [10.01], []),
        (">", 2**53, [2**53 + 1, "9007199254740993"], [2**53], ["9" * 5000]),
        (">=", 0, [0, "0"], [-1], [False]),
        ("starts_with", "10", ["10", "10a", 10115], ["010", ""], []),
        ("ends_with", "@a.b", ["x" * 999 + "@a.b"], ["x@A.B"], []),
        (
            "version_at_least",
            "2.10",
            ["2.10.0", "v3", 3, "2.10.0+45", "2.10.0 (45)", "2.10.1-beta", "10.0"],
            ["2.9.9", "2.10.0-beta", "2", "0"],
            [2.1, "latest", "2.x", True, "", "1." * 200 + "1"],
        ),
        ("version_at_least", "v1-beta.2", ["1.0-beta.10", "1-RC1", "1"], ["1-beta", "1-alpha.9", "1-5"], []),
    ],
)
def test_a_condition_holds_fails_or_lacks_its_value(op, value, meeting, others, unusable):
    audience, lacking = Audience(conditions((op, value))), [] if op == "not_in" else unusable + MISSING
    for values, expected in ((meeting, None), (others, ()), (lacking, ("x",))):
        assert [audience.excludes({"x": each}) for each in values] == [expected] * len(values)
    assert audience.excludes({}) == (None if op == "not_in" else ("x",))


@pytest.mark.parametrize(
    "pair",
    [
        *product(["in", "not_in"], ["pro", [], [None], [["a"]], list(range(1001))]),
        *product(["<"], ["10", True, [1], None, float("inf"), 10**30]),
        *product(["starts_with"], ["", 1, ["a"], "a" * 257]),
        *product(["version_at_least"], [2.1, 2, "2.x", ""]),
        ("==", 1),
    ],
)
def test_a_value_that_does_not_suit_its_op_is_refused_by_its_place(pair):
    with pytest.raises(Problem) as refusal:
        conditions(("not_in", ["z"]), pair)
    assert refusal.value.status == 422
    assert refusal.value.field.startswith("audience[1].")


def test_conditions_are_refused_exactly_if_no_value_meets_them_all():
    random, refused = Random(0), 0
    meaning = COMPARISONS | {"in": lambda x, listed: x in listed, "not_in": lambda x, listed: x not in listed}
    for _ in range(500):
        ops = random.choices([*COMPARISONS, "in", *["not_in"] * random.randrange(2)], k=3)
        pairs = [(op, random.sample(range(4), 2) if "in" in op else random.randrange(4)) for op in ops]
        passing = [x / 2 for x in range(-2, 9) if all(meaning[op](x / 2, value) for op, value in pairs)]
        try:
            own = conditions(*pairs)
        except Problem as problem:
            refused += 1
            assert not passing and "no value meets" in problem.detail
            continue
        audience = Audience(own)
        assert [x / 2 for x in range(-2, 9) if audience.excludes({"x": x / 2}) is None] == passing
        if "not_in" not in ops or "in" in ops:
            assert audience.excludes(example_context(own)) is None
    assert 100 < refused < 400


def test_true_and_one_are_different_definitions():
    assert conditions(("in", [True])) != conditions(("in", [1]))
    assert conditions(("<", 10)) == conditions(("<", 10.0))


@pytest.mark.parametrize(
    "text", ["plan", "logged in", 'a "b", c', " <= ", "a = b", "[x]", "2.10", "é\u2028x", "(x"]
)
def test_any_text_comes_back_from_a_forms_lines(text):
    own = conditions(("in", [text, 1.5, True]), attribute=text) + conditions(
        ("ends_with", text), ("<", -1e-7)
    )
    read = rule_lines.read_audience(rule_lines.show_audience(own))
    assert msgspec.json.encode(read) == msgspec.json.encode(own)
    overrides = {text: text, f"{text}\n": "a"}
    assert rule_lines.read_overrides(rule_lines.show_overrides(overrides)) == overrides
