"""`whicharm report`."""

from textwrap import fill

import click
import msgspec

from whicharm.cli.options import json_option, settings_option
from whicharm.cli.output import print_json, print_line, print_rows
from whicharm.plain import listing
from whicharm.plain.earnings import earnings
from whicharm.plain.findings import feature_notes, suited_visitors, warnings
from whicharm.plain.labels import STATES, reworded
from whicharm.plain.numbers import NOTHING, percent, several
from whicharm.plain.tables import Row, Table, Tables
from whicharm.reports.reader import ExperimentDetail
from whicharm.reports.retention import still_counted_note
from whicharm.runtime.settings import Settings
from whicharm.runtime.wiring import open_reports

# So that a figure can be pasted into a spreadsheet.
_PLAIN_DASHES = str.maketrans("−–", "--")
_HEADING_WIDTH = 12


@click.command("report")
@click.argument("name")
@json_option
@settings_option
def command(settings: Settings, name: str, as_json: bool) -> None:
    """Say what to do with an experiment, and show its results.

    With --json, it prints the API's report, with the regret under `regret`.

    \b
    Example:
      whicharm report checkout
    """
    detail = open_reports(settings).detail(name)
    if as_json:
        print_json(msgspec.to_builtins(detail.report) | {"regret": detail.regret})
    else:
        _print(detail)


def _print(detail: ExperimentDetail) -> None:
    report, tables = detail.report, Tables(detail, listing.listed(detail, None))
    state = STATES[report.state] + ", simulated" * report.simulated
    click.echo(
        f"{report.experiment} ({state}): {several(report.trials, 'visitor')}"
        f" at {report.as_of:%Y-%m-%d %H:%M:%S} UTC\n"
    )
    _say(report.recommendation.message)
    for warning in warnings(detail):
        _say(f"Check: {warning}")
    click.echo()
    _print_table(tables.main())
    _print_kinds(detail)
    segments = [tables.segments(report.segments)] if report.segments else []
    for table in (*tables.further(), *segments, *map(tables.breakdown, listing.breakdowns(detail))):
        _print_table(table)
    _print_retired(detail, tables)
    _print_traffic(detail)
    _print_method(detail)


def _say(message: str) -> None:
    print_line(reworded(message, with_fields=True))


def _print_table(table: Table) -> None:
    print_line(" ".join([f"{table.title}.", *table.notes]))

    def cells(row: Row) -> dict[str, str]:
        marks = ["control"] * row.is_control + ([row.mark.words] if row.mark else [])
        change = row.change and row.change.text + f" ({row.change.range})" * bool(row.change.interval)
        figures = zip((*table.columns, table.change), (*row.figures, change or NOTHING), strict=True)
        name = row.title + f" ({', '.join(marks)})" * bool(marks)
        return {"Variant": name} | {
            fill(caption.text, _HEADING_WIDTH, break_long_words=False): text.translate(_PLAIN_DASHES)
            for caption, text in figures
        }

    for group in table.groups:
        if group.title:
            print_line(f"{group.title}:")
        print_rows(map(cells, group.rows))


def _print_kinds(detail: ExperimentDetail) -> None:
    """Prints which variant suits whom, or the pairs of a duel that its first table lacks."""
    roster = detail.experiment.roster
    if detail.report.features:
        print_line(" ".join(["Which variant suits whom.", *feature_notes(detail)]))
        for name, kinds in suited_visitors(detail).items():
            print_line(f"  {roster.title_of(name)}: {'; '.join(kinds)}")
        click.echo()
    print_rows(
        {
            "Pair": f"{roster.title_of(pair.variant)} against {roster.title_of(pair.rival)}",
            "Won-tied-lost": pair.record.translate(_PLAIN_DASHES),
        }
        for pair in listing.other_pairs(detail)
    )


def _print_retired(detail: ExperimentDetail, tables: Tables) -> None:
    if not detail.retired:
        return
    summary = detail.report.retired
    latest = f" The latest {len(detail.retired)}:" * (len(detail.retired) < summary.variants)
    print_line(f"Retired: {summary.variants:,} in all, with {several(summary.trials, 'visitor')}.{latest}")
    print_rows(
        {
            "Variant": each.label or each.name,
            "Visitors": f"{each.trials:,}",
            "Average": tables.units.rate(each.observed_rate).translate(_PLAIN_DASHES),
            "Retired": f"{each.retired_at:%Y-%m-%d}",
        }
        for each in detail.retired
    )


def _print_traffic(detail: ExperimentDetail) -> None:
    shares = zip(detail.experiment.roster.titles, detail.report.variants, strict=True)
    print_line(f"Traffic now: {', '.join(f'{title} {percent(each.allocation)}' for title, each in shares)}.")
    for caption, value, note in earnings(detail):
        _say(f"{caption.text}: {'unknown' if value == NOTHING else value}. {note}")


def _print_method(detail: ExperimentDetail) -> None:
    report = detail.report
    if statuses := [
        f"{count:,} {status.replace('_', ' ')}" for status, count in report.reward_statuses.items() if count
    ]:
        _say(f"Rewards sent: {', '.join(statuses)}. {report.delay.message}")
    for proof in detail.proofs:
        if proof.adjustment:
            print_line(proof.adjustment)
    if report.crossed_users:
        click.echo(f"People with two variants: {report.crossed_users:,}.")
    if detail.trials_since:
        click.echo(still_counted_note(detail.trials_since, detail.experiment))
