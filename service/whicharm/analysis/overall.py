"""Each variant over all segments, from evidence that is (segments, K).

Segments count by their `sizes`, in real trials. A policy gives each variant its own mix of them, and one that
is served mostly to the keenest visitors is not the better for that.
"""

import numpy as np
from numpy.typing import NDArray

from whicharm.analysis.learning import shifted
from whicharm.analysis.posterior import shrunk_rates
from whicharm.policies import Evidence, Floats


def evidence(by_segment: Evidence, sizes: Floats) -> Evidence:
    """As many trials as would give each weighted rate its precision (Kish)."""
    used = sizes > 0
    successes, trials = by_segment.successes[used], by_segment.trials[used]
    if len(trials) < 2:
        return Evidence(successes.sum(0), trials.sum(0), by_segment.priors)
    # Where a variant was never served, as when it is not eligible there, it neither gains nor loses.
    average = successes.sum(-1, keepdims=True) / trials.sum(-1, keepdims=True)
    per_trial = np.divide(1, trials, out=np.zeros(trials.shape), where=trials > 0)
    rates, shares = np.where(trials > 0, successes * per_trial, average), sizes[used, None] / sizes.sum()
    worth = np.minimum(1 / np.maximum((shares**2 * per_trial).sum(0), 1e-300), trials.sum(0))
    return Evidence(worth * (shares * rates).sum(0), worth, by_segment.priors)


def leader(by_segment: Evidence, sizes: Floats, shifts: Floats | None, among: NDArray[np.bool_]) -> int:
    rates = shrunk_rates(*shifted(by_segment.successes, by_segment.trials, shifts))
    earned = np.where(by_segment.trials.any(0), sizes @ rates, -1)
    return int(np.where(among, earned, -2).argmax())
