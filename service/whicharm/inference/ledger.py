"""The main metric's ledger: running sums of its matured trials, for the gain and for personalisation."""

import numpy as np

from whicharm.inference.gain import MIN_REWARDS, Forecast, GainSums
from whicharm.inference.personalisation import PersonalisationSums
from whicharm.policies import Bools
from whicharm.stats.frame import Block, Frame
from whicharm.stats.sums import Extremes, Sums, dispersion

_FIRST_CHECKPOINT = 20


def next_checkpoint(trials: int, variants: int) -> int:
    """Returns the number of trials at which to take stock next: 2% more, within limits set by `variants`."""
    step = min(max(10 * variants, trials // 50), max(20_000, 100 * variants))
    return trials + step if trials else _FIRST_CHECKPOINT


class Ledger:
    """Adds the same trials to every accumulator. Callers call `take_stock` at each checkpoint.

    The trials may have further columns after the slots', for retired variants. Those count in the gain.
    """

    def __init__(self, variants: int, runs: tuple[int, ...] = ()) -> None:
        self.served = np.zeros((len(Sums._fields), *runs, variants))
        self.retired = np.zeros((len(Sums._fields), *runs, 1))  # like `served`, of all the retired together
        self.most_variants = np.zeros(())  # the most that were served side by side, if some are retired
        self.gain = GainSums(runs)
        self.personalisation = PersonalisationSums(variants)
        self.take_stock()

    @property
    def trials(self) -> int:
        return round(float((self.served[0].sum(-1) + self.retired[0, ..., 0]).max()))

    @property
    def variants(self) -> int:
        """How many variants have been served, and at least 2."""
        served = self.served[0].reshape(-1, self.served.shape[-1]).any(0).sum()
        return max(2, int(served), int(self.most_variants))

    def add(self, trials: Block | Frame) -> None:
        block = trials.as_block() if isinstance(trials, Frame) else trials
        sums = Sums._make(block.sums[:3])
        rows = tuple(range(1, 1 + block.allocation.ndim - self.served[0].ndim))  # a frame's allocations
        added, slots = np.sum(sums, rows), self.served.shape[-1]
        self.served += added[..., :slots]
        if added.shape[-1] > slots:
            self.retired += added[..., slots:].sum(-1, keepdims=True)
            self.most_variants[...] = max(self.most_variants, (~np.isnan(block.allocation)).sum(-1).max())
        columns = np.minimum(np.arange(added.shape[-1]), slots)
        pooled_rate, rates, variances = self._forecast
        forecast = Forecast(pooled_rate, rates[..., columns], variances[..., columns])
        self.gain.add(block.allocation, sums, forecast)
        if isinstance(trials, Frame) and trials.is_personal:
            self.personalisation.add(block.allocation, sums, forecast)

    def keep(self, slots: list[int]) -> None:
        """Retires every variant but those in `slots`. Their trials stay in the gain."""
        self.most_variants[...] = self.variants
        self.retired += np.delete(self.served, slots, -1).sum(-1, keepdims=True)
        self.served = self.served[..., slots]
        self.personalisation.stacked = self.personalisation.stacked[:, slots]
        self.take_stock()

    def take_stock(self) -> None:
        """Forecasts the next trials' outcomes from all so far."""
        self._forecast = Forecast.of(Sums(*np.concatenate([self.served, self.retired], -1)))

    def gain_has_floor(self, promised: float) -> Bools:
        """Returns whether the logged probabilities and the `promised` floor allow the gain an interval."""
        return self.gain.has_floor(promised, self.variants, self.trials)

    def has_enough_rewards(self, extremes: Extremes) -> Bools:
        """Returns whether the sums are close enough to normal for a fixed-horizon interval."""
        pooled, (lowest, highest) = Sums(*self.served.sum(-1) + self.retired[..., 0]), extremes
        span = np.where(highest > lowest, highest - lowest, np.inf)
        total, squares = pooled.residuals(np.asarray(lowest))
        rescaled = Sums(pooled.trials, total / span, squares / span**2)
        rarer = np.minimum(rescaled.total, rescaled.trials - rescaled.total)
        return np.asarray(rarer / dispersion(rescaled) >= MIN_REWARDS)
