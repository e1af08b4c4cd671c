"""Reads logged trials for `evaluate`, from CSV or JSON Lines: Whicharm's exports, or another tool's."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from whicharm.offline.evaluation.log import Log
from whicharm.offline.files import cells, columns, names, trial_rows
from whicharm.offline.files.columns import AcceptedHeaders, Wanted
from whicharm.offline.files.features import FeatureColumns, feature_headers
from whicharm.offline.files.json_lines import json_chunks
from whicharm.offline.files.table import HEAD_LINES, Chunk, Table, TextFile, is_json, open_lines
from whicharm.offline.files.trial_rows import MAX_VARIANTS, REPEATED_DECISIONS, RewardReader
from whicharm.problems import bad_file

# Every trial's probability, for a log that does not hold them.
Probability = float | Literal["even"]

_HEADERS: AcceptedHeaders = {
    "variant": (["variant"], ["item_id", "action", "arm"], columns.VARIANT),
    "reward": (["reward"], ["click"], columns.REWARD),
    "probability": (["probability"], ["propensity_score", "propensity"]),
    "experiment": columns.EXPERIMENT,
}
_OPTIONAL = ("probability", "matured", "value", "events", "experiment", "decision_id", "rival")
_ALLOCATION = msgspec.json.Decoder(dict[str, Annotated[float, msgspec.Meta(ge=0)]])


def file_chunks(
    file: TextFile, named: Mapping[str, str], needs_probability: bool, features: Sequence[str] = ()
) -> Iterator[Chunk]:
    """Yields a log's rows in chunks. `named` maps a column to the header that the user gave for it."""
    required = ["variant", "reward", "probability"] if needs_probability else ["variant", "reward"]
    optional = [name for name in _OPTIONAL if name not in required]
    headers = columns.with_options(_HEADERS, named)
    with open_lines(file) as lines:
        head = list(islice(lines, HEAD_LINES))
        if is_json(head):
            wanted = Wanted(required, [*optional, "allocation"], headers)
            yield from json_chunks(file.path, chain(head, lines), wanted, features)
            return
        of_features = feature_headers(features)
        wanted = Wanted([*required, *of_features], optional, {**headers, **of_features})
        table = Table(file.path, chain(head, lines), wanted)
        for chunk in table.chunks(wanted.places(file.path, table.header) | {"label": 0}):
            if trial_rows.is_export(chunk):
                chunk.columns["variant"] = cells.unguard_all(chunk.columns["variant"])
            yield trial_rows.without_totals(chunk)


def export_chunks(name: str, pages: Iterable[bytes], features: Sequence[str] = ()) -> Iterator[Chunk]:
    lines = chain.from_iterable(page.splitlines() for page in pages)
    wanted = Wanted(["variant", "reward", "probability"], ["matured", "value", "allocation"])
    return json_chunks(name, lines, wanted, features)


def of_experiment(path: Path, chunks: Iterable[Chunk], experiment: str | None) -> Iterator[Chunk]:
    """Keeps only the rows of `experiment`. If that is None, the file must hold just one experiment."""
    seen: dict[str, None] = {}
    spellings = names.Spellings()
    for chunk in trial_rows.of_one_export(chunks, "decision_id"):
        if "experiment" not in chunk.columns:
            if experiment is not None:
                raise bad_file(path, "it has no `experiment` column for --experiment to pick from.")
            yield chunk
            continue
        own = chunk.names("experiment", spellings)
        seen |= dict.fromkeys(own)
        wanted = next(iter(seen), None) if experiment is None else names.find_name(experiment, seen)
        yield chunk.only([name == wanted for name in own])
    if seen:
        names.pick_experiment(path, experiment, seen)


