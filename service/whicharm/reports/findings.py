"""Says in words what the trials show: which variant leads, by how much at least, and what is proven."""

import math
from functools import cached_property

import numpy as np

from whicharm.inference.lift import Lifts
from whicharm.model.clock import in_words
from whicharm.model.roster import Roster
from whicharm.policies import Bools
from whicharm.reports.metric_results import MetricResults

_NAMES_LISTED = 3


def quoted(roster: Roster, slot: int) -> str:
    return f"“{roster.names[slot]}”"


def listed(roster: Roster, mask: Bools) -> str:
    """Returns the names of the marked variants in words, or the first few of them."""
    slots = np.flatnonzero(mask).tolist()
    names = [quoted(roster, slot) for slot in slots[:_NAMES_LISTED]]
    names += [f"{len(slots) - _NAMES_LISTED:,} more"] * (len(slots) > _NAMES_LISTED)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


class Findings:
    """The findings on the main metric's leader. Sentences that may be empty begin with a space."""

    def __init__(self, main: MetricResults, further: list[MetricResults]) -> None:
        self._main, self._further = main, further
        self._roster, self._leader = main.roster, main.leader
        self._rivals = main.roster.enabled & (np.arange(len(main.roster)) != main.leader)

    @cached_property
    def _versus(self) -> int:
        """The slot that the leader is measured against: the control, or else the runner-up."""
        control = self._roster.control
        return control if self._leader != control else self._main.estimate.highest_rate(self._rivals)

    @property
    def standing(self) -> str:
        """What follows "it is", with the leader as "it"."""
        main, versus, leader = self._main, self._versus, self._leader
        beats, other = main.test.beats[leader], quoted(self._roster, versus)
        lead = _Lead(main, main.lifts_over(versus), leader)
        at_least = f", by at least {lead.least}" if lead.is_clear else ""
        if beats[versus] and (unbeaten := self._rivals & ~beats).any():
            return f"proven better than {other}{at_least}, but not yet than {listed(self._roster, unbeaten)}"
        if beats[versus] and self._rivals.sum() > 1:
            others = "variant" if self._roster.enabled.all() else "enabled variant"
            return (
                f"proven better than every other {others}"
                + f", and than {other}{at_least[1:]}" * lead.is_clear
            )
        if beats[versus]:
            return f"proven better than {other}{at_least}"
        if lead.is_clear and not lead.is_whole:
            return f"ahead of {other} by at least {lead.least} so far, but that is not proven: {self._unseen}"
        if lead.is_clear:
            return f"ahead of {other} by at least {lead.least}, but that is not proven"
        if not lead.is_ahead:
            return f"the best of the unbeaten variants, but not ahead of {other}"
        if not lead.has_interval:
            return f"ahead of {other} by {lead.estimate}, but it is too early to say how sure that is"
        so_far = "" if lead.is_whole else " so far"
        return f"ahead of {other} by {lead.estimate}{so_far}, which is not proven: it could be {lead.range}"

    @property
    def caveats(self) -> str:
        """Sentences on what speaks against the leader: a disabled variant that beat it, or another metric."""
        better = self._main.test.beats[:, self._leader] & ~self._roster.enabled
        disabled = (
            f" It is only the best of those enabled: {listed(self._roster, better)} beat it."
            if better.any()
            else ""
        )
        return disabled + "".join(self._worse_on(each) for each in self._further)

    @property
    def apart(self) -> str:
        """The rivals that have never been on offer together with the leader, in words. Empty if none."""
        return listed(self._roster, self._main.lifts_over(self._leader).is_apart & self._rivals)

    @property
    def _unseen(self) -> str:
        main = self._main
        horizon_ms = main.ages_ms[main.lifts_over(self._versus).horizon[self._leader]]
        return (
            f"only the first {in_words(horizon_ms / 1000)} after each trial can be compared yet, of"
            f" {in_words(main.metric.final_age_ms / 1000)}"
        )

    def _worse_on(self, results: MetricResults) -> str:
        """Returns a sentence if the leader is clearly the worse of the two on a further metric."""
        contrast = results.test.against_all(self._versus).at(self._leader)
        if results.metric.is_guardrail and self._leader != self._roster.control:
            return ""  # a guardrail has words of its own
        if not contrast.difference > contrast.margin(results.test.alpha):
            return ""
        loss = _Lead(results, results.lifts_over(self._versus), self._leader, sign=-1)
        by = f", by {loss.least} to {loss.most}" if loss.is_clear else ""
        so_far = "" if loss.is_whole else " so far"
        other = quoted(self._roster, self._versus)
        return f" But on `{results.metric.name}` it is worse than {other}{so_far}{by}."


class _Lead:
    """By how much a variant is better, or with `sign` -1 worse: as a lift, or else as a difference."""

    def __init__(self, results: MetricResults, lifts: Lifts, slot: int, sign: int = 1) -> None:
        self._is_lift = bool(np.isfinite(lifts.lift.estimate[slot]))
        bounded = lifts.lift if self._is_lift else lifts.difference
        self._estimate, *ends = (float(sign * results.metric.sign * each[slot]) for each in bounded)
        self._low, self._high = sorted(ends)
        self._is_share = self._is_lift or results.experiment.is_duel
        self.is_whole = bool(lifts.is_whole[slot])
        self.is_ahead, self.is_clear = self._estimate > 0, self._low > 0
        self.has_interval = math.isfinite(self._high - self._low)

    @property
    def estimate(self) -> str:
        return self._amount(self._estimate)

    @property
    def least(self) -> str:
        step = 10 ** (math.floor(math.log10(self._low)) - 1)
        return self._amount(math.floor(self._low / step + 1e-9) * step)  # rounded down, so that it holds

    @property
    def most(self) -> str:
        return self._amount(self._high)

    @property
    def range(self) -> str:
        return f"from {self._amount(-self._low)} worse to {self.most} better"

    def _amount(self, value: float) -> str:
        scaled = value * 100 if self._is_share else value
        digits = (
            f"{scaled:,.0f}"
            if scaled >= 10
            else np.format_float_positional(scaled + 0.0, 2, fractional=False, trim="-")
        )
        return digits + ("%" if self._is_lift else " points" if self._is_share else "")
