"""A stored experiment: its definition, its identity, and what follows from them."""

import secrets
import zlib
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Raw, Struct, json

from whicharm.model import payloads
from whicharm.model.audience import Audience
from whicharm.model.clock import to_ms
from whicharm.model.definition import Definition, MetricSource, Variant
from whicharm.model.metric import TIE, Metric
from whicharm.model.roster import RetiredNames, Roster

# Experiments share this many event streams, so an idle one costs the writer nothing.
# Stored ids depend on the number.
SHARDS = 16
# Links belong to no experiment, so they have one more shard to themselves.
LINK_SHARD = SHARDS
ALL_SHARDS = range(SHARDS + 1)


def shard_of_name(name: str) -> int:
    return zlib.crc32(name.encode()) % SHARDS


def shard_of_id(experiment_id: int) -> int:
    return experiment_id % SHARDS


def new_token() -> int:
    """Returns a random 47-bit number for an id or a version. A counter would repeat after a restore."""
    return secrets.randbits(47)


def new_id(name: str) -> int:
    return new_token() // SHARDS * SHARDS + shard_of_name(name)


def stamp(experiment_id: int, generation: int, version: int) -> str:
    """Returns what identifies one version of an experiment's definition."""
    return f"{experiment_id}:{generation}:{version}"


class Stratum(NamedTuple):
    """What a trial is counted under, beside its variant: its segment or, in a duel, its rival.

    A trial stores the stratum's number: one byte of its decision id, and the column `segment` in SQL.
    """

    segment: str | None = None
    rival: int | None = None  # a variant's id; the trial's own if that variant was shown alone


class Disabled(NamedTuple):
    """The variants that may not be served, retired ones included: those in `ids`, or all but those."""

    ids: tuple[int, ...]
    is_all_but: bool = False

    def has(self, variant: int) -> bool:
        return (variant in self.ids) != self.is_all_but


