"""Keeps rows of different metrics from being added together."""

from whicharm.offline.files import cells
from whicharm.offline.files.table import Chunk


class OneMetric:
    """Refuses a file whose `metric` column names several metrics for the same experiment and period."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, ...], str] = {}

    def check(self, chunk: Chunk) -> None:
        if "metric" not in chunk.columns:
            return
        roles = [role for role in ("metric", "experiment", "date", "period") if role in chunk.columns]
        rows = list(zip(*map(chunk.columns.__getitem__, roles), strict=True))
        for row in dict.fromkeys(rows):
            text = row[0]
            # Numbers there are a measurement, and not the name of one.
            if text.lower() in cells.BLANKS or cells.is_number(text):
                continue
            if (first := self._first.setdefault(row[1:], text)) != text:
                complaint = f"is not {first!r}, and unlike metrics do not add up. Keep the rows of one"
                raise chunk.bad_cell(rows.index(row), "metric", complaint)
