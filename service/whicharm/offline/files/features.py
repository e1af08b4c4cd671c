"""Reads visitors' features from a file's columns, and reads classification data sets for the simulator."""

import unicodedata
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from whicharm.learners.context.observations import Contexts
from whicharm.model.definition import MAX_CONTEXT_VARIANTS, MAX_FEATURES
from whicharm.model.requests import Value
from whicharm.offline.files import cells, names
from whicharm.offline.files.coded import Coded
from whicharm.offline.files.columns import FEATURE, AcceptedHeaders, Wanted, key
from whicharm.offline.files.table import Chunk, Table, TextFile, open_lines
from whicharm.problems import bad_file
from whicharm.stats.sums import Ints

_BOOLEANS = {"true": True, "false": False}


def feature_headers(features: Sequence[str]) -> AcceptedHeaders:
    """Returns the headers accepted for each feature: `context:NAME` as in an export, or else `NAME`."""
    return {FEATURE + name: ([FEATURE + name], [name]) for name in features}


class FeatureColumns:
    """Collects the feature columns of a file chunk by chunk, dictionary-encoded to save memory."""

    def __init__(self, features: Sequence[str]) -> None:
        self._features, self._separator, self._is_json = features, ",", False
        self._codes = [array("i") for _ in features]
        self._texts: list[dict[str, int]] = [{} for _ in features]

    def add(self, chunk: Chunk) -> None:
        self._separator, self._is_json = chunk.separator, chunk.is_json
        for name, codes, known in zip(self._features, self._codes, self._texts, strict=True):
            column = Coded.of(chunk.columns[FEATURE + name])
            if chunk.headers[FEATURE + name].startswith(FEATURE) and not chunk.is_json:
                column = column.rewritten(cells.unguard)
            own = np.array([known.setdefault(text, len(known)) for text in column.texts], np.intc)
            codes.frombytes(own[column.codes].tobytes())

    def finish(self, source: Path | str) -> Contexts:
        shape = len(self._features), len(self._codes[0])
        contexts = Contexts(np.empty(shape, np.intp), np.empty(shape), [])
        for at, (name, texts) in enumerate(zip(self._features, self._texts, strict=True)):
            try:
                values = self._values(list(texts))
            except ValueError as error:
                raise bad_file(source, f"column `{name}`: {error}.") from None
            if all(value is None for value in values):
                raise bad_file(source, f"no row has a value for `{name}`.")
            column = Contexts.of([(value,) for value in values], 1)[np.asarray(self._codes[at], np.intp)]
            contexts.codes[at], contexts.numbers[at] = column.codes[0], column.numbers[0]
            contexts.texts.extend(column.texts)
        return contexts

    def _values(self, texts: list[str]) -> list[Value]:
        """Parses a column's distinct cells. A CSV column is numeric if at least half of them are numbers."""
        if self._is_json:
            return list(map(msgspec.json.decode, texts))
        filled = [text for text in texts if text.lower() not in cells.BLANKS]
        # `no` and `t` would pass for numbers, but here they are more likely a country and a size.
        forms = {text: unicodedata.normalize("NFKC", text) for text in filled if not text.isalpha()}
        numeric = {text: form for text, form in forms.items() if cells.is_number(form)}
        if not numeric or 2 * len(numeric) < len(filled):
            return [_BOOLEANS.get(text.lower(), names.plainly(text) or None) for text in texts]
        mark = cells.decimal_mark(numeric.values())
        values: dict[str, Value] = {text: text for text in filled}
        for text, form in numeric.items():
            try:
                values[text] = cells.number(form, self._separator, mark)
            except ValueError as error:
                raise ValueError(f"{text[:60]!r} {error}") from None
        return [values.get(text) for text in texts]


class Classified(NamedTuple):
    features: list[str]
    contexts: Contexts
    names: list[str]  # of the classes
    classes: Ints  # each row's position in `names`


def read_classified(file: TextFile, class_column: str, features: Sequence[str] = ()) -> Classified:
    """Reads a classification data set from CSV. By default every column but the class is a feature."""
    accepted = {"class": [[class_column]], **feature_headers(features)}
    with open_lines(file) as lines:
        table = Table(file.path, lines, Wanted(list(accepted), headers=accepted))
        if not features:
            features = [cell.strip() for cell in table.header if key(cell) not in ("", key(class_column))]
            accepted = {"class": [[class_column]], **{FEATURE + name: [[name]] for name in features}}
        places = Wanted(list(accepted), headers=accepted).places(file.path, table.header)
        if not 1 <= len(features) <= MAX_FEATURES:
            complaint = (
                f"it has {len(features)} columns besides the class, and a model takes 1 to {MAX_FEATURES}."
            )
            raise bad_file(file.path, complaint + " Pick some with --features." * bool(features))
        columns, spellings, classes = FeatureColumns(features), names.Spellings(), array("i")
        positions: dict[str, int] = {}
        for chunk in table.chunks(places):
            for name in chunk.names("class", spellings):
                classes.append(positions.setdefault(name, len(positions)))
            if len(positions) > MAX_CONTEXT_VARIANTS:
                complaint = f"column `{class_column}` holds more than {MAX_CONTEXT_VARIANTS} classes."
                raise bad_file(file.path, complaint)
            columns.add(chunk)
    if len(positions) < 2:
        raise bad_file(file.path, f"column `{class_column}` needs at least two classes.")
    return Classified(
        list(features), columns.finish(file.path), list(positions), np.asarray(classes, np.intp)
    )
