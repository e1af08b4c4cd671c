"""Logged trials from a CSV or JSON Lines file: Whicharm's own exports, or anyone's."""

import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from whicharm.offline.evaluation.log import Log
from whicharm.offline.files import cells
from whicharm.offline.files.cells import loosely
from whicharm.offline.files.table import Chunk, TextFile, Wanted, csv_chunks, find_columns, open_lines
from whicharm.problems import bad_file

HEADERS = {
    "variant": ("variant", "item_id", "action", "arm"),
    "reward": ("reward", "click"),
    "probability": ("probability", "propensity_score", "propensity"),
}
MAX_VARIANTS = 10_000
MAX_REWARD = 1e15
_ALLOCATION = msgspec.json.Decoder(dict[str, Annotated[float, msgspec.Meta(ge=0)]])

# JSON Lines are chunked by size and not by rows, since a line can list a thousand variants.
_CHUNK_CHARACTERS = 1 << 22
_DECODER = msgspec.json.Decoder(dict[str, Any])


def file_chunks(file: TextFile, columns: Mapping[str, str | None]) -> Iterator[Chunk]:
    headers = HEADERS | {name: (header,) for name, header in columns.items() if header}
    with open_lines(file) as lines:
        head = list(islice(lines, 10))
        if re.match(r"[\s\[]*\{", "".join(head)):
            wanted = Wanted(list(HEADERS), ["matured", "allocation"], headers)
            yield from json_chunks(file.path, chain(head, lines), wanted)
            return
        for chunk in csv_chunks(file.path, chain(head, lines), Wanted(list(HEADERS), ["matured"], headers)):
            if "matured" in chunk.columns:  # Our own export, which escapes names that look like formulas.
                names = {text: cells.unguard(text) for text in set(chunk.columns["variant"])}
                chunk.columns["variant"] = [names[text] for text in chunk.columns["variant"]]
            yield chunk


def export_chunks(name: str, pages: Iterable[bytes]) -> Iterator[Chunk]:
    lines = chain.from_iterable(page.splitlines() for page in pages)
    return json_chunks(name, lines, Wanted(list(HEADERS), ["matured", "allocation"]))


