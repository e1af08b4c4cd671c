"""Matches a file's columns to roles such as `variant`: by the user's options first, then by headers."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from whicharm.offline.files import cells, columns, names
from whicharm.offline.files.columns import AcceptedHeaders, Wanted, matches
from whicharm.offline.files.table import Table
from whicharm.problems import Problem, bad_file

_USERS = ("user id", "user", "visitor id", "customer id", "client id", "uid", "anonymous id", "device id")
# Headers for trials that may also count one user's own visits.
VISITS = ("impressions", "sessions", "visits", "views", "exposures")
# Further headers for the outcome, when outcomes are words.
EVENTS = ("action", "event", "event name", "event type", "status", "result")
# Headers for the number of users that a row stands for.
FREQUENCIES = ("count", "freq", "frequency")

# Words that hint at a column's role, wherever they stand in its header.
_HINTS = {
    "variant": {"variant", "test", "experiment", "ab", "cohort", "campaign", "item", *columns.VARIANT},
    "trials": {"trials", "size", "reach", "seen", *FREQUENCIES, *columns.TRIALS},
    "reward": {"reward", "paid", "spend", "spent", "response", *EVENTS, *columns.REWARD},
    "failures": {"failures", "failed", "not", "non"},
    "mean": {"mean", "average", "avg"},
    "sd": {"sd", "std", "stdev", "stddev", "deviation"},
}
_MOST_LEVELS = 50

# The roles that an option can give a column, as --variant-column does.
NAMEABLE = ("variant", "trials", "successes", "reward", "mean", "sd", "user")


def _counted(headers: Sequence[str]) -> list[str]:
    return [f"{start} {header}" for start in ("# of", "number of", "no. of") for header in headers]


_CLICKS = ("link clicks", "website clicks")
HEADERS: AcceptedHeaders = {
    "variant": (["variant"], columns.VARIANT),
    "trials": (["trials"], columns.TRIALS, _counted(columns.TRIALS)),
    "successes": (
        ["successes"],
        columns.SUCCESSES,
        [*_CLICKS, *_counted([*columns.SUCCESSES, *_CLICKS, "purchase"])],
    ),
    "reward": (["reward"], columns.REWARD),
    "rate": (["conversion rate"], ["rate"], ["cvr"], ["ctr"]),
    "mean": (["mean"], ["average"], ["avg"]),
    "sd": (["sd"], ["std"], ["stdev"], ["stddev"], ["standard deviation"]),
    "user": [[header] for header in _USERS],
    "experiment": columns.EXPERIMENT,
    "period": (["period"], ["day"], ["week"], ["month"]),
    "metric": (["metric"], ["metric name"], ["kpi"], ["measure"]),
}


def is_among(header: str, accepted: Sequence[str]) -> bool:
    """Returns whether `header` is in `accepted`, with or without a prefix such as `# of`."""
    return columns.key(header) in map(columns.key, [*accepted, *_counted(accepted)])


class Column:
    """A column's `header`, its first `cells`, and `counts` of how often each non-blank text is among them."""

    def __init__(self, table: Table, place: int) -> None:
        self.header, self._separator = table.header[place].strip(), table.separator
        self.cells = table.sample[place]
        self.counts = Counter(text for text in self.cells if text.lower() not in cells.BLANKS)

    @cached_property
    def numbers(self) -> dict[str, float]:
        """Maps each distinct numeric cell to its value. Empty unless most of the cells are numbers."""
        mark = cells.decimal_mark(self.counts) or ("," if self._separator == ";" else ".")
        found = {}
        for text in self.counts:
            try:
                found[text] = cells.number(text, self._separator, mark)
            except ValueError:
                continue
        return found if 2 * sum(map(self.counts.__getitem__, found)) > self.counts.total() else {}

    @property
    def is_binary(self) -> bool:
        return bool(self.numbers) and set(self.numbers.values()) <= {0, 1}

    @property
    def is_count(self) -> bool:
        return bool(self.numbers) and all(each >= 0 and each.is_integer() for each in self.numbers.values())

    @property
    def counts_rows(self) -> bool:
        """Returns whether the column holds row numbers: 0, 1, 2, … or 1, 2, 3, …."""
        top = self.cells[:10]
        return len(top) > 3 and any(top == [str(start + at) for at in range(len(top))] for start in (0, 1))

    @property
    def is_id(self) -> bool:
        return self.counts_rows or names.words(self.header)[-1:] == ["id"]

    def hints_at(self, role: str) -> bool:
        return not _HINTS[role].isdisjoint(names.words(self.header))

    def bounds(self, other: "Column") -> bool:
        """Returns whether this column could count trials, and `other` the successes among them."""
        if self is other or self.is_id or self.is_binary or self.hints_at("failures"):
            return False
        if not (self.is_count and other.is_count):
            return False
        rows = zip(self.cells, other.cells, strict=True)
        return all(self.numbers.get(own, 0) >= other.numbers.get(theirs, 0) for own, theirs in rows if own)


