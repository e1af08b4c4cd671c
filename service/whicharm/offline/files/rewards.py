"""Reads a file with a row for each reward, from CSV, a workbook or JSON Lines, as requests to /reward."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from whicharm.client.messages import RewardRequest
from whicharm.model.validation import MAX_USER_ID
from whicharm.offline.files import cells, columns, names
from whicharm.offline.files.columns import AcceptedHeaders, Wanted
from whicharm.offline.files.json_lines import json_chunks
from whicharm.offline.files.table import HEAD_LINES, Chunk, Table, TextFile, is_json, open_lines
from whicharm.offline.files.times import TimeReader
from whicharm.offline.files.trial_rows import RewardReader
from whicharm.policies import Bools
from whicharm.problems import bad_file


def _ranked(*headers: str) -> list[list[str]]:
    return [[header] for header in headers]


_HEADERS: AcceptedHeaders = {
    "decision": _ranked("decision id"),
    "user": _ranked("user id", "user", "customer id", "account id", "visitor id", "client id", "uid"),
    "device": _ranked("anonymous id", "device id"),
    "experiment": columns.EXPERIMENT,
    "metric": _ranked("metric", "metric name"),
    "event": _ranked("event id", "transaction id", "payment id", "order id", "invoice id"),
    "time": _ranked(
        *("occurred at", "timestamp", "event time", "event timestamp", "converted at", "purchased at"),
        *("ordered at", "paid at", "datetime", "order date", "event date", "date", "created at", "time"),
    ),
    "preferred": _ranked("preferred"),
    "tie": _ranked("tie"),
    "reward": (["reward"], columns.REWARD),
}
# The columns that say whose reward it is.
_OWNERS = ("decision", "user", "device")
# The request's field for each column of text.
_FIELDS = {"decision": "decision_id", "user": "user_id", "device": "anonymous_id", "event": "event_id"}
# What a spreadsheet or a data frame makes of an id that it took for a number.
_MANGLED = re.compile(r"\n(\d([.,]\d+)?[Ee]\+\d+|\d+\.0)\n")


@dataclass(frozen=True)
class RewardsFile:
    """A file of rewards, with the user's options for reading it."""

    text: TextFile
    columns: Mapping[str, str] = field(default_factory=dict)  # the headers that the user has named
    # Each of these two is every row's. If the file has a column for it, it picks the rows instead.
    experiment: str | None = None
    metric: str | None = None
    reward: float | None = None  # every row's, in place of a column
    zone: tzinfo | None = None  # of the times that name none


@dataclass(frozen=True)
class _RewardColumns(Wanted):
    """Any one of the owners' columns will do, so none of them is `required`."""

    def named_in(self, cells: Sequence[str]) -> int:
        found = [name for name in self.headers if columns.matches(self.headers, name, cells)]
        return len(found) * any(name in _OWNERS for name in found)

    def places(self, path: Path | str, header: Sequence[str]) -> dict[str, int]:
        places = super().places(path, header)
        if places.keys().isdisjoint(_OWNERS):
            complaint = (
                f"no column is named `user_id` or `decision_id`. The header has {names.listed(header)}."
            )
            raise bad_file(path, f"{complaint} Name it with --user-column or --decision-column.")
        others = [cell for place, cell in enumerate(header) if cell.strip() and place not in places.values()]
        # A reward cannot be taken back, so do not guess that each row is a success.
        if "reward" in self.optional and places.keys().isdisjoint(("reward", "preferred")) and others:
            remedy = "with --reward-column. If every row is a conversion, give --reward 1."
            raise bad_file(
                path, f"no column is named `reward`. If it is among {names.listed(others)}, name it {remedy}"
            )
        return places


