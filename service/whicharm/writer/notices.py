"""Decides which webhooks to send, words them, and puts them in the outbox. `webhooks.py` sends them.

To add one, name a `Topic`, and call `notify` in the transaction that makes it true.
"""

import html
from typing import Any, Literal

import msgspec
from msgspec import Struct

from whicharm.history import jobs, outbox
from whicharm.history.database import Connection
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment
from whicharm.reports.recommendation import Action
from whicharm.reports.report import Results
from whicharm.writer.jobs import Turn

Topic = Literal[
    "state_changed",
    "changed",
    "recommendation_changed",
    "guardrail_tripped",
    "guardrail_retracted",
    "health_failed",
]
_SETTLING_MS = 86_400_000

_Advice = tuple[Action, str | None]  # an action and its variant


class _Announced(Struct):
    advice: list[_Advice]  # what has been announced, without repeats, the latest last
    current: _Advice
    current_since_ms: int
    # For each check that has ever failed: since when it has passed again, or None while it still fails.
    passing_since_ms: dict[str, int | None] = {}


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


def notify_of_state(
    connection: Connection, old: Experiment, new: Experiment, now_ms: int, reason: str | None
) -> None:
    state, served = new.definition.state, new.variants[new.default].name
    stopped = f"It is {state}, and {new.definition.everyone} gets “{served}”."
    text = "It is running again." if state == "running" else stopped
    data = {"state": state, "previous_state": old.definition.state, "winner": new.definition.winner}
    notify(connection, new, "state_changed", now_ms, f"{text} {reason or ''}".strip(), **data, reason=reason)


def notify_of_change(
    connection: Connection, old: Experiment, new: Experiment, now_ms: int, reason: str | None
) -> None:
    """Queues the webhook `changed` for a new winner or control, or a variant that is switched or retired."""
    before, after = (
        {variant.name for variant in each.definition.variants if variant.enabled} for each in (old, new)
    )
    retired = sorted(variant.name for variant in old.leaving(new.definition).values())
    enabled, disabled = sorted(after - before), sorted(before - after - set(retired))
    winner, previous_winner = new.definition.winner, old.definition.winner
    news = [f"The winner is now “{winner}”."] if winner != previous_winner else []
    news += [f"“{name}” is enabled." for name in enabled] + [f"“{name}” is disabled." for name in disabled]
    news += [f"“{name}” is retired." for name in retired]
    control = new.variants[new.control].name
    if new.control != old.control and winner is None:  # a winner is served in the control's place
        news.append(f"The control is now “{control}”.")
    if news:
        text = f"{' '.join(news)} {reason or ''}".strip()
        data = {"state": new.definition.state, "winner": winner, "previous_winner": previous_winner}
        switched = {"enabled": enabled, "disabled": disabled, "retired": retired, "control": control}
        notify(connection, new, "changed", now_ms, text, **data, **switched, reason=reason)


def request_announcement(connection: Connection, experiment: Experiment) -> None:
    """Schedules the job `announce` if the experiment is running or paused, and webhooks have a receiver."""
    is_live = experiment.definition.state in ("running", "paused") and not experiment.definition.simulated
    if is_live and outbox.has_receivers(connection):
        jobs.request(connection, experiment, "announce")


def announce(turn: Turn) -> None:
    """The job `announce`: queues a webhook when the recommendation changes or a health check fails.

    So that a figure near a threshold sends one message, repeats wait: a recommendation is announced again
    only once it has been back for a day, and a check's failure only if the check had passed for a day.
    """
    connection, experiment, now_ms = turn.connection, turn.read_experiment(), turn.now_ms
    jobs.clear_request(connection, experiment, "announce")
    usual: _Advice = "wait" if experiment.is_lasting else "keep_running", None
    stored = outbox.read_announced(connection, experiment)
    said = msgspec.json.decode(stored, type=_Announced) if stored else _Announced([usual], usual, now_ms)
    # Rewards that wait in a backlog must not look overdue.
    results = Results(connection, experiment, turn.complete_at_ms)
    recommendation = results.recommendation()
    advice = recommendation.action, recommendation.variant
    # The action `none` follows from a change of state, which has its own webhook.
    if recommendation.action != "none" and _is_news(said, advice, now_ms):
        data = msgspec.structs.asdict(recommendation)
        notify(connection, experiment, "recommendation_changed", now_ms, recommendation.message, **data)
    for check in results.health():
        since_ms = said.passing_since_ms.get(check.check, now_ms - _SETTLING_MS)
        if check.ok and since_ms is None:
            said.passing_since_ms[check.check] = now_ms
        elif not check.ok:
            said.passing_since_ms[check.check] = None
            if since_ms is not None and now_ms - since_ms >= _SETTLING_MS:
                data = {"check": check.check, "message": check.message, "is_serious": check.is_serious}
                summary = f"A health check failed. {check.message}"
                notify(connection, experiment, "health_failed", now_ms, summary, **data)
    if (text := msgspec.json.encode(said).decode()) != stored:
        outbox.write_announced(connection, experiment, text)


def _is_news(said: _Announced, advice: _Advice, now_ms: int) -> bool:
    """Records `advice` as the current recommendation in `said`, and returns whether to announce it."""
    if advice != said.current:
        said.current, said.current_since_ms = advice, now_ms
    if advice == said.advice[-1] or (advice in said.advice and now_ms - said.current_since_ms < _SETTLING_MS):
        return False
    said.advice = [*(earlier for earlier in said.advice if earlier != advice), advice]
    return True
