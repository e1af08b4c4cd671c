"""Thompson sampling (Thompson 1933), as probabilities, and a tuned form of it."""

import numpy as np

from whicharm.policies.best import probability_best
from whicharm.policies.evidence import Evidence, Floats

# The tuned prior is worth this many of the rarer outcome, at the pooled rate.
PRIOR_OUTCOMES = 10


def posterior(
    evidence: Evidence, alpha: Floats | float = 1.0, beta: Floats | float = 1.0
) -> tuple[Floats, Floats]:
    """Update each variant's own prior, or Beta(alpha, beta) where it has none."""
    if evidence.priors is not None:
        own_alpha, own_beta = evidence.priors.T
        alpha = np.where(np.isnan(own_alpha), alpha, own_alpha)
        beta = np.where(np.isnan(own_beta), beta, own_beta)
    return alpha + evidence.successes, beta + evidence.failures


def weights(evidence: Evidence) -> Floats:
    return probability_best(*posterior(evidence))


def tuned_weights(evidence: Evidence) -> Floats:
    successes = evidence.successes.sum(-1, keepdims=True) + 1
    failures = evidence.failures.sum(-1, keepdims=True) + 1
    scale = PRIOR_OUTCOMES / np.minimum(successes, failures)
    return probability_best(*posterior(evidence, scale * successes, scale * failures)) ** 2


def tuned_floor(evidence: Evidence) -> Floats:
    """min(1/K, 2/√(Kt)), written so that t may be 0."""
    count = evidence.trials.shape[-1]
    floor: Floats = 2 / np.sqrt(count * np.maximum(evidence.trials.sum(-1, keepdims=True), 4 * count))
    return floor
