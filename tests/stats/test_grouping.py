"""Which groups a breakdown has, and that none of them tells of one person."""

import numpy as np
import pytest

from whicharm.learners.context.grouping import MIN_GROUP_TRIALS, Grouping
from whicharm.learners.context.observations import Contexts


def column(values):
    return Contexts.of([[value] for value in values], 1)


def shown(values):
    grouping = Grouping().revised(column(values), 0)
    trials = np.bincount(grouping.levels(column(values), 0), minlength=len(grouping))
    return [(group.name, trials[group.levels].sum()) for group in grouping.groups(trials)]


@pytest.mark.parametrize(
    ("values", "groups"),
    [
        ([True] * 30 + [False] * 50, [("false", 50), ("true", 30)]),
        ([3, 1, 2.5] * 20, [("1", 20), ("2.5", 20), ("3", 20)]),
        ([0.0, -0.0] * 20 + [None] * 20, [("0", 40), ("missing", 20)]),
        (
            [0] * 900 + list(range(1, 401)),
            [
                ("0", 900),
                ("under 100, not 0", 99),
                ("100 to under 200", 100),
                ("200 to under 300", 100),
                ("300 or more", 101),
            ],
        ),
        ([1, "1", True, "other", ""] * 20, [(name, 20) for name in ('""', '"1"', '"other"', "true", "1")]),
        ([f"user{n}" for n in range(500)], [("other", 500)]),
        (["us"] * 90 + ["de"] * 30 + ["va"], [("us", 90), ("de or other", 31)]),
        (["us"] * 90 + ["va"] * 15 + [None] * 15, [("us", 90), ("other", 30)]),
        (["us"] * 19, []),
    ],
)
def test_groups(values, groups):
    assert shown(values) == groups


@pytest.mark.parametrize("seed", range(30))
def test_any_values_are_all_counted_in_large_groups_with_distinct_names(seed):
    rng = np.random.default_rng(seed)
    makers = [
        lambda: None,
        lambda: f"v{rng.zipf(1.5)}",
        lambda: bool(rng.random() < 0.1),
        lambda: int(rng.geometric(0.3)),
        lambda: float(rng.standard_cauchy()),
        lambda: float(rng.choice([-1e308, 1.7e308]) * rng.random()),
    ]
    kinds = rng.choice(len(makers), rng.integers(20, 900), p=rng.dirichlet([0.3] * len(makers)))
    names, trials = zip(*shown([makers[kind]() for kind in kinds]), strict=True)
    assert sum(trials) == len(kinds) and min(trials) >= MIN_GROUP_TRIALS and len(set(names)) == len(names)


@pytest.mark.parametrize(("mean", "spread"), [(0, 1e-7), (50, 30), (1.8e12, 1e4)])
def test_no_range_ends_on_one_persons_number(mean, spread):
    values = np.random.default_rng(0).normal(mean, spread, 200).tolist()
    edges = Grouping().revised(column(values), 0).edges
    assert len(edges) == 3 and not set(edges) & set(values)


def test_groups_are_kept_until_they_are_clearly_worse():
    rng = np.random.default_rng(1)

    def sample(scale=1, more=()):
        texts = [f"c{each}" for each in rng.integers(20, size=2000)]
        return column([*texts, *(scale * rng.lognormal(size=2000)).tolist(), *more])

    first = Grouping().revised(sample(), 0)
    assert all(first.revised(sample(), 0) == first for _ in range(5))
    assert set(first.revised(sample(more=["new"] * 400), 0).texts) - set(first.texts) == {"new"}
    assert first.revised(sample(scale=10), 0).edges[0] > first.edges[-1]