class RewardsReader:
    """Turns a file's rows into requests. Raises a Problem that names a bad row."""

    def __init__(self, file: RewardsFile) -> None:
        self._file, self._amounts, self._times = file, RewardReader(None), TimeReader(file.zone)
        self.headers: dict[str, str] = {}  # of the columns that were read
        self.empty_rows = 0  # left out for having no reward
        self.other_rows = 0  # left out for being of another experiment or metric

    def read(self) -> Iterator[tuple[Chunk, list[RewardRequest]]]:
        """Yields the rows that hold a reward, a chunk at a time, with a request for each."""
        has_rewards = False
        for chunk in self._chunks():
            self.headers = {role: header for role, header in chunk.headers.items() if role in _HEADERS}
            if (chunk := self._with_rewards(self._picked(_without_totals(chunk)))).rows:
                has_rewards = True
                yield chunk, self._requests(chunk)
        if not has_rewards:
            other = f" {self.other_rows:,} rows are of another experiment or metric." * bool(self.other_rows)
            raise bad_file(self._file.text.path, f"it holds no reward.{other}")

    def _chunks(self) -> Iterator[Chunk]:
        file, wanted = self._file.text, self._wanted()
        with open_lines(file) as lines:
            head = list(islice(lines, HEAD_LINES))
            if is_json(head):
                yield from json_chunks(file.path, chain(head, lines), wanted)
            else:
                table = Table(file.path, chain(head, lines), wanted)
                yield from table.chunks(wanted.places(file.path, table.header) | {"label": 0})

    def _wanted(self) -> Wanted:
        file, headers = self._file, dict(_HEADERS)
        if file.metric:
            headers["reward"] = [[file.metric], *headers["reward"]]
        if file.reward is not None:
            del headers["reward"]
        if "user" in file.columns:
            del headers["decision"]
        headers |= {role: [[header]] for role, header in file.columns.items()}
        return _RewardColumns(
            list(file.columns), [role for role in headers if role not in file.columns], headers
        )

    def _picked(self, chunk: Chunk) -> Chunk:
        rows = len(chunk.rows)
        for role, picked in (("experiment", self._file.experiment), ("metric", self._file.metric)):
            if picked and role in chunk.columns:
                chunk = chunk.only([name == picked for name in chunk.texts(role)])
        self.other_rows += rows - len(chunk.rows)
        return chunk

    def _with_rewards(self, chunk: Chunk) -> Chunk:
        if "preferred" in chunk.columns:
            has_reward = np.array(list(map(bool, chunk.columns["preferred"])), bool) | _ties(chunk)
        elif "reward" in chunk.columns:
            has_reward = ~cells.among(chunk.columns["reward"], cells.BLANKS)
        else:
            return chunk
        self.empty_rows += int((~has_reward).sum())
        return chunk.only(has_reward)

    def _requests(self, chunk: Chunk) -> list[RewardRequest]:
        file, count = self._file, len(chunk.rows)
        fields: dict[str, Sequence[Any]] = {
            name: _ids(chunk, role) for role, name in _FIELDS.items() if role in chunk.columns
        }
        for role, given in (
            ("experiment", file.experiment),
            ("metric", file.metric),
            ("reward", file.reward),
        ):
            if given is not None:
                fields[role] = [given] * count
            elif role in chunk.columns and role != "reward":
                fields[role] = chunk.texts(role)
        if "preferred" in chunk.columns:
            fields["preferred"] = [text or None for text in chunk.columns["preferred"]]
            fields["tie"] = _ties(chunk).tolist()
        elif "reward" in chunk.columns:
            fields["reward"] = self._amounts.numbers(chunk, "reward").tolist()
        if "time" in chunk.columns:
            fields["occurred_at"] = self._times.read(chunk, "time")
        requests = [dict(zip(fields, row, strict=False)) for row in zip(*fields.values(), strict=True)]
        for position, request in enumerate(requests):
            if request.get("decision_id"):
                # The service takes a decision id alone.
                for name in ("user_id", "anonymous_id", "experiment"):
                    request.pop(name, None)
            elif not (request.get("user_id") or request.get("anonymous_id")):
                role = next(role for role in _OWNERS if role in chunk.columns)
                raise chunk.bad_cell(position, role, "holds no id, so the reward is nobody's")
            elif "experiment" not in fields and "metric" not in fields:
                remedy = "Give --experiment, or --metric for every experiment that has the metric."
                raise bad_file(
                    chunk.path, f"row {chunk.rows[position]} has a user and no experiment. {remedy}"
                )
        return cast(list[RewardRequest], requests)


def _without_totals(chunk: Chunk) -> Chunk:
    """Drops the rows that have `Total` in place of an id, or have no id and start with that word."""
    labels, *others = (chunk.columns[role] for role in (*_OWNERS, "label") if role in chunk.columns)
    if not all(labels):
        labels = [next(filter(None, row), "") for row in zip(labels, *others, strict=True)]
    return chunk.only(~cells.among(labels, names.TOTAL_LABELS))


def _ties(chunk: Chunk) -> Bools:
    ties = np.zeros(len(chunk.rows), bool)
    if "tie" in chunk.columns:
        is_given = ~cells.among(chunk.columns["tie"], cells.BLANKS)
        ties[is_given] = chunk.only(is_given).numbers("tie", cells.truth) > 0
    return ties


def _ids(chunk: Chunk, role: str) -> Sequence[str | None]:
    """Returns a column of ids as they are spelled, with None where a cell has none."""
    texts = chunk.columns[role]
    joined = "\n".join(["", *texts, ""])
    if "\0" in joined or max(map(len, texts)) > MAX_USER_ID or _MANGLED.search(joined):
        for position, text in enumerate(texts):
            if _MANGLED.fullmatch(f"\n{text}\n"):
                raise chunk.bad_cell(
                    position, role, "is an id that was saved as a number. Save the column as text"
                )
            if "\0" in text or len(text) > MAX_USER_ID:
                raise chunk.bad_cell(
                    position, role, f"is no id: it has a NUL, or over {MAX_USER_ID} characters"
                )
    if not (is_blank := cells.among(texts, cells.BLANKS)).any():
        return texts
    return [None if blank else text for text, blank in zip(texts, is_blank.tolist(), strict=True)]
