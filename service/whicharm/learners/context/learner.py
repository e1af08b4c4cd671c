"""The learner of an experiment with features, which gives each visitor an allocation of their own."""

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import AllocationRequest, Estimate, Learner, belief_of
from whicharm.learners.scarcity import allow_for_scarcity
from whicharm.policies import Bools, Floats, Proposal
from whicharm.stats.frame import Frame


class ContextLearner(Learner):
    """Allocates and estimates by the context model.

    It proposes a fixed split if there is no model, if the policy does not learn, or if the request lists no
    visitors in `contexts`. A visitor who sent no context still goes by the model, with every feature missing.
    """

    no_regret_because = (
        "With `features` the best variant differs by visitor. See `personalisation` and `gain`."
    )

    def estimate(self, enabled: Bools, segment: int | None = None) -> Estimate:
        rates, variances = self._rates(len(enabled))
        has_rate = self.config.sums(self.knowledge.counts).trials.any(0) & ~np.isnan(rates)
        posterior = belief_of(self.scale, rates, variances)
        return Estimate(posterior, self.scale, has_rate, enabled, self._constant())

    @classmethod
    def feed(cls, config: LearnerConfig, frame: Frame) -> Frame:
        return frame._replace(is_personal=True)

    def _propose(self, request: AllocationRequest) -> Proposal:
        model = self.knowledge.model
        if model and len(request.contexts) and self.config.policy.kind.learns:
            proposal = model.propose(request.contexts, request.offered)
            return allow_for_scarcity(proposal, self.config, self.knowledge.counts, request.offered)
        weights = np.where(request.offered, self.config.weights, 0.0)
        return Proposal(weights, weights / weights.sum(-1, keepdims=True))

    def _rates(self, variants: int) -> tuple[Floats, Floats]:
        """Returns each variant's rate over all visitors, as excess, and its variance. NaN where unknown."""
        rates, variances = np.full((2, variants), np.nan)
        if model := self.knowledge.model:
            rates[: model.variants], variances[: model.variants] = model.rates, model.rate_variances
        elif self.knowledge.judged_rates:
            rates, variances = self.knowledge.judged_rates()
        return rates, variances
