"""Stands in for Redis and the writer, so that offline runs allocate as the service does."""

import numpy as np
from numpy.typing import NDArray

from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import Knowledge
from whicharm.learners.rates.learner import RatesLearner
from whicharm.learners.snapshot import Reading, Snapshot
from whicharm.policies import Bools, Floats
from whicharm.stats.cohorts import Cohorts
from whicharm.stats.delay import bucket_of
from whicharm.stats.offers import Offers
from whicharm.stats.sums import Counts, Extremes, Sums

# The simulated time between two decisions, unless a run has its own.
DECISION_MS = 100
# A snapshot is due when the run's age has grown by this share. The writer takes them more often, but they
# are most of what a simulation costs.
_SNAPSHOT_GROWTH = 0.25


class Rehearsal:
    """Keeps in memory the sums that the service would keep for simulated runs, and builds their learner.

    Arrays are (runs, segments, variants), times are counted in decisions, and rewards are given as excess.
    """

    def __init__(
        self, shape: tuple[int, ...], config: LearnerConfig, decision_ms: float = DECISION_MS
    ) -> None:
        self._config, self._offers, self._decision_ms = config, Offers(shape[-2:]), decision_ms
        self.cohorts = Cohorts(shape)
        # As Redis would have them, but for `rewarded`, which no allocation depends on.
        self._counts = Counts(*np.zeros((len(Counts._fields), *shape)))
        self.sums = self._counts.sums
        start = np.inf if config.is_mean else 0.0
        self._lowest, self._highest = np.full(shape[0], start), np.full(shape[0], 0 - start)
        self._snapshot, self._snapshot_due_ms = Snapshot(), 0.0
        self._readings: list[Reading] = []

    @property
    def extremes(self) -> Extremes:
        return Extremes(self._lowest.copy(), self._highest.copy())

    def add_change(self, at: float) -> None:
        """Notes that a change to the definition moves traffic from time `at` on. It renews the snapshot."""
        self.cohorts.set_phases([*self.cohorts.changes_ms, round(at * self._decision_ms)])
        self.renew_snapshot()

    def renew_snapshot(self) -> None:
        self._snapshot_due_ms = 0.0

    def replace_variants(self, at: float, kept: list[int]) -> list[int]:
        """Retires every variant but those in the slots `kept`, and adds as many new ones after them.

        Returns each offer's new index.
        """
        offers, shape = self._offers.keep(kept), self.sums.trials.shape
        self.cohorts.keep(kept, offers)
        changes_ms = self.cohorts.changes_ms
        self.cohorts = Cohorts.from_bytes(self.cohorts.to_bytes(), (shape[-2], shape[-1]))
        self.cohorts.changes_ms = changes_ms
        for counts in self._counts:
            counts[..., : len(kept)], counts[..., len(kept) :] = counts[..., kept], 0
        self._readings = []
        self.add_change(at)
        return offers

    def add_extremes(self, runs: NDArray[np.intp], rewards: Floats) -> None:
        """Widens the runs' extremes by single rewards, one per element: trials', or under a mean events'."""
        np.minimum.at(self._lowest, runs, rewards)
        np.maximum.at(self._highest, runs, rewards)

    def add_trials(
        self, at: float, offered: Bools, added: Sums, rewards: Floats, inverses: Floats | None = None
    ) -> int:
        """Adds the sums of trials decided at time `at`, and returns the index of the offer `offered`.

        `rewards` counts each run's undelayed rewards. `inverses` are 1 / each variant's probability.
        Sums do not show the extremes, so give any amounts to `add_extremes` too. Under a mean, add the trials
        with no reward, and their events by `add_rewards`.
        """
        offer = self._offers.number(offered)
        self.cohorts.make_room(offer + 1)
        self.cohorts.open(np.array([at * self._decision_ms]), np.ones(1), at * self._decision_ms)
        for by_cohort, running, amounts in zip(self.cohorts.sums, self.sums, added, strict=True):
            by_cohort[-1, :, offer] += amounts
            running += amounts
        if inverses is not None and self._config.policy.kind.reads_advantages:
            self.cohorts.inverse_sums()[:, -1, :, offer] += inverses * added[:2]
        self.cohorts.counted_delays[:, 0] += rewards
        return offer

    def add_rewards(
        self,
        decided: Floats,
        delays: Floats,
        offers: NDArray[np.intp],
        places: NDArray[np.intp],
        rewards: Floats,
        inverses: Floats,
        events: Floats | None = None,
    ) -> None:
        """Adds rewards, one trial's per element. `places` are flat indices in (runs, segments, variants).

        Under a mean each is one event, or the sum of so many `events`, to be given to `add_extremes`.
        """
        runs, *cells = np.unravel_index(places, self.sums.trials.shape)
        in_cohorts = self.cohorts.index_of(decided * self._decision_ms), runs, offers, *cells
        for sums, where in ((self.cohorts.sums, in_cohorts), (self.sums, (runs, *cells))):
            np.add.at(sums.total, where, rewards)
            np.add.at(sums.squares, where, rewards**2)
        if events is None:
            self.add_extremes(runs, rewards)
            events = np.ones(len(rewards))
        if self._config.is_mean:
            np.add.at(self.cohorts.events(), in_cohorts, events)
            np.add.at(self._counts.events, (runs, *cells), events)
            np.add.at(self._counts.products, (runs, *cells), events * rewards)
            np.add.at(self._counts.event_squares, (runs, *cells), events**2)
        elif self._config.policy.kind.reads_advantages:
            np.add.at(self.cohorts.inverse_sums()[1], in_cohorts, rewards * inverses)
        np.add.at(self.cohorts.counted_delays, (runs, bucket_of(delays * self._decision_ms)), 1)

    def learner(self, now: float, beaten: Bools | bool = False, for_report: bool = False) -> RatesLearner:
        """Returns the learner that a worker would have now. With `for_report`, fits it as a report does."""
        config, now_ms = self._config, round(now * self._decision_ms)
        counts, extremes = Counts(*np.array(self._counts)), self.extremes
        if for_report or now_ms >= self._snapshot_due_ms:
            self.cohorts.merge(now_ms)
            self._snapshot = RatesLearner.fit(config, self.cohorts, counts, extremes, now_ms, for_report)
            self._snapshot_due_ms = now_ms + min(
                _SNAPSHOT_GROWTH * now_ms, (config.half_life_ms or np.inf) / 10
            )
        readings = [*self._readings, Reading(now_ms, config.sums(counts))]
        knowledge = Knowledge(counts, self._snapshot, readings, beaten, extremes=extremes)
        learner = RatesLearner(config, knowledge)
        self._readings = learner.timeline.readings
        return learner
