"""Opens one or more results files, works out their shape, and hands them to the reader of that shape."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from whicharm.offline.files import columns, names
from whicharm.offline.files.columns import AcceptedHeaders, Wanted, key
from whicharm.offline.files.features import feature_headers
from whicharm.offline.files.results import by_column, by_user, by_variant, doubts
from whicharm.offline.files.results.outcomes import PastTest
from whicharm.offline.files.results.roles import (
    EVENTS,
    FREQUENCIES,
    HEADERS,
    NAMEABLE,
    Column,
    ColumnRoles,
    is_among,
)
from whicharm.offline.files.results.source import ResultsFile as ResultsFile
from whicharm.offline.files.results.source import Source
from whicharm.offline.files.table import Table, open_lines
from whicharm.problems import bad_file, invalid

_READERS = {
    "row_per_user": by_user.read,
    "row_per_variant": by_variant.read,
    "column_per_variant": by_column.read,
}
_OUTCOMES = ("reward", "successes", "rate", "mean")
_EXPORTED_RESULTS = (
    *("reward", "rewarded_at", "late_reward", "matured", "value", "occurred_at", "events", "probability"),
)
_NO_ATTRIBUTE = "so --by and --covariate cannot use it"

# Further headers for the trials, beside a mean and a deviation.
_SIZES = (*FREQUENCIES, "size", "sample size")


def read_results(file: ResultsFile) -> dict[str, PastTest]:
    """Returns the outcomes by experiment. With no `experiment` column, the first file's stem is the name."""
    _check_options(file)
    known = Wanted([*NAMEABLE, *file.variant_columns], headers=_accepted_headers(file))
    with ExitStack() as stack:
        tables = [Table(text.path, stack.enter_context(open_lines(text)), known) for text in file.texts]
        header = next(filter(None, map(_variant_by_cells, tables)), None)
        variants = _file_variants([table.path for table in tables]) if file.more else [None]
        sources = [_lay_out(table, file, header, own) for table, own in zip(tables, variants, strict=True)]
        if empty := [table for table in tables if not table.sample[0]]:
            raise bad_file(empty[0].path, "there are no rows under the header.")
        _check_alike(sources)
        experiments = _READERS[sources[0].shape](sources, file)
    if not experiments:
        raise bad_file(file.name, "there are no rows under the header.")
    for outcomes in experiments.values():
        outcomes.variants_are_files = any(source.variant for source in sources)
    return experiments


def read_outcomes(file: ResultsFile, experiment: str | None) -> tuple[str, PastTest]:
    """Returns the name and outcomes of the named experiment, or of the file's only one."""
    experiments = read_results(file)
    name = names.pick_experiment(file.name, experiment, experiments)
    return name, experiments[name]


def _check_options(file: ResultsFile) -> None:
    given = [role for role in ("reward", "successes", "mean", "sd") if role in file.columns]
    if len(given) > 1 and given[0] != "mean":
        complaint = f"cannot go with --{given[1]}-column: give one outcome at a time."
        raise invalid(f"--{given[0]}-column", complaint)
    if file.variant_columns and file.columns:
        raise invalid("--variant-columns", f"cannot go with --{next(iter(file.columns))}-column.")
    if file.variant_columns and file.attributes:
        raise invalid("--variant-columns", "cannot go with --by or --covariate, which need a row per user.")


def _file_variants(paths: Sequence[Path]) -> Sequence[str | None]:
    """Returns a variant name for each file: its stem, or its folder or whole path if the stems repeat."""
    seen = set()
    for path in paths:
        if path.resolve() in seen:
            raise bad_file(path, "it is given twice, and would count twice.")
        seen.add(path.resolve())
    for labels in ([path.stem for path in paths], [path.resolve().parent.name for path in paths]):
        if len(set(labels)) == len(paths):
            return list(map(names.plainly, labels))
    return [names.plainly(str(path)) for path in paths]


def _check_alike(sources: Sequence[Source]) -> None:
    """Refuses files that differ in shape, in the roles of their columns, or in the outcome's header."""
    for source in sources[1:]:
        if _likeness(source) != _likeness(first := sources[0]):
            raise bad_file(
                source.table.path,
                f"it has {_described(source)}, and {first.table.path} has {_described(first)}. "
                "Files that are read as one need the same columns.",
            )


