"""An experiment's recap: the parts of its report that lists and the view `variant_results` show."""

from collections.abc import Collection

from msgspec import Struct, json

from whicharm.history import recaps
from whicharm.history.database import Connection
from whicharm.history.recaps import VariantRecap
from whicharm.learners.learner import ALL_STRATA
from whicharm.reports.recommendation import Recommendation
from whicharm.reports.report import Results
from whicharm.reports.variants import rates_in_units
from whicharm.reports.verdict import describe_verdict

_URGENT = ("fix_setup", "ship", "safe_to_ship")
CALM_RANK = len(_URGENT) + 1
# A list has time to work out so many experiments' results.
_FEW = 5


class Recap(Struct):
    recommendation: Recommendation
    leader: str | None
    winner: str | None
    is_healthy: bool
    is_live: bool  # running or paused
    has_guardrail_stop: bool  # in an experiment that is still live
    has_overruled_guardrail: bool  # likewise: a variant that was caught is enabled

    @property
    def is_stalled(self) -> bool:
        """Whether the experiment is running or paused with only one variant enabled."""
        return self.is_live and self.recommendation.action == "none"

    @property
    def rank(self) -> int:
        """The sort key, lowest first: experiments that need action, those with a warning, then the rest."""
        if self.recommendation.action in _URGENT:
            return _URGENT.index(self.recommendation.action)
        has_failed = self.is_live and not self.is_healthy
        return CALM_RANK - (
            has_failed or self.is_stalled or self.has_guardrail_stop or self.has_overruled_guardrail
        )


_decode = json.Decoder(Recap).decode


def describe_recap(results: Results) -> Recap:
    main, recommendation = results.main, results.recommendation()
    verdict, enabled = describe_verdict(main, recommendation.message), main.roster.enabled
    is_live = main.experiment.definition.state in ("running", "paused")
    guardrails = results.shipping.guardrails if is_live else []
    return Recap(
        recommendation,
        verdict.leader,
        verdict.winner,
        is_healthy=all(check.ok for check in results.health()),
        is_live=is_live,
        has_guardrail_stop=any(each.stopped[~enabled].any() for each in guardrails),
        has_overruled_guardrail=any(each.stopped[enabled].any() for each in guardrails),
    )


def describe_variant_recaps(results: Results) -> list[VariantRecap]:
    """Returns each variant's figures in each metric, as the report has them."""
    rows = []
    for own in results.metrics:
        trials, rates = own.totals.counts.trials.sum(0), rates_in_units(own, own.estimate, ALL_STRATA)
        for variant, count, each in zip(own.roster.ids, trials, rates, strict=True):
            low, high = each.lift_interval or (None, None)
            rows.append(
                VariantRecap(own.metric.position, variant, int(count), each.rate, each.lift, low, high)
            )
    return rows


def stored_recaps(connection: Connection, ids: Collection[int], now_ms: int) -> dict[int, Recap]:
    """Returns, by experiment id, the stored recaps that a list may show. The caller works out the rest.

    Outdated ones are among them only if there are too many to work out. Those are under a minute old.
    """
    stored = recaps.read(connection, ids, now_ms)
    takes_outdated = sum(each.is_outdated for each in stored.values()) > _FEW
    return {
        key: _decode(each.recap) for key, each in stored.items() if takes_outdated or not each.is_outdated
    }
