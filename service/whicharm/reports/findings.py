"""Says in words what the trials show: which variant leads, by how much at least, and what is proven."""

from functools import cached_property

import numpy as np

from whicharm.model.clock import in_words
from whicharm.model.roster import Roster
from whicharm.policies import Bools
from whicharm.reports.lead import Lead
from whicharm.reports.metric_results import MetricResults

_NAMES_LISTED = 3


def quoted(roster: Roster, slot: int) -> str:
    return f"“{roster.titles[slot]}”"


def verb_for(roster: Roster, slot: int) -> str:
    """Returns what it is to give everyone the variant. They have the control already."""
    return "keep" if slot == roster.control else "ship"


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

    @property
    def subject(self) -> str:
        """The leader, as the subject of a sentence."""
        name = quoted(self._roster, self._leader)
        return f"the control, {name}," if self._leader == self._roster.control else name

    @property
    def standing(self) -> str:
        """What follows "it is", with the leader as "it". It lacks only the last full stop."""
        return self._proven() if self._main.test.beats[self._leader, self._versus] else self._unproven()

    @property
    def best_guess(self) -> str:
        """A sentence on the likeliest size of a proven lead, of which `standing` gives the least."""
        main, lead = self._main, Lead(self._main, self._leader, self._versus)
        if not (main.test.beats[self._leader, self._versus] and lead.is_clear):
            return ""
        if main.experiment.is_duel:
            return f" Among those who compared the two, it most likely leads by {lead.estimate}."
        who, side = (quoted(self._roster, self._versus), "worse") if lead.is_of_worse else ("it", "better")
        return f" On “{main.metric.name}”, {who} is most likely {lead.estimate} {side}."

    @property
    def caveats(self) -> str:
        """Sentences on what speaks against the leader: a disabled variant that beat it, or another metric."""
        better = self._main.test.beats[:, self._leader] & ~self._roster.enabled
        disabled = (
            f" It is only the best of those enabled: it is proven worse than {listed(self._roster, better)}."
        )
        return disabled * bool(better.any()) + "".join(map(self._worse_on, self._further))

    @property
    def apart(self) -> str:
        """The rivals that have never been on offer together with the leader, in words. Empty if none."""
        return listed(self._roster, self._main.apart_from(self._leader) & self._rivals)

    @property
    def dissent(self) -> str:
        """A clause on the segment in which a rival is most surely ahead of the leader."""
        main, scores = self._main, {}
        for name, segment in main.experiment.segments.items():
            contrast = main.test.against_all(self._leader, segment)
            is_known = self._rivals & (contrast.variance > 0)
            for slot in np.flatnonzero(is_known).tolist():
                scores[slot, name] = contrast.difference[slot] / np.sqrt(contrast.variance[slot])
        slot, name = min(scores, key=scores.__getitem__)
        return f"{quoted(self._roster, slot)} is better in the segment “{name}”"

    @cached_property
    def _versus(self) -> int:
        """The slot that the leader is measured against: the control, or else the runner-up."""
        control = self._roster.control
        return control if self._leader != control else self._main.estimate.highest_rate(self._rivals)

    def _proven(self) -> str:
        lead, other = Lead(self._main, self._leader, self._versus), quoted(self._roster, self._versus)
        by = f" by at least {lead.least}" if lead.is_clear else ""
        amount = f", which is worse{by}" if by and lead.is_of_worse else by
        if (unbeaten := self._rivals & ~self._main.test.beats[self._leader]).any():
            rest = listed(self._roster, unbeaten)
            return f"proven better than {other}{amount}, but not yet proven better than {rest}"
        if self._rivals.sum() == 1:
            return f"proven better than {other}{amount}"
        others = "every other variant" if self._roster.enabled.all() else "every other enabled variant"
        if by and lead.is_of_worse:
            return f"proven better than {others}. The closest, {other}, is worse{by}"
        return f"proven better than {others}" + f", and beats {other}{by}" * lead.is_clear

    def _unproven(self) -> str:
        lead, other = Lead(self._main, self._leader, self._versus), quoted(self._roster, self._versus)
        if not lead.is_known:
            return f"in the lead, but cannot be compared with {other} yet"
        if not lead.is_ahead:
            return f"in the lead, but not measurably ahead of {other}"
        ahead = f"ahead of {other}{', which is worse' * lead.is_of_worse} by"
        so_far = "" if lead.is_whole else " so far"
        if lead.is_vague:
            return f"{ahead} {lead.estimate}, but it is too early to say how sure that is"
        if not lead.is_clear:
            who = other if lead.is_of_worse else "it"
            return f"{ahead} {lead.estimate}{so_far}. That is not proven: {who} could be {lead.range}"
        if lead.is_whole:
            return f"{ahead} at least {lead.least} on the rewards seen. That is not proven"
        seen, window = (in_words(ms / 1000) for ms in (lead.horizon_ms, self._main.metric.final_age_ms))
        return (
            f"{ahead} at least {lead.least} so far. That is not proven: it covers only the first {seen} of"
            f" the {window} in which a reward may come"
        )

    def _worse_on(self, results: MetricResults) -> str:
        """Returns a sentence if the leader is clearly the worse of the two on a further metric."""
        if results.metric.is_guardrail and self._leader != self._roster.control:
            return ""  # a guardrail has words of its own
        contrast = results.test.against_all(self._versus).at(self._leader)
        if not contrast.difference > contrast.margin(results.test.alpha):
            return ""
        lead, other = Lead(results, self._versus, self._leader), quoted(self._roster, self._versus)
        finding = f"it is worse than {other}" if lead.is_of_worse else f"{other} is better"
        by = f" by {lead.least} to {lead.most}" if lead.is_clear else ""
        return f" But on “{results.metric.name}”, {finding}{by}{'' if lead.is_whole else ' so far'}."
