"""`analyze --covariate`: takes out of a finished test the noise that columns of its file explain."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from whicharm.inference.adjustment import Adjustment
from whicharm.inference.fixed_horizon import Sample
from whicharm.learners.context.observations import NUMBER, Contexts
from whicharm.learners.prediction import OutcomeModel, Predictor, sample_size
from whicharm.offline.files.results.trials import Trials
from whicharm.policies import Floats
from whicharm.stats.frame import Predicted
from whicharm.stats.sums import Ints

# Each of so many parts of the trials is predicted from the others, so no outcome predicts itself.
_FOLDS = 5
_PREDICTED_AT_ONCE = 20_000


class Adjusted(NamedTuple):
    samples: list[Sample]  # each variant's, with the mean and the spread that are left
    variance_removed: float
    shared_variance: float  # of the error that all the adjusted means have in common


def adjust(samples: Sequence[Sample], trials: Trials, covariates: Sequence[str]) -> Adjusted | None:
    """Adjusts the variants' `samples`, which sum these trials. None if the covariates explain nothing."""
    if not (predictions := _predictions(trials, trials.values_of(covariates))).any():
        return None
    counts, means = np.bincount(trials.variants), np.array([each.mean for each in samples])
    events = np.ones(len(predictions)) if trials.events is None else trials.events

    def by_variant(values: Floats) -> Floats:
        return np.asarray(np.bincount(trials.variants, values) / counts)[:, None]

    # Outcomes are taken about their variant's mean. Under a mean for each event, this is the delta method.
    residuals = (trials.totals - means[trials.variants] * events) / by_variant(events)[trials.variants, 0]
    arrivals, spreads, shares = (
        by_variant(residuals),
        by_variant(residuals**2),
        counts[:, None] / counts.sum(),
    )
    if not spreads.any():
        return None
    terms = predictions, predictions**2, predictions * residuals, 0 * predictions
    predicted = Predicted._make(map(by_variant, terms))
    adjustment = Adjustment(arrivals, predicted, shares, 0.0)
    left = adjustment.left_of(spreads, arrivals, predicted)
    adjusted = [
        # A variant whose outcomes are all alike still takes on the noise of its predictions.
        Sample(own.trials, own.total - luck * own.trials, own.trials**2 * spread / count)
        for own, luck, spread, count in zip(
            samples, adjustment.luck[:, 0].tolist(), left[:, 0].tolist(), counts.tolist(), strict=True
        )
    ]
    explained = max(float((shares * (spreads - left)).sum()), 0.0)
    return Adjusted(adjusted, explained / float((shares * spreads).sum()), explained / len(predictions))


def _predictions(trials: Trials, contexts: Contexts) -> Floats:
    # The model expects most trials to have 0, as those with no reward do in the service.
    excess = trials.totals - np.median(trials.outcomes) * (1 if trials.events is None else trials.events)
    folds, predictions = np.array_split(_shuffled(trials, contexts), _FOLDS), np.zeros(len(excess))
    for at, fold in enumerate(folds):
        rows = np.concatenate(folds[at + 1 :] + folds[:at])[: sample_size(len(contexts.texts))]
        events, predictor = None if trials.events is None else trials.events[rows], Predictor()
        fit = partial(OutcomeModel.fit, contexts[rows], excess[rows], events)
        predictor.review(int(np.count_nonzero(excess[rows])), fit)
        if predictor.model:
            for part in np.array_split(fold, len(fold) // _PREDICTED_AT_ONCE + 1):
                predictions[part] = predictor.model.predict(contexts[part])
    return predictions


def _shuffled(trials: Trials, contexts: Contexts) -> Ints:
    """Returns the trials in a random order that is the same however the file is sorted."""
    keys = [trials.variants, trials.totals, *([] if trials.events is None else [trials.events])]
    for codes, numbers, texts in zip(contexts.codes, contexts.numbers, contexts.texts, strict=True):
        ranks = np.arange(NUMBER + 1 + len(texts))
        ranks[[texts[text] for text in sorted(texts)]] = ranks[NUMBER + 1 :].copy()
        keys += [ranks[codes], numbers]
    return np.random.default_rng(0).permutation(np.lexsort(keys))
