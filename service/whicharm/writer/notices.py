"""Builds webhook messages, and puts them in the outbox. `webhooks.py` sends them."""

import html
from typing import Any, Literal

import msgspec

from whicharm.history import jobs, outbox
from whicharm.history.database import Connection
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment

Topic = Literal["state_changed", "changed", "recommendation_changed", "guardrail_tripped", "health_failed"]


def notify(
    connection: Connection, experiment: Experiment, kind: Topic, now_ms: int, text: str, **data: Any
) -> None:
    if experiment.definition.simulated:
        return
    body = {
        "type": f"experiment.{kind}",
        "timestamp": to_datetime(now_ms),
        "data": {"experiment": experiment.name, **data},
        # Slack reads &, < and > as markup, with which a variant's name could mention or link.
        "text": html.escape(f"{experiment.name}: {text}", quote=False),
    }
    outbox.add(connection, msgspec.json.encode(body).decode(), now_ms)


def request_announcement(connection: Connection, experiment: Experiment) -> None:
    """Schedules the job `announce` for a live experiment, if any webhook receiver is registered."""
    is_live = experiment.definition.state in ("running", "paused") and not experiment.definition.simulated
    if is_live and outbox.has_receivers(connection):
        jobs.request(connection, experiment, "announce")
