"""Stores a changed definition, and updates what depends on it."""

from whicharm.history import experiments, jobs, ledgers
from whicharm.history.database import Connection
from whicharm.history.experiments import Author
from whicharm.history.trials import last_time
from whicharm.model import amendments
from whicharm.model.definition import Definition
from whicharm.model.experiment import Experiment, new_token
from whicharm.reports.gain import estimate_gain
from whicharm.writer.jobs.recount import start_recount
from whicharm.writer.notices import notify, request_announcement


def amend(
    connection: Connection, old: Experiment, definition: Definition, now_ms: int, author: Author
) -> None:
    """Stores the new definition, and starts any recount it needs. The caller holds the shard's lock."""
    recounts = amendments.needs_recount(old.definition, definition)
    since_ms = old.state_since_ms if definition.state == old.definition.state else now_ms
    generation = new_token() if recounts else old.generation
    metrics_since_ms = _metrics_since_ms(connection, old, definition, now_ms)
    new = Experiment(old.id, generation, new_token(), definition, since_ms, metrics_since_ms)
    experiments.replace(connection, old, new, now_ms, author)
    if recounts:
        start_recount(connection, old, new, now_ms)
    # Whether a gain can be given depends on the policy and its floor.
    ledger = ledgers.read(connection, new, new.metric)
    ledgers.write_gain(connection, new, estimate_gain(new, ledger))
    if new.guardrails:
        jobs.request(connection, new, "guard")
    if definition.auto_conclude:
        jobs.request(connection, new, "end")  # since the verdict may name a winner already
    if definition.state != old.definition.state:
        _notify_of_state(connection, old, new, now_ms, author.reason)
    else:
        _notify_of_change(connection, old, new, now_ms, author.reason)
    request_announcement(connection, new)


def _metrics_since_ms(
    connection: Connection, old: Experiment, definition: Definition, now_ms: int
) -> tuple[int, ...]:
    """Returns when each further metric starts. A new one starts after every stored trial."""
    if not (added := len(definition.metrics) - len(old.metrics_since_ms)):
        return old.metrics_since_ms
    start_ms = max(now_ms, last_time(connection, old) + 1, *old.metrics_since_ms)
    return old.metrics_since_ms + (start_ms,) * added


def _notify_of_state(
    connection: Connection, old: Experiment, new: Experiment, now_ms: int, reason: str | None
) -> None:
    state, served = new.definition.state, new.definition.variants[new.default].name
    text = "It is running again." if state == "running" else f"It is {state}, and everyone gets “{served}”."
    data = {"state": state, "previous_state": old.definition.state, "winner": new.definition.winner}
    notify(connection, new, "state_changed", now_ms, f"{text} {reason or ''}".strip(), **data, reason=reason)


def _notify_of_change(
    connection: Connection, old: Experiment, new: Experiment, now_ms: int, reason: str | None
) -> None:
    """Sends the webhook `changed` if the winner has changed, or a variant was enabled or disabled."""
    before, after = (
        {variant.name for variant in each.definition.variants if variant.enabled} for each in (old, new)
    )
    enabled, disabled = sorted(after - before), sorted(before - after)
    winner, previous_winner = new.definition.winner, old.definition.winner
    news = [f"The winner is now “{winner}”."] if winner != previous_winner else []
    news += [f"“{name}” is enabled." for name in enabled] + [f"“{name}” is disabled." for name in disabled]
    if news:
        text = f"{' '.join(news)} {reason or ''}".strip()
        data = {"state": new.definition.state, "winner": winner, "previous_winner": previous_winner}
        switched = {"enabled": enabled, "disabled": disabled}
        notify(connection, new, "changed", now_ms, text, **data, **switched, reason=reason)