class LogBuilder:
    """Builds a `Log` from chunks of rows, keeping 24 bytes a trial."""

    def __init__(
        self, reward_range: tuple[float, float] | None, missing_reward: float | None, clip: bool = False
    ) -> None:
        self._range, self._missing, self._clip = reward_range, missing_reward, clip
        self._positions: dict[str, int] = {}
        self._spellings: dict[str, str] = {}
        # None stands for a row that does not say what was on offer.
        self._offer_ids: dict[tuple[bytes, bytes] | None, int] = {None: 0}
        self._variants, self._offers = array("i"), array("i")
        self._rewards, self._probabilities = array("d"), array("d")
        self.unmatured_rows = self.missing_rewards = 0

    def add(self, chunk: Chunk) -> None:
        if "matured" in chunk.columns:
            matured = chunk.numbers("matured", cells.truth) > 0
            self.unmatured_rows += int((~matured).sum())
            chunk = chunk.only(matured.tolist())
        self._probabilities.frombytes(chunk.numbers("probability", cells.probability).tobytes())
        self._fill_missing(chunk)
        self._rewards.frombytes(chunk.numbers("reward", self._reward).tobytes())
        names = chunk.texts("variant")
        for name in dict.fromkeys(names):
            self._position(name)
            # A typo would add a variant unnoticed. Our own exports have none, and may hold both `A` and `a`.
            first = self._spellings.setdefault(loosely(name), name)
            if first != name and "matured" not in chunk.columns:
                complaint = f"is spelled {first!r} above. Use one spelling"
                raise chunk.bad_cell(names.index(name), "variant", complaint)
        self._variants.extend(map(self._positions.__getitem__, names))
        allocations = chunk.columns.get("allocation", [""] * len(names))
        offers = {text: self._offer(chunk, text) for text in dict.fromkeys(allocations)}
        self._offers.extend(map(offers.__getitem__, allocations))
        if len(self._positions) > MAX_VARIANTS:
            header = chunk.headers["variant"]
            raise bad_file(chunk.path, f"column `{header}` holds more than {MAX_VARIANTS:,} variants.")

    def finish(self, source: Path | str) -> Log:
        if not self._variants:
            if not (waiting := self.unmatured_rows):
                raise bad_file(source, "it holds no trials.")
            complaint = f"none of its {waiting:,} trials has matured. Wait for their windows to close."
            raise bad_file(source, complaint)
        offered, starved = np.zeros((2, len(self._offer_ids), len(self._positions)), bool)
        offered[0] = True
        for offer, at in self._offer_ids.items():
            for table, members in zip((offered, starved), offer or (), strict=False):
                table[at, np.frombuffer(members, np.uint16)] = True
        variants, offers = np.asarray(self._variants), np.asarray(self._offers)
        rewards, probabilities = np.asarray(self._rewards), np.asarray(self._probabilities)
        span = self._range or _range_of(float(rewards.min()), float(rewards.max()))
        return Log(list(self._positions), variants, rewards, probabilities, offers, offered, starved, span)

    def _fill_missing(self, chunk: Chunk) -> None:
        texts = chunk.columns["reward"]
        if not (empty := texts.count("")):
            return
        # In another tool's log, an empty cell may be lost data rather than no reward.
        if self._missing is None and "matured" not in chunk.columns:
            raise chunk.bad_cell(texts.index(""), "reward", "is empty. Give its worth with --missing-reward")
        self.missing_rewards += empty
        filler = f"{self._missing or 0:.17e}"
        texts[:] = [text or filler for text in texts]

    def _reward(self, text: str, separator: str) -> float:
        value = cells.number(text, separator)
        low, high = self._range or (-MAX_REWARD, MAX_REWARD)
        if not (low <= value <= high or self._clip):
            raise ValueError(f"is outside the reward range, {low:g} to {high:g}")
        return min(max(value, low), high)

    def _position(self, name: str) -> int:
        return self._positions.setdefault(name, len(self._positions))

    def _offer(self, chunk: Chunk, text: str) -> int:
        if not text:
            return 0
        try:
            allocation = _ALLOCATION.decode(text)
        except msgspec.DecodeError:
            allocation = {}
        if not any(allocation.values()) or len(allocation) > MAX_VARIANTS:
            position = chunk.columns["allocation"].index(text)
            raise chunk.bad_cell(position, "allocation", "is not an object of variants and probabilities")
        # The caller refuses the log once there are too many variants.
        offered = [min(self._position(name), MAX_VARIANTS) for name in allocation]
        starved = [at for at, share in zip(offered, allocation.values(), strict=True) if share == 0]
        offer = array("H", offered).tobytes(), array("H", starved).tobytes()
        return self._offer_ids.setdefault(offer, len(self._offer_ids))


def _range_of(lowest: float, highest: float) -> tuple[float, float]:
    if lowest >= 0 and highest <= 1:
        return 0.0, 1.0
    return (lowest, highest) if lowest < highest else (min(lowest, 0.0), max(highest, 0.0))


def json_chunks(source: Path | str, lines: Iterable[str | bytes], wanted: Wanted) -> Iterator[Chunk]:
    headers: dict[str, str] = {}
    for batch in _batches(source, lines):
        if not headers:
            keys = list({key: None for record in batch.values() for key in record})
            headers = {name: keys[place] for name, place in find_columns(source, keys, wanted).items()}
        columns = {name: [_text(row.get(key)) for row in batch.values()] for name, key in headers.items()}
        yield Chunk(source, ",", list(batch), columns, headers)


def _batches(source: Path | str, lines: Iterable[str | bytes]) -> Iterator[dict[int, dict[str, Any]]]:
    batch, size = {}, 0
    for row, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            batch[row] = _DECODER.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise bad_file(source, f"row {row} is not one JSON object on one line ({error}).") from None
        size += len(line)
        if size >= _CHUNK_CHARACTERS:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
