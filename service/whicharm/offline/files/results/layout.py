"""Works out whether a results file has a row per user, a row per variant or a column per variant."""

from whicharm.offline.files import columns, names
from whicharm.offline.files.columns import AcceptedHeaders, Wanted
from whicharm.offline.files.results import by_column, doubts
from whicharm.offline.files.results.headers import EVENTS, FREQUENCIES, HEADERS, is_among
from whicharm.offline.files.results.likely import Column
from whicharm.offline.files.results.roles import ColumnRoles
from whicharm.offline.files.results.source import ResultsFile, Source
from whicharm.offline.files.table import Table

# Further headers for the trials, beside a mean and a deviation.
_SIZES = (*FREQUENCIES, "size", "sample size")


def accepted_headers(file: ResultsFile) -> AcceptedHeaders:
    outcomes = {"reward": (["reward"], [*columns.REWARD, *EVENTS])} if file.success is not None else {}
    return columns.with_options({**HEADERS, **outcomes}, file.columns)


def variant_by_cells(table: Table) -> str | None:
    """Returns the header of the only column that has a cell named `control`, or None."""
    labels = (Column(table, place) for place in range(len(table.header)))
    found = [each.header for each in labels if each.header and names.include_control(each.counts)]
    return found[0] if len(found) == 1 else None


def lay_out(table: Table, file: ResultsFile, variant_header: str | None, own_variant: str | None) -> Source:
    """Works out a table's shape and columns, or raises a Problem that names the options to give.

    If no header marks the variant's column, the column `variant_header` is used. Failing that, every row
    belongs to the variant `own_variant`.
    """
    roles = ColumnRoles(table, accepted_headers(file), file.columns)
    if file.variant_columns:
        wanted = Wanted(file.variant_columns)
        return by_column.source(table, list(wanted.places(table.path, table.header).values()))
    has_known_column = bool(file.columns) or roles.has("trials", "successes", "reward")
    if not has_known_column and (places := by_column.variant_places(roles)):
        return by_column.source(table, places)
    if variant_header and not roles.has("variant") and columns.matches({}, variant_header, table.header):
        roles = ColumnRoles(table, roles.headers, {**file.columns, "variant": variant_header})
    if roles.has("variant"):
        own_variant = None
        doubts.check_variant(roles)
    elif own_variant is not None and not names.are_variants([each.path.stem for each in file.texts]):
        doubts.check_one_variant(roles)
    required = ["variant"] if own_variant is None else []
    _accept_summary(roles)
    if _has_totals(roles, file):
        return Source(table, "row_per_variant", _places_of_totals(roles, file, required), own_variant)
    return Source(table, "row_per_user", _places_of_users(roles, required), own_variant)


def _accept_summary(roles: ColumnRoles) -> None:
    """Accepts a pair of headers such as `mean_spend` and `std_spend` as the mean and the deviation."""
    if roles.has("user", "successes", "reward"):
        return
    means, deviations = (
        [each.header for each in roles.columns if each.hints_at(role)] for role in ("mean", "sd")
    )
    if len(means) == len(deviations) == 1 and set(names.words(means[0])) & set(names.words(deviations[0])):
        roles.accept("mean", means)
        roles.accept("sd", deviations)


def _has_totals(roles: ColumnRoles, file: ResultsFile) -> bool:
    if {"trials", "mean", "sd"} & set(roles.named):
        return True
    trials = roles.find("trials")
    if trials and is_among(trials.header, ["trials"]) and "user" not in roles.named:
        return True
    if "reward" in roles.named or file.success is not None:
        return doubts.look_like_totals(roles)
    is_summary = roles.has("mean") and roles.has("sd") and not roles.has("reward")
    # Beside a user id, `sessions` is that user's own.
    return not roles.has("user") and (bool(trials) or is_summary or "successes" in roles.named)


def _places_of_totals(roles: ColumnRoles, file: ResultsFile, required: list[str]) -> dict[str, int]:
    if file.success is not None:
        raise roles.bad("its rows are totals, and --success is for one user's outcome.")
    if "reward" in roles.named:
        raise roles.bad(
            "its rows are totals, and a total of amounts says nothing of their spread. Give a row per user, "
            "or --mean-column and --sd-column. If the column counts successes, name it with "
            "--successes-column. If each row is one user, name its id with --user-column."
        )
    is_summary = roles.has("mean") and roles.has("sd") and not roles.has("successes")
    if is_summary or {"mean", "sd"} & set(roles.named):
        roles.accept("trials", _SIZES)
        outcome = ["mean", "sd"]
    else:
        outcome = ["rate" if roles.has("rate") and not roles.has("successes") else "successes"]
    roles.accept("metric", ["goal", "event", "event name", "step", "stage"])
    if (variant := roles.find("variant")) and not is_among(variant.header, ["test"]):
        roles.accept("experiment", ["test"])
    optional = ["experiment", "date", "period", "headline", "metric"]
    places = roles.places([*required, "trials", *outcome], optional)
    doubts.check_totals(roles)
    return places


def _places_of_users(roles: ColumnRoles, required: list[str]) -> dict[str, int]:
    if "successes" in roles.named:
        roles.named["reward"] = roles.named.pop("successes")
    if roles.has("matured"):
        # An export has one decision for each user, and decisions that have no user.
        roles.named.pop("user", None)
        roles.headers["user"] = [["decision_id"]]
        return roles.places([*required, "reward"], ["matured", "value", "probability", "user", "experiment"])
    has_users = roles.has("user")
    roles.accept("user", ["id"])
    places = roles.places([*required, "reward"], ["user", "experiment", "metric"])
    if not has_users:
        doubts.check_users(roles)
    return places
