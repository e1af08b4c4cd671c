"""Predictions take noise out of comparisons, and the variance that is claimed is the one that is left."""

import numpy as np
import pytest

from whicharm.inference.pairwise import PairwiseSums
from whicharm.learners.context.observations import Contexts
from whicharm.learners.prediction import OutcomeModel
from whicharm.stats.frame import Block, Moments, Predicted
from whicharm.stats.sums import Extremes

TRIALS = 600
WIDE = Extremes(-1e3, 1e3)
REACHED = (TRIALS, 400, 200)  # how many trials have reached each of three ages


def compare(predictions, gains, events, shares=(0.5, 0.5), aggregate="sum", seed=0):
    """Returns a plain and an adjusted contrast. `gains` and `events` are (variants, ages, runs, trials)."""
    runs = len(predictions)
    is_second = np.random.default_rng(seed).random(predictions.shape) < shares[1]
    masks = np.stack([~is_second, is_second], -1)
    totals, counts = (
        np.cumsum([0 * predictions, *np.where(is_second, *each[::-1])], 0) for each in (gains, events)
    )
    both = [PairwiseSums(2, (runs,), 1, 3, aggregate, has_predictions) for has_predictions in (False, True)]
    for place, (younger, older) in enumerate([(0, 1), (1, 2), (2, 3), (0, 3)]):
        moments = Moments.between((totals[younger], counts[younger]), (totals[older], counts[older]))
        moments = moments._replace(trials=np.ones(predictions.shape))
        seen = masks * (np.arange(TRIALS) < REACHED[older - 1])[:, None]
        sums = np.einsum("frt,rtv->frv", [*moments, *Predicted.of(predictions, moments)], seen)
        for pairs in both:
            pairs.add_block(
                Block(np.tile(shares, (runs, 1)), Moments(*sums[:7]), 0, Predicted(*sums[7:])), place
            )
    return [pairs.contrast(WIDE).at(np.s_[:, 0, 1]) for pairs in both]


def people(runs, by_age=((1, 1, 1), (1, 1, 1))):
    """Returns each person's worth, and what each variant would gain from them at each age."""
    rng = np.random.default_rng(1)
    worth = rng.gamma(2, 1, (runs, TRIALS))
    gains = np.array(by_age)[..., None, None] * worth * rng.gamma(2, 0.5, (2, 3, runs, TRIALS))
    return worth, gains, np.ones(gains.shape)


@pytest.mark.parametrize("case", ["even", "uneven", "oldest unpredicted", "late only", "mean"])
def test_the_variance_is_removed_as_claimed(case):
    worth, gains, events = people(500, [(0, 0, 3)] * 2 if case == "late only" else [(1, 1, 1)] * 2)
    predictions = (worth - 2) * (np.arange(TRIALS) >= 150 * (case == "oldest unpredicted"))
    if case == "mean":
        events = np.random.default_rng(2).poisson(2, gains.shape)
    shares, aggregate = (0.8, 0.2) if case == "uneven" else (0.5, 0.5), "mean" if case == "mean" else "sum"
    plain, adjusted = compare(predictions, gains * events, events, shares, aggregate)
    assert abs(adjusted.difference.mean()) < 3 * adjusted.difference.std() / 500**0.5
    assert adjusted.difference.var() < 1.15 * adjusted.variance.mean()
    removed = plain.difference.var() - adjusted.difference.var()
    assert (plain.variance - adjusted.variance).mean() == pytest.approx(removed, rel=0.25)
    assert adjusted.difference.var() < 0.85 * plain.difference.var()
    assert adjusted.variance == pytest.approx(plain.variance * (1 - adjusted.variance_removed))


def test_a_true_difference_is_kept():
    worth, gains, events = people(200, [(1.2, 1.2, 1.2), (1, 1, 1)])
    assert compare(worth, gains, events)[1].difference.mean() == pytest.approx(1.2, abs=0.08)


@pytest.mark.parametrize(("factor", "offset"), [(-1, 0), (1e-6, 0), (1e4, 3e4)])
def test_the_scale_of_the_predictions_does_not_matter(factor, offset):
    worth, gains, events = people(3)
    one, other = (compare(each, gains, events)[1] for each in (worth, factor * worth + offset))
    assert other.difference == pytest.approx(one.difference)
    assert other.margin(0.05) == pytest.approx(one.margin(0.05))


@pytest.mark.parametrize("constant", [0, 0.3])
def test_predictions_that_are_all_alike_change_nothing(constant):
    worth, gains, events = people(3)
    for plain, adjusted in zip(*compare(0 * worth + constant, gains, events), strict=True):
        assert adjusted == pytest.approx(plain)


def explained(values, outcomes, events=None):
    """Fits the first half of the trials, and returns the share of the second's variance that is explained."""
    contexts, half = Contexts.of(values, len(values[0])), len(values) // 2
    model = OutcomeModel.fit(contexts[:half], outcomes[:half], events)
    return np.corrcoef(model.predict(contexts[half:]), outcomes[half:])[0, 1] ** 2


@pytest.mark.parametrize("wild", [None, "unknown", 1e308, -1e12])
def test_a_skewed_number_predicts_despite_wild_values_and_useless_attributes(wild):
    rng = np.random.default_rng(3)
    spend = rng.lognormal(3, 1, 6000)
    values = [[each, *rng.random(4), str(rng.integers(5)), f"id{n}"] for n, each in enumerate(spend)]
    for row in values[::50]:
        row[0] = wild
    assert explained(values, spend + rng.normal(0, spend.std(), 6000)) > 0.38  # of 0.5


def test_categories_predict_a_mean_and_not_its_number_of_events():
    rng = np.random.default_rng(4)
    is_slow, is_busy = rng.random((2, 2000)) < 0.5
    events = 1.0 + 5 * is_busy
    contexts = Contexts.of(
        [("3g" if slow else "5g", bool(busy)) for slow, busy in zip(is_slow, is_busy, strict=True)], 2
    )
    model = OutcomeModel.fit(contexts, events * (100 + 10 * is_slow + rng.normal(0, 1, 2000)), events)
    assert np.corrcoef(model.predict(contexts), is_slow)[0, 1] > 0.95


def test_there_is_no_model_of_noise_of_a_constant_or_of_the_time():
    rng = np.random.default_rng(5)
    contexts = Contexts.of([(n, *rng.random(9)) for n in range(4000)], 10)
    only_the_old_have_paid = rng.random(4000) < 0.3 * (np.arange(4000) < 2000)
    for outcomes in (rng.lognormal(0, 1, 4000), np.ones(4000), np.zeros(4000), 1.0 * only_the_old_have_paid):
        assert OutcomeModel.fit(contexts, outcomes) is None
