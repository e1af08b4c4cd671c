"""What the results readers take: the user's files and options, and each open file with its columns found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from whicharm.offline.files.names import plainly
from whicharm.offline.files.table import Chunk, Table, TextFile

Shape = Literal["row_per_user", "row_per_variant", "column_per_variant"]


@dataclass(frozen=True)
class ResultsFile:
    """One or more results files, with the user's options for reading them."""

    text: TextFile
    columns: Mapping[str, str] = field(default_factory=dict)  # the headers that the user has named
    missing_reward: float | None = None
    success: str | None = None  # the outcome that is a success, where outcomes are words
    variant_columns: Sequence[str] = ()  # the headers of a column per variant
    more: Sequence[TextFile] = ()  # further files, read with the first as one
    attributes: Sequence[str] = ()  # the headers of further columns, to be kept with each trial

    @property
    def texts(self) -> list[TextFile]:
        return [self.text, *self.more]

    @property
    def experiment(self) -> str:
        """Returns the experiment's name for rows that give none: the first file's name, less its suffix."""
        return plainly(self.text.path.stem)

    @property
    def name(self) -> str:
        """Returns the files' paths, joined for an error message."""
        return ", ".join(str(each.path) for each in self.texts)


@dataclass(frozen=True)
class Source:
    """One open results file, with its shape and the positions of its columns."""

    table: Table
    shape: Shape
    places: dict[str, int]  # by role, such as `reward`; in a column per variant, by the variant
    variant: str | None = None  # of every row, in a file that has no column for it

    @property
    def headers(self) -> dict[str, str]:
        return {name: self.table.header[place].strip() for name, place in self.places.items()}

    def chunks(self, extra: Mapping[str, int]) -> Iterator[Chunk]:
        """Yields the rows in chunks, with the columns in `places` and `extra`.

        If `self.variant` is set, each chunk gains a column "variant" that repeats that name in every row.
        """
        for chunk in self.table.chunks({**self.places, **extra}):
            if self.variant is not None:
                chunk.columns["variant"] = [self.variant] * len(chunk.rows)
                chunk.headers["variant"] = "variant"
            yield chunk
