"""`whicharm rewards`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import click
from msgspec import Struct

from whicharm.cli.connection import connected, url_option
from whicharm.cli.options import encoding_option, float_option, json_option, settings_option, sheet_option
from whicharm.cli.output import print_json, print_line, print_rows, progress
from whicharm.offline.files.rewards import RewardsFile, RewardsReader
from whicharm.offline.files.table import TextFile
from whicharm.offline.files.trial_rows import MAX_REWARD
from whicharm.offline.rewards.checking import Checker
from whicharm.offline.rewards.sending import REFUSED, Reason, send
from whicharm.offline.rewards.spool import Spool
from whicharm.problems import Problem, invalid
from whicharm.runtime.settings import Settings

_COLUMNS = {
    "user": "The column of the user's id.",
    "decision": "The column of the decision id.",
    "reward": "The column of the reward.",
    "event": "The column of each event's own id, such as an order's.",
    "time": "The column of when it occurred.",
    "metric": "The column that names each row's metric.",
}
_REPEAT = "Run the same command again to send the rest: nothing counts twice."


class Sent(Struct):
    columns: dict[str, str]
    statuses: dict[str, int]
    reasons: list[Reason]
    empty_rows: int
    other_rows: int


def _column_options(command: Callable[..., None]) -> Callable[..., None]:
    for role, meaning in reversed(_COLUMNS.items()):
        command = click.option(f"--{role}-column", metavar="HEADER", help=meaning)(command)
    return command


def _parse_zone(_ctx: click.Context, _option: object, name: str | None) -> ZoneInfo | None:
    try:
        return None if name is None else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise invalid("--timezone", f"takes a name such as UTC or Europe/Berlin, not {name!r}.") from None


@click.command("rewards")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--experiment", help="The experiment to credit.  [default: each that has --metric]")
@click.option("--metric", help="The metric to credit.  [default: the main one]")
@float_option(
    "--reward", type=click.FloatRange(-MAX_REWARD, MAX_REWARD), help="Every row's reward, such as 1."
)
@_column_options
@click.option(
    "--timezone",
    "zone",
    callback=_parse_zone,
    help="The zone of the times in FILE that name none, such as UTC or Europe/Berlin.",
)
@encoding_option
@sheet_option
@url_option
@json_option
@settings_option
def command(
    settings: Settings,
    file: Path,
    experiment: str | None,
    metric: str | None,
    reward: float | None,
    zone: ZoneInfo | None,
    encoding: str | None,
    sheet: str | None,
    url: str | None,
    as_json: bool,
    **headers: str | None,
) -> None:
    """Send a file of rewards to a running service. Sending it again counts nothing twice.

    FILE is a CSV, Excel or JSON Lines file with a row for each reward: a user_id or a decision_id, and
    optionally reward, event_id, occurred_at, metric and experiment. Every row is checked before any is sent.
    If FILE has a column of experiments or metrics, --experiment and --metric pick the rows to send.

    Prints the count of each status, and the first row for each reason why some did not count. --json gives
    them as `statuses` and `reasons`, with the rows that were left out as `empty_rows` and `other_rows`.

    \b
    Example:
      whicharm rewards orders.csv --metric revenue --reward-column total
      whicharm rewards signups.csv --experiment checkout --reward 1
      psql --csv -c 'SELECT * FROM orders' | whicharm rewards /dev/stdin --metric revenue
    """
    columns = {role: header for role in _COLUMNS if (header := headers[f"{role}_column"])}
    if reward is not None and "reward" in columns:
        raise invalid("--reward", "cannot go with --reward-column.")
    for option, name in (("--experiment", experiment), ("--metric", metric)):
        if name == "":
            raise invalid(option, "is empty. Give a name, or leave it out.")
    reader = RewardsReader(
        RewardsFile(TextFile(file, encoding, sheet), columns, experiment, metric, reward, zone)
    )
    with connected(settings, url) as client, progress() as bar, Spool(file) as spool:
        checker, checking = Checker(client, experiment), bar.add_task("Checking", total=None)
        for chunk, requests in reader.read():
            spool.add(chunk.rows, requests, checker.check(chunk, requests))
        spool.finish()
        bar.remove_task(checking)
        advance = partial(
            bar.advance, bar.add_task(f"Sending {spool.rewards:,} rewards", total=spool.rewards)
        )
        try:
            answers = send(client, spool.batches(), advance)
        except Problem as problem:
            raise Problem(problem.status, problem.code, f"{problem.detail} {_REPEAT}") from None
        except KeyboardInterrupt:
            raise click.ClickException(f"Interrupted. {_REPEAT}") from None
    sent = Sent(reader.headers, dict(answers.statuses), answers.reasons, reader.empty_rows, reader.other_rows)
    if as_json:
        print_json(sent)
    else:
        _print(sent, spool.has_made_ids)
    if refused := sent.statuses[REFUSED]:
        first = next(reason for reason in sent.reasons if reason.status == REFUSED)
        advice = "" if checker.has_definitions else " With an admin key, more is checked before sending."
        raise click.ClickException(
            f"The service refused {refused:,} of the rows, the first in row {first.first_row}."
            f" Mend them and send the file again.{advice}"
        )


def _print(sent: Sent, has_made_ids: bool) -> None:
    print_line(f"Read {', '.join(f'{role} from `{header}`' for role, header in sent.columns.items())}.")
    if sent.other_rows:
        click.echo(f"Left out: {sent.other_rows:,} rows of another experiment or metric.")
    if sent.empty_rows:
        click.echo(f"Left out: {sent.empty_rows:,} rows with no reward.")
    print_rows({"status": status, "rewards": f"{count:,}"} for status, count in sent.statuses.items())
    for each in sent.reasons:
        print_line(f"{each.rows:,} {each.status}, first in row {each.first_row}: {each.message}")
    if has_made_ids and sent.statuses["duplicate"] and "time" not in sent.columns:
        click.echo(
            "The rows have no event id or time, so one is a duplicate if an earlier file had its user and"
            " amount. To count such repeats, give --event-column or --time-column from the first file on."
        )
