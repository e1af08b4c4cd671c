"""The probability that each variant has the highest rate, by quadrature.

If variant i's rate has the CDF Fᵢ, the highest rate has the CDF H = ∏ Fᵢ. A highest rate of x is variant i's
with probability d log Fᵢ / d log H at x. So each grid cell's ΔH is split in proportion to Δ log Fᵢ.
"""

import math

import numpy as np
from scipy.special import betainc, expit, log_expit, ndtr

from whicharm.policies.kind import Floats

# The grid's cells at each attempt. A row is tried again only if its grid proves too coarse.
CELLS = (40, 48, 64, 128, 256)
# A cell may hold this much of H, and where H is still small, this multiple of H plus a negligible mass.
MAX_CELL_MASS = 0.2
MAX_CELL_GROWTH = 10.0
NEGLIGIBLE_MASS = 0.001
# Dropping every other point may move the probabilities by this much in all.
MAX_CHANGE = 0.01
# A parameter this small makes a long tail that ends in a cliff, which wide cells can miss unnoticed.
CLIFF_BELOW = 0.25
CLIFF_REFINEMENTS = 3
# The grid leaves out about exp(−TAIL) of H at each end.
TAIL = 8.0
# Rows are taken in blocks of about this many variants, so that the work stays in the processor's cache.
BLOCK_VARIANTS = 2048

# With both parameters at least this, the normal form stands in for the much slower exact function.
NORMAL_FROM = 4.0
# Past this logit a tail is exponential to within rounding, and further out the rate would underflow.
FAR_LOGIT = 60.0
# Keeps logarithms finite.
SMALLEST_CDF = 1e-30


def probability_best(alpha: Floats, beta: Floats) -> Floats:
    """Returns each variant's chance of the highest rate, for independent Betas along the last axis."""
    shape = alpha.shape
    alpha, beta = alpha.reshape(-1, shape[-1]), beta.reshape(-1, shape[-1])
    best = np.empty(alpha.shape)
    rows = max(1, BLOCK_VARIANTS // shape[-1])
    for start in range(0, len(best), rows):
        block = slice(start, start + rows)
        best[block] = _integrate(alpha[block], beta[block], _first_grid(alpha[block], beta[block]))
    return best.reshape(shape)


def _first_grid(alpha: Floats, beta: Floats) -> Floats:
    """Returns the first grid to integrate over, in log odds: (rows, points).

    It starts where the CDF of the highest rate leaves 0, and is densest there, to resolve narrow posteriors.
    """
    lows, highs = _logit_span(alpha, beta, TAIL, TAIL + math.log(alpha.shape[-1]))
    low, high = lows.max(-1, keepdims=True), highs.max(-1, keepdims=True)
    scale = np.where(highs > low, highs - lows, np.inf).min(-1, keepdims=True)
    steps = np.arange(CELLS[0] + 1) / CELLS[0]
    grid: Floats = low + scale * np.sinh(steps * np.arcsinh((high - low) / scale))
    return grid


def _integrate(alpha: Floats, beta: Floats, grid: Floats, attempt: int = 1) -> Floats:
    logs = _log_cdf(alpha, beta, grid)
    highest = np.exp(logs.sum(1))
    mass = highest[:, 1:] - highest[:, :-1]
    fine = _share_out(logs, mass)
    change = fine - _share_out(logs[..., ::2], mass[:, ::2] + mass[:, 1::2])
    # The error falls with the square of the cell width, so Richardson extrapolation cancels most of it.
    best: Floats = np.maximum(fine + change / 3, 0)
    best /= best.sum(-1, keepdims=True)
    allowed = np.minimum(NEGLIGIBLE_MASS + MAX_CELL_GROWTH * highest[:, :-1], MAX_CELL_MASS)
    coarse = (mass > allowed).any(-1) | (np.abs(change).sum(-1) > MAX_CHANGE)
    if attempt <= CLIFF_REFINEMENTS:
        coarse |= np.minimum(alpha, beta).min(-1) < CLIFF_BELOW
    if attempt < len(CELLS) and coarse.any():
        finer = _regrid(grid[coarse], highest[coarse], CELLS[attempt])
        best[coarse] = _integrate(alpha[coarse], beta[coarse], finer, attempt + 1)
    return best


def _share_out(logs: Floats, mass: Floats) -> Floats:
    rises = logs[..., 1:] - logs[..., :-1]
    shares: Floats = np.einsum("rkc,rc->rk", rises, mass / np.maximum(rises.sum(1), 1e-12))
    return shares


def _regrid(grid: Floats, highest: Floats, cells: int) -> Floats:
    """Returns a finer grid, with its points dense where `highest`, the CDF of the highest rate, rises.

    Even spacing in the square root of that CDF gives the cells about equal errors.
    """
    progress = np.sqrt(highest) + np.linspace(0, 0.25, grid.shape[-1])
    progress = (progress - progress[:, :1]) / (progress[:, -1:] - progress[:, :1])
    # Offsets keep the rows apart, so that one interpolation serves them all.
    offsets = 2.0 * np.arange(len(grid))[:, None]
    finer = np.empty((len(grid), cells + 1))
    wanted = np.linspace(0, 1, cells // 2 + 1) + offsets
    finer[:, ::2] = np.interp(wanted, (progress + offsets).ravel(), grid.ravel())
    # Extrapolation needs each pair of cells to be halves.
    finer[:, 1::2] = (finer[:, :-1:2] + finer[:, 2::2]) / 2
    return finer


def _logit_span(alpha: Floats, beta: Floats, below: float, above: float) -> tuple[Floats, Floats]:
    """Returns each Beta's range in log odds. Its lower tail holds about e^−below, and its upper e^−above."""
    mode = np.log(alpha / beta)
    spread = np.sqrt(2 / alpha + 2 / beta)
    return mode - spread * below**0.5 - below / alpha, mode + spread * above**0.5 + above / beta


def _log_cdf(alpha: Floats, beta: Floats, logits: Floats) -> Floats:
    """Returns log Beta CDFs shaped (rows, K, points), from parameters (rows, K) and logits (rows, points)."""
    # More variants push the best one further up its tail, where the normal form needs a larger beta.
    small = (alpha < NORMAL_FROM) | (beta < max(NORMAL_FROM, 2.5 * math.log(alpha.shape[-1])))
    if small.any():
        cdf = _normal_cdf(np.maximum(alpha, NORMAL_FROM), np.maximum(beta, NORMAL_FROM), logits)
        cdf[small] = _exact_cdf(alpha[small][:, None], beta[small][:, None], logits[small.nonzero()[0]])
    else:
        cdf = _normal_cdf(alpha, beta, logits)
    return np.log(np.maximum(cdf, SMALLEST_CDF, out=cdf), out=cdf)


def _normal_cdf(alpha: Floats, beta: Floats, logits: Floats) -> Floats:
    """Approximates the Beta CDF by the normal CDF of the signed square root of the deviance."""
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