class LogBuilder:
    """Builds a `Log` from chunks of rows, in compact arrays of about 32 bytes a trial."""

    def __init__(
        self,
        reward_range: tuple[float, float] | None,
        missing_reward: float | None,
        probability: Probability | None = None,
        features: Sequence[str] = (),
    ) -> None:
        self.features = FeatureColumns(features)
        self._range, self._probability = reward_range, probability
        self._positions: dict[str, int] = {}
        self._spellings = names.Spellings()
        # Keyed by the variants on offer and those with probability 0, or None if a row does not say.
        self._offer_ids: dict[tuple[bytes, bytes] | None, int] = {None: 0}
        self._variants, self._offers, self._decisions = array("i"), array("i"), array("q")
        self._rewards, self._probabilities = array("d"), array("d")
        self.rewards, self.unmatured_rows = RewardReader(missing_reward, reward_range), 0

    def add(self, chunk: Chunk) -> None:
        if is_export := trial_rows.is_export(chunk):
            if "rival" in chunk.columns:
                raise bad_file(
                    chunk.path, "it is a duel's, whose answers are no rewards. Try `whicharm report`."
                )
            if "events" in chunk.columns:
                complaint = "it holds a mean for each event, but a policy is valued by what each trial earns."
                raise bad_file(chunk.path, f"{complaint} Try `whicharm analyze`, or `whicharm report`.")
            rows, chunk = len(chunk.rows), trial_rows.matured(chunk)
            self.unmatured_rows += rows - len(chunk.rows)
        if self._probability is None:
            self._probabilities.frombytes(chunk.numbers("probability", cells.probability).tobytes())
        elif header := chunk.headers.get("probability"):
            raise bad_file(chunk.path, f"it has probabilities, in `{header}`. Leave out --probability.")
        self._rewards.frombytes(self.rewards.read(chunk).tobytes())
        self._add_decisions(chunk)
        self.features.add(chunk)
        # An export has no typos, and may hold both `A` and `a`.
        variants = chunk.texts("variant") if is_export else chunk.names("variant", self._spellings)
        positions = {name: self._position(name) for name in dict.fromkeys(variants)}
        self._variants.extend(map(positions.__getitem__, variants))
        allocations = chunk.columns.get("allocation", [""] * len(variants))
        offers = {text: self._offer(chunk, text) for text in dict.fromkeys(allocations)}
        self._offers.extend(map(offers.__getitem__, allocations))
        if len(self._positions) > MAX_VARIANTS:
            header = chunk.headers["variant"]
            raise bad_file(chunk.path, f"column `{header}` holds more than {MAX_VARIANTS:,} variants.")

    def finish(self, source: Path | str) -> Log:
        if self.unmatured_rows and not self._variants:
            raise trial_rows.none_matured(source, self.unmatured_rows)
        if not self._variants:
            raise bad_file(source, "it holds no trials.")
        decisions = np.asarray(self._decisions)
        decisions.sort()
        if repeats := int((decisions[1:] == decisions[:-1]).sum()):
            raise bad_file(source, f"decision ids repeat, in {repeats:,} of its rows. {REPEATED_DECISIONS}.")
        offered, starved = np.zeros((2, len(self._offer_ids), len(self._positions)), bool)
        offered[0] = True
        for offer, at in self._offer_ids.items():
            for table, members in zip((offered, starved), offer or (), strict=False):
                table[at, np.frombuffer(members, np.uint16)] = True
        variants, offers = np.asarray(self._variants), np.asarray(self._offers)
        rewards, probabilities = np.asarray(self._rewards), np.asarray(self._probabilities)
        if self._probability == "even":
            probabilities = 1 / offered.sum(1)[offers]
        elif self._probability is not None:
            probabilities = np.full(len(variants), self._probability)
        span = self._range or _range_of(float(rewards.min()), float(rewards.max()))
        return Log(
            list(self._positions),
            variants,
            rewards,
            probabilities,
            offers,
            offered,
            starved,
            span,
            self.rewards.missing_reward,
        )

    def _add_decisions(self, chunk: Chunk) -> None:
        ids = [text for text in chunk.columns.get("decision_id", []) if text.lower() not in cells.BLANKS]
        self._decisions.frombytes(trial_rows.hashes(ids).tobytes())
        # Only a repeat within one chunk can be shown by its row. `finish` counts the others.
        if len(set(ids)) < len(ids):
            firsts: dict[str, int] = {}
            for position, text in enumerate(chunk.columns["decision_id"]):
                first = firsts.setdefault(text, position)
                if first != position and text.lower() not in cells.BLANKS:
                    complaint = f"repeats the decision id of row {chunk.rows[first]}. {REPEATED_DECISIONS}"
                    raise chunk.bad_cell(position, "decision_id", complaint)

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
        if not trial_rows.is_export(chunk):
            allocation = {names.plainly(name): share for name, share in allocation.items()}
        # The caller refuses the log once there are too many variants.
        offered = [min(self._position(name), MAX_VARIANTS) for name in allocation]
        starved = [at for at, share in zip(offered, allocation.values(), strict=True) if share == 0]
        offer = array("H", offered).tobytes(), array("H", starved).tobytes()
        return self._offer_ids.setdefault(offer, len(self._offer_ids))


def _range_of(lowest: float, highest: float) -> tuple[float, float]:
    if lowest >= 0 and highest <= 1:
        return 0.0, 1.0
    return (lowest, highest) if lowest < highest else (min(lowest, 0.0), max(highest, 0.0))
