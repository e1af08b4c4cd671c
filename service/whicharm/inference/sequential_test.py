"""The sequential test of which variant has beaten which. It is valid however often it is read.

The service and the simulator both add trials up to `checkpoint`, then call `judge`. Checkpoints and forecasts
depend on nothing but the order of the trials, so one history always gives one verdict.
"""

import numpy as np

from whicharm.inference.pairwise import ALL, Differences, PairwiseScores
from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Block, Forecast, Frame
from whicharm.stats.sums import Sums

FALSE_WINNER_RATE = 0.05
# With `planned_trials`, the one look takes this much of that rate, and the sequence the rest.
_LOOK_RATE = 0.04
_FIRST_CHECKPOINT = 20


def next_checkpoint(judged_trials: int, variants: int, planned: int | None = None) -> int:
    """Returns the trial count at which to judge next: 2% more, or `planned` if that comes first.

    The step has a least and a greatest size, which depend on the number of `variants`.
    """
    step = min(max(10 * variants, judged_trials // 50), max(20_000, 100 * variants))
    checkpoint = judged_trials + step if judged_trials else _FIRST_CHECKPOINT
    return planned if planned and judged_trials < planned < checkpoint else checkpoint


class SequentialTest:
    def __init__(
        self, variants: int, runs: tuple[int, ...] = (), segments: int = 1, planned: int | None = None
    ) -> None:
        shape = (*runs, variants)
        self.planned = planned
        self.pairs = PairwiseScores(segments, shape)
        self.served = np.zeros((3, segments, *shape))  # the `Sums` of each variant's trials
        # The trials and successes of all variants, while each variant was on offer.
        self.offers = np.zeros((2, segments, *shape))
        self.take_stock()

    @property
    def trials(self) -> Floats:
        return np.asarray(self.served[0].sum(0))

    @property
    def successes(self) -> Floats:
        return np.asarray(self.served[1].sum(0))

    @property
    def offered(self) -> Bools:
        """Whether each variant has been on offer in any trial."""
        return np.asarray(self.offers[0].reshape(-1, self.offers.shape[-1]).any(0))

    @property
    def variants(self) -> int:
        return max(2, int(self.offered.sum()))

    @property
    def checkpoint(self) -> int:
        return next_checkpoint(self.judged_trials, self.variants, self.planned)

    @property
    def alpha(self) -> float:
        """The error rate of each pair's confidence sequence."""
        return (FALSE_WINNER_RATE - (_LOOK_RATE if self.planned else 0)) / (self.variants - 1)

    @property
    def dispersion(self) -> Floats:
        return self.forecast.dispersion

    @property
    def rarer_outcomes(self) -> Floats:
        """The total successes, or failures if fewer, as an equivalent number of 0-or-1 rewards."""
        rarer = np.minimum(self.successes.sum(-1), (self.trials - self.successes).sum(-1))
        return np.asarray(rarer / self.dispersion[..., 0])

    def add(self, trials: Block | Frame) -> None:
        if isinstance(trials, Frame):
            self.pairs.add_frame(trials, self.forecast.pooled_rate)
            self.served[:, 0] += Sums.by_variant(trials.variants, trials.outcomes, self.served.shape[-1])
            offered = ~np.isnan(trials.probabilities)
            self.offers[:, 0] += offered.sum(0), trials.outcomes @ offered
        else:
            self.pairs.add_block(trials, self.forecast.pooled_rate)
            sums = np.array(trials.sums)
            self.served[:, trials.segment] += sums
            self.offers[:, trials.segment] += sums[:2].sum(-1, keepdims=True) * ~np.isnan(trials.allocation)

    def take_stock(self) -> None:
        """Counts all trials so far as judged, and forecasts the next ones' outcomes from them."""
        self.judged_trials = round(self.trials.sum(-1).max())
        self.forecast = Forecast.of(Sums(*self.served.sum(1)))

    def judge(self, earlier_look: Bools | None = None) -> None:
        """Tests every pair sequentially. At exactly `planned` trials, also runs the fixed-horizon z-test.

        In a recount, pass the earlier `pairs.beats` as `earlier_look`: the z-test then tries only those wins.
        """
        self.take_stock()
        self.pairs.judge(self.dispersion, self.alpha)
        if self.judged_trials == self.planned:
            pairs = np.ones(self.pairs.proven.shape, bool) if earlier_look is None else earlier_look
            self.pairs.judge(self.dispersion, _LOOK_RATE / (self.variants - 1), pairs)

    def differences(self, rows: slice = ALL) -> Differences:
        return self.pairs.differences(self.dispersion, self.alpha, rows)

    def beaten(self, enabled: Bools) -> Bools:
        """Returns a mask of the variants that some enabled variant has beaten."""
        return np.asarray((self.pairs.beats & enabled[..., None]).any(-2))

    def winners(self, enabled: Bools) -> Bools:
        """Returns a mask of the variant, if any, that beats every other enabled one."""
        wins = (self.pairs.beats & enabled).sum(-1)
        winners: Bools = enabled & (wins > 0) & (wins == enabled.sum() - 1)
        return winners
