"""The Beta distribution on the logit scale, where rates near 0 and 1 keep their digits."""

import math

import numpy as np
from scipy.special import betainc, expit, log_expit, ndtr

from whicharm.policies.evidence import Floats

# With both parameters at least this, the normal form stands in for the much slower exact function.
NORMAL_FROM = 4.0
# Past this logit a tail is exponential to within rounding, and further out the rate would underflow.
FAR_LOGIT = 60.0
# Keeps logarithms finite.
SMALLEST_CDF = 1e-30


def span(alpha: Floats, beta: Floats, below: float, above: float) -> tuple[Floats, Floats]:
    """Logits that leave out no more than about exp(−below) and exp(−above) of the mass."""
    mode = np.log(alpha / beta)
    spread = np.sqrt(2 / alpha + 2 / beta)
    return mode - spread * below**0.5 - below / alpha, mode + spread * above**0.5 + above / beta


def log_cdf(alpha: Floats, beta: Floats, logits: Floats) -> Floats:
    """Parameters (rows, K) and logits (rows, points) give (rows, K, points)."""
    # More variants push the best one further up its tail, where the normal form needs a larger beta.
    small = (alpha < NORMAL_FROM) | (beta < max(NORMAL_FROM, 2.5 * math.log(alpha.shape[-1])))
    if small.any():
        cdf = _normal_cdf(np.maximum(alpha, NORMAL_FROM), np.maximum(beta, NORMAL_FROM), logits)
        cdf[small] = _exact_cdf(alpha[small][:, None], beta[small][:, None], logits[small.nonzero()[0]])
    else:
        cdf = _normal_cdf(alpha, beta, logits)
    return np.log(np.maximum(cdf, SMALLEST_CDF, out=cdf), out=cdf)


def _normal_cdf(alpha: Floats, beta: Floats, logits: Floats) -> Floats:
    """The signed root of the deviance is very nearly normal; its mean and variance come from a series."""
    alpha, beta, logits = alpha[..., None], beta[..., None], logits[:, None]
    total = alpha + beta
    rate, rest = alpha / total, beta / total
    log_rate, log_rest = np.log(rate), np.log(rest)
    variance = 1 / alpha + 1 / beta
    precision = 1 - variance * (1 + 5 * rate * rest) / 18
    root = alpha * (log_rate - log_expit(logits))
    root += beta * (log_rest - log_expit(-logits))
    np.sqrt(np.abs(root, out=root), out=root)
    np.copysign(root, logits - (log_rate - log_rest), out=root)
    root *= np.sqrt(2 * precision)
    root += (rest - rate) * np.sqrt(variance / precision) / 3
    cdf: Floats = ndtr(root, out=root)
    return cdf


def _exact_cdf(alpha: Floats, beta: Floats, logits: Floats) -> Floats:
    upper = logits > 0
    near, far = np.where(upper, beta, alpha), np.where(upper, alpha, beta)
    distance = np.abs(logits)
    capped = np.minimum(distance, FAR_LOGIT)
    tail = betainc(near, far, expit(-capped)) * np.exp(near * (capped - distance))
    cdf: Floats = np.where(upper, 1 - tail, tail)
    return cdf
