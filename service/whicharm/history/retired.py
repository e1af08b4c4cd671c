"""Stores the variants that have retired, which the definition no longer holds."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import insert, select

from whicharm.history.database import Condition, Connection
from whicharm.history.tables import retired_variants
from whicharm.model.definition import Variant
from whicharm.model.experiment import Experiment


class Retired(NamedTuple):
    number: int  # how many of the experiment's variants retired before it
    id: int
    at_ms: int
    variant: Variant


def add(connection: Connection, experiment: Experiment, variants: Mapping[int, Variant], at_ms: int) -> None:
    """Stores variants, given by id, that `experiment` still holds."""
    rows = [
        {"experiment_id": experiment.id, "number": number, "variant": variant_id, "name": variant.name}
        | {"retired_at_ms": at_ms, "definition": _as_retired(variant)}
        for number, (variant_id, variant) in enumerate(variants.items(), len(experiment.retired_names))
    ]
    connection.execute(insert(retired_variants), rows)


def latest(connection: Connection, experiment: Experiment, before: int, limit: int) -> list[Retired]:
    """Returns the last `limit` variants whose number is below `before`, the latest first."""
    return _where(connection, experiment, retired_variants.c.number.between(before - limit, before - 1))


def with_ids(connection: Connection, experiment: Experiment, ids: Collection[int]) -> dict[int, Variant]:
    """Returns, by id, those of the variants that are retired."""
    wanted = [each for each in ids if each not in experiment.variants]
    found = _where(connection, experiment, retired_variants.c.variant.in_(wanted)) if wanted else []
    return {each.id: each.variant for each in found}


def named(connection: Connection, experiment: Experiment, names: Collection[str]) -> dict[str, Variant]:
    """Returns, by name, those of the variants that are retired."""
    ids = [each for each in map(experiment.retired_names.id_of, names) if each is not None]
    return {variant.name: variant for variant in with_ids(connection, experiment, ids).values()}


def all_names(connection: Connection, experiment: Experiment) -> dict[int, str]:
    """Returns the name of every variant that the experiment has had, by id."""
    query = select(*retired_variants.c["variant", "name"]).filter_by(experiment_id=experiment.id)
    query = query.where(retired_variants.c.variant < experiment.id_count)  # it may have changed since
    names = {variant_id: variant.name for variant_id, variant in experiment.variants.items()}
    return names | {row.variant: row.name for row in connection.execute(query)}


def _where(connection: Connection, experiment: Experiment, condition: Condition) -> list[Retired]:
    query = select(retired_variants).filter_by(experiment_id=experiment.id).where(condition)
    decode = msgspec.json.Decoder(Variant).decode
    return [
        Retired(row.number, row.variant, row.retired_at_ms, decode(row.definition.encode()))
        for row in connection.execute(query.order_by(retired_variants.c.number.desc()))
    ]


def _as_retired(variant: Variant) -> str:
    return msgspec.json.encode(replace(variant, enabled=False, retired=True)).decode()