class ColumnRoles:
    """The columns of one file, looked up by the role that they play."""

    def __init__(self, table: Table, headers: AcceptedHeaders, named: Mapping[str, str]) -> None:
        self.table, self.headers = table, dict(headers)
        wanted = Wanted(list(named), headers={role: [[header]] for role, header in named.items()})
        self.named = wanted.places(table.path, table.header)
        # A column that was named has no second role, whatever its header.
        self._free = ["" if at in self.named.values() else cell for at, cell in enumerate(table.header)]
        self.columns = [Column(table, place) for place in range(len(table.header))]

    def find(self, role: str) -> Column | None:
        """Returns the first column that could have this role, or None."""
        places = [self.named[role]] if role in self.named else matches(self.headers, role, self._free)
        return self.columns[places[0]] if places else None

    def bad(self, complaint: str) -> Problem:
        return bad_file(self.table.path, complaint)

    def has(self, *roles: str) -> bool:
        """Returns whether a column could have any of these roles."""
        return any(map(self.find, roles))

    def accept(self, role: str, headers: Sequence[str]) -> None:
        """Adds headers that may also mark this role's column, to be tried after all others."""
        self.headers[role] = [*self.headers[role], headers]

    def places(self, required: Sequence[str], optional: Sequence[str]) -> dict[str, int]:
        """Returns each role's column position, or raises a Problem that says how to name a missing one."""
        if missing := [role for role in required if not self.has(role)]:
            raise self._ask(missing)
        still_required = [role for role in required if role not in self.named]
        still_optional = [role for role in optional if role not in self.named]
        wanted = Wanted(still_required, still_optional, self.headers)
        found = self.named | wanted.places(self.table.path, self._free)
        return {role: found[role] for role in (*required, *optional) if role in found}

    def _ask(self, missing: list[str]) -> Problem:
        known = {role: column for role in NAMEABLE if (column := self.find(role))}
        if "trials" in known and not known["trials"].numbers:
            del known["trials"]
        if "successes" in missing:
            known.pop("reward", None)
        free = [each for each in self.columns if each.header and each not in known.values()]
        options = _likely_options(known, free, "variant" in missing)
        lacks = " or ".join(f"`{role}`" for role in missing)
        message = f"no column is named {lacks}. The header has {names.listed(self.table.header)}."
        message += f" Say which is which, with {' and '.join(f'--{role}-column' for role in missing)}."
        if options:
            message += f" Likely: {' '.join(options)}"
        alike = [each for each in free if each.numbers and not each.is_id]
        are_one_type = len({each.is_binary for each in alike}) == 1
        if known.keys() <= {"variant", "user"} and len(alike) > 1 and are_one_type:
            listed = shlex.quote(",".join(each.header for each in alike[:20]))
            message += f" (or, only if each column is one variant's outcomes: --variant-columns {listed})"
        return self.bad(message)


def option(role: str, header: str) -> str:
    """Formats the option that gives a column a role, such as `--reward-column revenue`."""
    return f"--{role}-column {shlex.quote(header)}"


def _likely_options(known: Mapping[str, Column], free: list[Column], needs_variant: bool) -> list[str]:
    """Returns options to suggest in an error, which give unused (`free`) columns the roles `known` lacks."""
    found: dict[str, Column] = {}
    if needs_variant and (levels := [each for each in free if _could_be_variant(each)]):
        found["variant"] = max(levels, key=_like_variant)
    elif needs_variant and not known:
        return []
    rest = [each for each in free if each not in found.values() and not each.is_id and each.counts]
    found |= _summary(known, rest) or _totals(known, rest)
    has_outcome = not {"reward", "successes", "mean"}.isdisjoint([*known, *found])
    outcomes = [each for each in rest if each.numbers or 2 <= len(each.counts) <= _MOST_LEVELS]
    if not has_outcome and outcomes:
        found["reward"] = max(
            outcomes, key=lambda each: (each.hints_at("reward"), each.is_binary, bool(each.numbers))
        )
    words = found.get("reward", known.get("reward"))
    rarest = words.counts.most_common()[-1][0] if words and words.counts and not words.numbers else None
    options = [option(role, each.header) for role, each in found.items()]
    return [*options, f"--success {shlex.quote(rarest)}"] if rarest else options


def _could_be_variant(column: Column) -> bool:
    is_label = not column.numbers or column.is_count
    repeats = len(column.counts) < column.counts.total() or not (column.numbers or column.is_id)
    return is_label and repeats and 2 <= len(column.counts) <= _MOST_LEVELS


def _like_variant(column: Column) -> tuple[bool, bool, bool, float]:
    evenness = min(column.counts.values()) / max(column.counts.values())
    hinted = column.hints_at("variant"), not column.hints_at("reward")
    return names.are_variants(column.counts), *hinted, evenness / len(column.counts)


def _summary(known: Mapping[str, Column], free: list[Column]) -> dict[str, Column]:
    """Guesses which `free` columns are the mean, standard deviation and trials, where `known` lacks them."""
    found: dict[str, Column] = {}
    for role in ("sd", "mean"):
        hinted = [
            each for each in free if each.numbers and each.hints_at(role) and each not in found.values()
        ]
        if role not in known and hinted:
            found[role] = hinted[0]
    if "user" in known or not {"mean", "sd"} <= {*known, *found}:
        return {}
    counts = [each for each in free if each.is_count and each not in found.values()]
    if "trials" not in known and counts:
        found["trials"] = max(counts, key=lambda each: each.hints_at("trials"))
    return found


def _totals(known: Mapping[str, Column], free: list[Column]) -> dict[str, Column]:
    """Guesses which `free` columns are the trials and successes, where `known` lacks them."""
    if "user" in known or ("successes" not in known and "reward" in known):
        return {}
    pairs = [
        {"trials": trials, "successes": successes}
        for trials in ([known["trials"]] if "trials" in known else free)
        for successes in ([known["successes"]] if "successes" in known else free)
        # A column of 0 and 1 is a user's own outcome, unless there are too few rows for users.
        if trials.bounds(successes) and (not successes.is_binary or len(successes.cells) < 4)
    ]
    best = max(
        pairs,
        key=lambda pair: pair["trials"].hints_at("trials") + pair["successes"].hints_at("reward"),
        default={},
    )
    return {role: column for role, column in best.items() if role not in known}
