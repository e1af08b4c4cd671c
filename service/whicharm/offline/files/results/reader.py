"""Opens one or more results files, and hands them to the reader of their shape."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from whicharm.offline.files import names
from whicharm.offline.files.columns import Wanted, key
from whicharm.offline.files.results import by_column, by_user, by_variant, layout
from whicharm.offline.files.results.outcomes import PastTest
from whicharm.offline.files.results.roles import NAMEABLE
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


def read_results(file: ResultsFile) -> dict[str, PastTest]:
    """Returns the outcomes by experiment. A file without an `experiment` column is one, named after it."""
    _check_options(file)
    known = Wanted([*NAMEABLE, *file.variant_columns], headers=layout.accepted_headers(file))
    with ExitStack() as stack:
        tables = [Table(text.path, stack.enter_context(open_lines(text)), known) for text in file.texts]
        header = next(filter(None, map(layout.variant_by_cells, tables)), None)
        variants = _file_variants([table.path for table in tables]) if file.more else [None]
        sources = [
            layout.lay_out(table, file, header, own) for table, own in zip(tables, variants, strict=True)
        ]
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
    """Refuses files that differ in shape, in the roles of their columns, or in what they measure."""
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
