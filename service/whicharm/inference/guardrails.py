"""Tests whether a variant is worse than the control on a guardrail metric, by more than its tolerance."""

import numpy as np
from scipy.special import ndtri

from whicharm.inference.sequential_test import SequentialTest
from whicharm.model.metric import Metric
from whicharm.policies import Bools, Floats

# Shared among an experiment's guardrails and variants.
FALSE_STOP_RATE = 0.05
# How often a harmless variant may look harmed at any one time. Shared among the guardrails.
_FALSE_SUSPICION_RATE = 0.05
# A guardrail has not judged a variant on fewer final trials than this, of it and of the control.
LEAST_TRIALS = 100
# The largest share of the main metric's overlap that a guardrail needs: with a longer window, it may lag.
MOST_SHARE = 0.5
_SHARES = MOST_SHARE * 0.9 ** np.arange(130)[:, None]


class Harm:
    """What one guardrail's test says of each variant against the slot `control`. Arrays are (..., K).

    It reads the confidence sequence of variant − (1 ± tolerance) × control. The error rate is split among
    the experiment's `guardrails` guardrails and the variants.
    """

    def __init__(self, test: SequentialTest, metric: Metric, control: int, guardrails: int) -> None:
        contrast, tolerance = test.against_all(control), metric.tolerance or 0
        rate = metric.from_excess(contrast.own)
        factor = np.where(metric.sign * rate < 0, 1 + tolerance, 1)
        self._test, self._control, self._guardrails = test, control, guardrails
        self._contrast = contrast._replace(variance=contrast.variance * factor**2)
        self._alpha = FALSE_STOP_RATE / (guardrails * test.rivals)
        is_control = np.arange(rate.shape[-1]) == control
        # By how much each variant is worse than the tolerance allows.
        self.past_tolerance = np.where(is_control, np.nan, contrast.difference - tolerance * np.abs(rate))
        self.horizon, self.is_whole = contrast.horizon, contrast.is_whole

    @property
    def shown(self) -> Bools:
        """Marks the variants that are proven to do harm.

        Before the whole window has been seen, either variant may only be slower. So the harm must also
        exceed what the last doubling of age added to both, which stands for what is still to come.
        """
        contrast = self._contrast
        to_come = np.where(self.is_whole, 0, np.abs(contrast.own_lately) + np.abs(contrast.other_lately))
        least = np.maximum(contrast.margin(self._alpha), contrast.unseen(self._alpha, self._test.terms.ends))
        return np.asarray(self.past_tolerance - to_come > least)

    @property
    def ruled_out(self) -> Bools:
        """Marks the variants that are proven to do no harm, over the whole window."""
        unseen = self._contrast.reversed().unseen(self._alpha, self._test.terms.ends)
        least = np.maximum(self._contrast.margin(self._alpha), unseen)
        return np.asarray(self.is_whole & (-self.past_tolerance > least))

    @property
    def suspected(self) -> Bools:
        """Marks the variants that a one-sided z-test finds worse than the tolerance allows.

        A repeated z-test is no proof, so this only delays shipping a variant, and never disables it.
        """
        contrast, z = self._contrast, -ndtri(_FALSE_SUSPICION_RATE / (2 * self._guardrails))
        # Where all outcomes are alike, the difference is a rounding error.
        return np.asarray(self.past_tolerance > z * np.sqrt(contrast.variance) + 1e-9 * contrast.seen_span)

    def refutes(self, earlier: Floats | float) -> Bools:
        """Marks the variants for which the whole window does not bear out an `earlier` `past_tolerance`.

        A harm that later events only drown in noise still stands, so it must also have clearly shrunk.
        """
        shrunk_to = earlier - np.maximum(earlier / 2, np.sqrt(self._contrast.variance))
        return np.asarray(self.is_whole & ~self.suspected & (self.past_tolerance < shrunk_to))

    def share_judged(self, main: SequentialTest) -> Floats:
        """Returns each variant's evidence over the whole window, as a share of what it needs (1 is enough).

        Evidence is `Contrast.overlap` with the control, in trials. A variant needs as much as would prove its
        lead in `main`, the main metric's test, capped at `MOST_SHARE` of what it has there.
        The variant and the control also need that share of their final trials in `main`, since only final
        trials can show a harm that comes late, and at least `LEAST_TRIALS` each.
        """
        lead, trials = main.against_all(self._control), self._test.final_trials
        margins = lead.grown(_SHARES).margin(main.alpha)
        share = np.where(-lead.difference > margins, _SHARES, MOST_SHARE).min(0)
        needed = share * lead.overlap / lead.events
        side_by_side = np.where(self.is_whole, self._contrast.overlap / self._contrast.events / needed, 0)
        fewest, of_main = (np.minimum(each, each[self._control]) for each in (trials, main.final_trials))
        return np.asarray(np.fmin(side_by_side, fewest / np.maximum(share * of_main, LEAST_TRIALS)))
