"""Tells a results file's shape from its header, and hands it to that shape's reader."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from whicharm.offline.files import columns, names
from whicharm.offline.files.columns import Headers, Wanted
from whicharm.offline.files.results import by_column, by_user, by_variant
from whicharm.offline.files.results.outcomes import Outcomes
from whicharm.offline.files.table import Table, TextFile, open_lines
from whicharm.problems import bad_file, invalid

_USERS = ("user id", "user", "visitor id", "customer id", "client id", "uid", "anonymous id", "device id")
_HEADERS: Headers = {
    "variant": (["variant"], columns.VARIANT),
    "trials": (["trials"], columns.TRIALS),
    "successes": (["successes"], columns.SUCCESSES),
    "reward": (["reward"], columns.REWARD),
    "rate": (["conversion rate"], ["rate"], ["cvr"], ["ctr"]),
    "mean": (["mean"], ["average"]),
    "sd": (["sd"], ["std"], ["stdev"], ["stddev"], ["standard deviation"]),
    "user": [[header] for header in _USERS],
    "experiment": columns.EXPERIMENT,
    "period": (["period"], ["day"], ["week"], ["month"]),
}


@dataclass(frozen=True)
class ResultsFile:
    text: TextFile
    columns: Mapping[str, str] = field(default_factory=dict)  # the headers that the user has named
    missing_reward: float | None = None


def read_results(file: ResultsFile) -> dict[str, Outcomes]:
    """Returns each experiment's outcomes. With no `experiment` column there is one, named after the file."""
    if {"reward", "successes"} <= set(file.columns):
        raise invalid("--reward-column", "cannot go with --successes-column: give one outcome at a time.")
    headers = columns.with_options(_HEADERS, file.columns)
    with open_lines(file.text) as lines:
        known = Wanted(["variant", "trials", "successes", "reward", "user"], headers=headers)
        table = Table(file.text.path, lines, known)
        found = {name for name in (*_HEADERS, "matured", "date") if known.has(name, table.header)} | set(
            file.columns
        )
        if not found & {"variant", "trials", "successes", "reward"}:
            experiments = by_column.read(table, headers, file.missing_reward)
        elif _has_totals(table, file, found):
            experiments = by_variant.read(table, _totals_wanted(table, file, found, headers))
        else:
            experiments = by_user.read(table, _users_wanted(file, found, headers), file.missing_reward)
    if not experiments:
        raise bad_file(table.path, "there are no rows under the header.")
    return experiments


def read_outcomes(file: ResultsFile, experiment: str | None) -> tuple[str, Outcomes]:
    """Returns the name and outcomes of the named experiment, or of the file's only one."""
    experiments = read_results(file)
    name = names.pick_experiment(file.text.path, experiment, experiments)
    return name, experiments[name]


def _has_totals(table: Table, file: ResultsFile, found: set[str]) -> bool:
    if "trials" in file.columns or ("user" not in file.columns and Wanted([]).has("trials", table.header)):
        return True
    if "reward" in file.columns and not found & {"date", "period"}:
        return False
    # Beside a user id, `sessions` is that user's own.
    return "user" not in found and ("trials" in found or "successes" in file.columns)


def _totals_wanted(table: Table, file: ResultsFile, found: set[str], headers: Headers) -> Wanted:
    if "trials" in found and "reward" in file.columns:
        raise bad_file(
            table.path,
            "its rows are totals, and a total of amounts says nothing of their spread. Give a row per user, "
            "or columns `mean` and `sd`. If the column counts successes, name it with --successes-column.",
        )
    outcome = ["successes"]
    if "successes" not in found:
        outcome = ["mean", "sd"] if {"mean", "sd"} <= found else ["rate"] if "rate" in found else outcome
    return Wanted(["variant", "trials", *outcome], ["experiment", "date", "period", "headline"], headers)


def _users_wanted(file: ResultsFile, found: set[str], headers: Headers) -> Wanted:
    if "successes" in file.columns:
        headers = {**headers, "reward": headers["successes"]}
    if "matured" in found:
        # An export has one decision for each user, and decisions that have no user.
        optional = ["matured", "value", "probability", "user", "experiment"]
        return Wanted(["variant", "reward"], optional, {**headers, "user": [["decision_id"]]})
    if "user" in file.columns:
        return Wanted(["variant", "reward", "user"], ["experiment"], headers)
    return Wanted(
        ["variant", "reward"], ["user", "experiment"], {**headers, "user": [*headers["user"], ["id"]]}
    )