def _likeness(source: Source) -> tuple[str, dict[str, str]]:
    headers = {} if source.shape == "column_per_variant" else source.headers
    roles = headers.keys() - {"variant"}
    return source.shape, {role: key(headers[role]) if role in _OUTCOMES else "" for role in roles}


def _described(source: Source) -> str:
    return f"a {source.shape.replace('_', ' ')} with {names.listed(source.headers.values())}"


def _accepted_headers(file: ResultsFile) -> AcceptedHeaders:
    outcomes = {"reward": (["reward"], [*columns.REWARD, *EVENTS])} if file.success is not None else {}
    return columns.with_options({**HEADERS, **outcomes}, file.columns)


def _variant_by_cells(table: Table) -> str | None:
    """Returns the header of the one column with `control` among its first cells; None if none or several."""
    labels = (Column(table, place) for place in range(len(table.header)))
    found = [each.header for each in labels if each.header and names.include_control(each.counts)]
    return found[0] if len(found) == 1 else None


def _lay_out(table: Table, file: ResultsFile, variant_header: str | None, own_variant: str | None) -> Source:
    """Works out a table's shape and columns, or raises a Problem that names the options to give.

    If no header marks the variant's column, the column `variant_header` is used. Failing that, every row
    belongs to the variant `own_variant`.
    """
    attributes = _attribute_places(table, file)
    if not attributes:
        return _shaped(table, file, variant_header, own_variant)
    # Named columns take no other role, so a covariate `sessions` is not taken for a row's trials.
    named = {name: table.header[place] for name, place in attributes.items()}
    plain = ColumnRoles(table, _accepted_headers(file), file.columns)
    others = ColumnRoles(table, plain.headers, {**file.columns, **named})
    for role in ("variant", "reward", "user", "experiment", "metric"):
        if (column := plain.find(role)) and not others.has(role):
            remedy = f" If another column is, give --{role}-column." * (role in NAMEABLE)
            raise plain.bad(f"`{column.header}` is read as the {role}, {_NO_ATTRIBUTE}.{remedy}")
    source = _shaped(table, replace(file, columns={**file.columns, **named}), variant_header, own_variant)
    if source.shape != "row_per_user":
        shape = source.shape.replace("_", " ")
        raise plain.bad(f"it has a {shape}, and --by and --covariate need a row per user.")
    return replace(source, places=source.places | attributes)


def _attribute_places(table: Table, file: ResultsFile) -> dict[str, int]:
    """Finds the attributes' columns, and refuses one that is known to depend on the variant."""
    accepted = feature_headers(file.attributes)
    places = Wanted(list(accepted), headers=accepted).places(table.path, table.header)
    is_export = bool(columns.matches({}, "matured", table.header))
    roles = {key(header): role for role, header in file.columns.items()}
    for header in (table.header[place].strip() for place in places.values()):
        if key(header) in roles:
            raise bad_file(table.path, f"`{header}` is the {roles[key(header)]}, {_NO_ATTRIBUTE}.")
        if is_export and is_among(header.partition(":")[0], _EXPORTED_RESULTS):
            raise bad_file(table.path, f"`{header}` is a result of the trial, {_NO_ATTRIBUTE}.")
    return places


def _shaped(table: Table, file: ResultsFile, variant_header: str | None, own_variant: str | None) -> Source:
    roles = ColumnRoles(table, _accepted_headers(file), file.columns)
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
    """Lets a pair of headers such as `mean_spend` and `std_spend` take the roles `mean` and `sd`.

    Does nothing if the file has a column of user ids, successes or rewards.
    """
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
    # In a file with user ids, a column such as `sessions` counts one user's visits, not trials.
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
        # An export's rows are keyed by decision id: a user has only one, and some have no user.
        roles.named.pop("user", None)
        roles.headers["user"] = [["decision_id"]]
        optional = ["matured", "value", "events", "probability", "user", "experiment"]
        return roles.places([*required, "reward"], optional)
    has_users = roles.has("user")
    roles.accept("user", ["id"])
    places = roles.places([*required, "reward"], ["user", "experiment", "metric"])
    if not has_users:
        doubts.check_users(roles)
    return places
