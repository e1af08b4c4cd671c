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
    # A variant that a segment has not had counts there as one average trial.
    counted = np.where(trials > 0, trials, 1)
    average = successes.sum(-1, keepdims=True) / trials.sum(-1, keepdims=True)
    rates, shares = np.where(trials > 0, successes, average) / counted, sizes[used, None] / sizes.sum()
    worth = trials.any(0) / (shares**2 / counted).sum(0)
    return Evidence(worth * (shares * rates).sum(0), worth, by_segment.priors)


def leader(by_segment: Evidence, sizes: Floats, shifts: Floats | None, among: NDArray[np.bool_]) -> int:
    rates = shrunk_rates(*shifted(by_segment.successes, by_segment.trials, shifts))
    earned = np.where(by_segment.trials.any(0), sizes @ rates, -1)
    return int(np.where(among, earned, -2).argmax())
