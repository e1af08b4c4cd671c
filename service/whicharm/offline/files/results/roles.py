"""Matches a file's columns to roles such as `variant`: by the user's options first, then by headers."""

import shlex
from collections.abc import Mapping, Sequence

from whicharm.offline.files import names
from whicharm.offline.files.columns import AcceptedHeaders, Wanted, matches
from whicharm.offline.files.results.likely import Column, suggest
from whicharm.offline.files.table import Table
from whicharm.problems import Problem, bad_file

# The roles that an option can give a column, as --variant-column does.
NAMEABLE = ("variant", "trials", "successes", "reward", "mean", "sd", "user")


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
        likely = suggest(known, free, "variant" in missing)
        options = [option(role, header) for role, header in likely.columns.items()]
        options += [f"--success {shlex.quote(likely.success)}"] if likely.success else []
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
