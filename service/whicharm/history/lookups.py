"""Copies from each definition into plain rows what the views `trial_results` and `variant_results` join.

The views would otherwise parse definitions, which can be megabytes, and work each variant's id out again.
`trial_results` restates `Metric.is_in_time` and `Metric.value` in SQL, so it must change with them.
"""

from sqlalchemy import delete

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.tables import metric_rules, stratum_names, variant_names
from whicharm.model.experiment import Experiment


def write(connection: Connection, experiment: Experiment) -> None:
    # An id never gets another name, and a retired variant keeps its row.
    variants = [(experiment.id, number, name) for name, number in experiment.variant_ids.items()]
    bulk.insert_or_skip(connection, variant_names, variants)
    strata = [
        (experiment.id, number, stratum.segment, stratum.rival)
        for number, stratum in enumerate(experiment.strata[1:], 1)
    ]
    metrics = [
        (
            *(experiment.id, metric.position, metric.name, metric.since_ms),
            *(metric.window_ms, metric.delivery_ms, metric.low, metric.high, metric.is_mean),
            None if metric.is_mean or experiment.is_duel else metric.missing_reward,
        )
        for metric in experiment.metrics
    ]
    for table, rows in ((stratum_names, strata), (metric_rules, metrics)):
        connection.execute(delete(table).filter_by(experiment_id=experiment.id))
        bulk.insert_or_skip(connection, table, rows)
