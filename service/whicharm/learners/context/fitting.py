"""The regression's posterior, by the Laplace approximation.

In the encoded context x, variant a has the log odds x·(b + uₐ): all variants share the weights b, and uₐ are
a's own. Given b the variants are independent, so the cost is linear in their number.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from whicharm.learners.context.design import Design
from whicharm.policies import Floats

# A row keeps at least this share of the pooled curvature, so that a surprise cannot throw the fit far.
MIN_CURVATURE = 0.005


class Likelihood(NamedTuple):
    """Each variant's log likelihood as a quadratic in its weights w: w·target − w·curvature·w / 2."""

    curvature: Floats  # (K, columns, columns)
    target: Floats  # (K, columns)

    @classmethod
    def near(cls, design: Design, log_odds: Floats, pooled: float, variants: int) -> "Likelihood":
        """Returns the second-order Taylor expansion around each row's `log_odds`.

        `pooled`, the rate of all rows, only sets a lower bound on each row's curvature.
        """
        rates = expit(log_odds)
        slopes = design.trials * np.maximum(rates * (1 - rates), MIN_CURVATURE * pooled * (1 - pooled))
        targets, roots = slopes * log_odds + design.successes - design.trials * rates, np.sqrt(slopes)
        result = cls(np.zeros((variants, design.width, design.width)), np.zeros((variants, design.width)))
        for variant, rows in design.blocks():
            columns = design.columns(rows)
            result.target[variant] += columns @ targets[rows]
            columns *= roots[rows]
            result.curvature[variant] += columns @ columns.T
        return result


def _inverse(curvature: Floats, variances: Floats) -> Floats:
    """Returns the posterior covariance, from the likelihood's curvature and independent priors."""
    return np.asarray(np.linalg.inv(curvature + np.diag(1 / variances)), float)


class WeightsPosterior(NamedTuple):
    """The normal posterior of the shared weights b, and of each variant's own weights uₐ.

    A variant's own weights cover only the first columns, which are the features'.
    """

    shared: Floats  # the mean of b
    shared_covariance: Floats
    own: Floats  # (K, own columns): the mean of uₐ
    own_covariance: Floats  # (K, own columns, own columns), given b
    pull: Floats  # (K, own columns, columns): how far uₐ falls as b rises

    @classmethod
    def of(
        cls, likelihood: Likelihood, shared_variances: Floats, own_variances: Floats
    ) -> "WeightsPosterior":
        (curvature, target), width = likelihood, len(own_variances)
        own_covariance = _inverse(curvature[:, :width, :width], own_variances)
        pull = own_covariance @ curvature[:, :width]
        alone = (own_covariance @ target[:, :width, None])[..., 0]
        # What the variants' own weights leave of the curvature. The first rows avoid a subtraction.
        left = np.empty(curvature.shape[1:])
        left[:width] = pull.sum(0) / own_variances[:, None]
        left[width:, :width] = left[:width, width:].T
        across = curvature[:, width:, :width]
        left[width:, width:] = (curvature[:, width:, width:] - across @ pull[..., width:]).sum(0)
        covariance = _inverse((left + left.T) / 2, shared_variances)
        unexplained = (target[:, width:] - (across @ alone[..., None])[..., 0]).sum(0)
        shared = covariance @ np.concatenate([alone.sum(0) / own_variances, unexplained])
        return cls(shared, covariance, alone - pull @ shared, own_covariance, pull)

    @property
    def weights(self) -> Floats:
        """The mean of b + uₐ: (K, columns)."""
        weights = np.tile(self.shared, (len(self.own), 1))
        weights[:, : self.own.shape[1]] += self.own
        return weights

    def contrast_covariances(self, traffic: Floats) -> Floats:
        """Returns the covariance of each variant's weights, less the uncertainty that all variants share.

        Shared uncertainty cannot change which variant is best. It is averaged over the variants by `traffic`,
        their shares of the trials.
        """
        apart = self.pull - np.tensordot(traffic, self.pull, 1)
        covariances: Floats = self.own_covariance + apart @ self.shared_covariance @ apart.swapaxes(1, 2)
        return covariances

    def joint_covariance(self, span: slice) -> Floats:
        """Returns the joint covariance of all variants' own weights in these columns."""
        variants, width = self.own[:, span].shape
        pull = self.pull[:, span].reshape(variants * width, -1)
        covariance: Floats = pull @ self.shared_covariance @ pull.T
        each = np.arange(variants)
        covariance.reshape(variants, width, variants, width)[each, :, each] += self.own_covariance[
            :, span, span
        ]
        return covariance

    def variances(self, gradients: Floats) -> Floats:
        """Returns the variance of gradients[a]·(b + uₐ) for each variant."""
        own = gradients[:, : self.own.shape[1]]
        shared = gradients - np.einsum("ki,kij->kj", own, self.pull)
        given = np.einsum("ki,kij,kj->k", own, self.own_covariance, own)
        variances: Floats = given + (shared @ self.shared_covariance * shared).sum(1)
        return np.maximum(variances, 0)