class Experiment(Struct, dict=True):
    """An immutable stored experiment. No change alters a variant's id or a metric's position."""

    id: int
    generation: int  # changes when Redis must load the counts again
    version: int  # changes with the definition
    definition: Definition
    state_since_ms: int
    metrics_since_ms: tuple[int, ...] = ()  # each further metric covers the trials from its time on
    retired: bytes | None = None  # read it as `retired_names`
    has_one_age: bool = False  # whether its sequential tests keep to one age, however few its variants become

    @cached_property
    def name(self) -> str:
        return self.definition.name

    @cached_property
    def shard(self) -> int:
        return shard_of_id(self.id)

    @cached_property
    def stamp(self) -> str:
        return stamp(self.id, self.generation, self.version)

    @property
    def etag(self) -> str:
        """The HTTP ETag. It differs after any change, and for a new experiment under the same name."""
        return f"{self.id:x}-{self.version:x}"

    @cached_property
    def retired_names(self) -> RetiredNames:
        return RetiredNames(self.retired or b"")

    @cached_property
    def id_count(self) -> int:
        """How many variants it has had, the retired ones included."""
        return len(self.definition.variants) + len(self.retired_names)

    @cached_property
    def variants(self) -> dict[int, Variant]:
        """The definition's variants, by id."""
        listed = self.definition.variants
        return dict(zip(self.retired_names.other_ids(len(listed)), listed, strict=True))

    @cached_property
    def variant_ids(self) -> dict[str, int]:
        return {variant.name: variant_id for variant_id, variant in self.variants.items()}

    def id_of(self, name: str) -> int | None:
        """Returns the id of the variant of that name, even if it is retired."""
        return self.variant_ids[name] if name in self.variant_ids else self.retired_names.id_of(name)

    def leaving(self, amended: Definition) -> dict[int, Variant]:
        """Returns, by id, the variants that a change to that definition retires."""
        staying = {variant.name for variant in amended.variants}
        return {key: variant for key, variant in self.variants.items() if variant.name not in staying}

    def retired_after(self, amended: Definition) -> bytes | None:
        """Returns the field `retired` as it is after a change to that definition."""
        names = {variant_id: variant.name for variant_id, variant in self.leaving(amended).items()}
        return self.retired_names.encoded_with(names) or None

    @cached_property
    def roster(self) -> Roster:
        return Roster(self.variants, self.control, self.id_count)

    @cached_property
    def enabled_names_json(self) -> Raw:
        return Raw(json.encode([variant.name for variant in self.variants.values() if variant.enabled]))

    @cached_property
    def strata(self) -> list[Stratum]:
        """The strata, by the number that trials store. Number 0 has neither a segment nor a rival."""
        if self.is_duel:
            return [Stratum(), *(Stratum(rival=rival) for rival in range(self.id_count))]
        return [Stratum(), *(Stratum(segment=name) for name in self.definition.segments)]

    @cached_property
    def segments(self) -> dict[str, int]:
        """The number of each segment's stratum, by the segment's name."""
        return {stratum.segment: number for number, stratum in enumerate(self.strata) if stratum.segment}

    @cached_property
    def attributes(self) -> tuple[str, ...]:
        return self.definition.all_attributes

    @cached_property
    def audience(self) -> Audience | None:
        return Audience(self.definition.audience) if self.definition.audience else None

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The shape of an array of counts: (strata, slots)."""
        return len(self.strata), len(self.roster)

    @cached_property
    def is_duel(self) -> bool:
        return self.definition.kind == "duel"

    def rival(self, variant: int, stratum: int) -> int | None:
        """Returns the id of the variant shown second in a duel's trial, or None if `variant` was alone."""
        rival = self.strata[stratum].rival
        return None if rival == variant else rival

    @cached_property
    def enabled(self) -> frozenset[int]:
        """The ids of the variants that may be served."""
        return frozenset(variant_id for variant_id, variant in self.variants.items() if variant.enabled)

    @cached_property
    def disabled(self) -> Disabled:
        """Every call to Redis carries this, so once variants retire it takes the shorter of its forms."""
        if self.retired and 2 * len(self.enabled) < self.id_count:
            return Disabled(tuple(sorted(self.enabled)), is_all_but=True)
        return Disabled(tuple(each for each in range(self.id_count) if each not in self.enabled))

    @cached_property
    def has_fractional_payloads(self) -> bool:
        return any(payloads.is_fraction(variant.payload) for variant in self.definition.variants)

    @cached_property
    def control(self) -> int:
        """The id of the variant that the others are compared with: `control`, or its stand-in."""
        enabled = [variant.name for variant in self.definition.variants if variant.enabled]
        return self.variant_ids[self.definition.control_among(enabled)]

    @cached_property
    def default(self) -> int:
        """The id of the variant served when nothing is drawn: the winner, or else the control."""
        winner = self.definition.winner
        return self.control if winner is None else self.variant_ids[winner]

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        """The main metric, then the further ones."""
        definition = self.definition
        main = _metric_from(definition, name=definition.metric, planned_trials=definition.planned_trials)
        if self.is_duel:
            main = replace(main, missing_reward=TIE)  # so that an unanswered duel favours neither
        further = (
            _metric_from(
                fields,
                name=fields.name,
                position=position,
                since_ms=self.metrics_since_ms[position - 1],
                is_public=fields.public,
                tolerance=fields.guardrail.tolerance if fields.guardrail else None,
            )
            for position, fields in enumerate(definition.metrics, 1)
        )
        return main, *further

    @cached_property
    def metric(self) -> Metric:
        return self.metrics[0]

    @cached_property
    def metrics_by_name(self) -> dict[str, Metric]:
        return {metric.name: metric for metric in self.metrics}

    @cached_property
    def guardrails(self) -> list[Metric]:
        return [metric for metric in self.metrics if metric.is_guardrail]

    @cached_property
    def longest_mark_ms(self) -> int:
        return max(metric.mark_ms for metric in self.metrics)

    @property
    def is_lasting(self) -> bool:
        """Whether a permanent winner is possible: not with a half-life, which assumes that rates drift."""
        return self.definition.half_life_seconds is None

    @cached_property
    def half_life_ms(self) -> float | None:
        return self.definition.half_life_seconds and self.definition.half_life_seconds * 1000

    @cached_property
    def ending_at_ms(self) -> int | None:
        """When `ends_at` will conclude the experiment or, once it is concluded, when it will be archived."""
        definition = self.definition
        if definition.state == "concluded" and definition.archive_after_seconds is not None:
            return self.state_since_ms + definition.archive_after_seconds * 1000
        if definition.ends_at and definition.state in ("running", "paused"):
            return to_ms(definition.ends_at)
        return None


def _metric_from(fields: MetricSource, **rest: Any) -> Metric:
    low, high = fields.reward_range
    rules = fields.aggregate, fields.clip_rewards, fields.direction
    window_ms, delivery_ms = fields.window_seconds * 1000, fields.delivery_seconds * 1000
    return Metric(low, high, fields.missing_reward, window_ms, *rules, delivery_ms=delivery_ms, **rest)
