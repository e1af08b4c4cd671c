"""Reads results with a row per user, Whicharm's own exports among them."""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from whicharm.inference.fixed_horizon import Sample
from whicharm.learners.context.observations import Contexts
from whicharm.offline.files import cells, names, trial_rows
from whicharm.offline.files.coded import Coded
from whicharm.offline.files.features import FeatureColumns
from whicharm.offline.files.results.event_means import EventTotals
from whicharm.offline.files.results.outcomes import AMOUNTS, BINARY, OneMetric, PastTest, UserOutcomes, scales
from whicharm.offline.files.results.roles import is_among
from whicharm.offline.files.results.source import ResultsFile, Source
from whicharm.offline.files.results.trials import Trials
from whicharm.offline.files.results.users import NO_USER, Groups, MergedRows, UserRows
from whicharm.offline.files.table import Chunk
from whicharm.offline.files.trial_rows import MAX_VARIANTS, REPEATED_DECISIONS
from whicharm.policies import Floats
from whicharm.problems import bad_file

_PLACEHOLDERS = cells.BLANKS | {"undefined", "(not set)"}
# Kept rows are added up this many at a time, which bounds the temporary arrays.
_ROWS_AT_ONCE = 500_000


def read(sources: Sequence[Source], file: ResultsFile) -> dict[str, PastTest]:
    headers, rewards, metric = sources[0].headers, UserOutcomes(file), OneMetric()
    if "matured" in headers and file.success is not None:
        raise bad_file(file.name, "it is an export, whose outcomes are numbers. Leave out --success.")
    if len({"events" in source.places for source in sources}) > 1:
        raise bad_file(file.name, "only some are exports of a mean for each event. Give one kind at a time.")
    if "events" in headers and file.missing_reward is not None:
        complaint = "it holds a mean for each event, to which a trial with no event adds nothing."
        raise bad_file(file.name, f"{complaint} Leave out --missing-reward.")
    tally = _UserTotals(headers, rewards, file, _have_local_ids(sources))
    chunks = (chunk for source in sources for chunk in source.chunks({"label": 0}))
    for chunk in map(trial_rows.without_totals, trial_rows.of_one_export(chunks, "user")):
        metric.check(chunk)
        tally.add(chunk)
    experiments = tally.finish()
    rewards.check(file.name)
    repeats = sum(each.repeated_users or 0 for each in experiments.values())
    if "matured" in headers and repeats:
        raise bad_file(file.name, f"decision ids repeat, {repeats:,} of them. {REPEATED_DECISIONS}.")
    if not experiments and (waiting := tally.unmatured.total()):
        raise trial_rows.none_matured(file.name, waiting)
    # A bare `id` that never repeats may be the event's.
    has_users = repeats or "user" in file.columns or not is_among(headers.get("user", "id"), ["id"])
    if rewards.exposure and not has_users:
        complaint = f"its rows seem to be events, such as {rewards.exposure!r}, and a user may have several."
        raise bad_file(file.name, f"{complaint} Name the column of the user's id with --user-column.")
    return experiments


def _have_local_ids(sources: Sequence[Source]) -> bool:
    """Returns whether every file holds one variant and starts its user ids at 0 or 1, so ids may clash."""
    return all(
        source.variant
        and "user" in source.places
        and source.table.sample[source.places["user"]][0] in ("0", "1")
        for source in sources
    )


class _UserTotals:
    """Adds up users' rows into a `Sample` for each variant of each experiment.

    With `ids_are_local`, the same id in two variants means two users.
    """

    def __init__(
        self, headers: dict[str, str], rewards: UserOutcomes, file: ResultsFile, ids_are_local: bool
    ) -> None:
        self._headers, self._rewards, self._file, self._ids_are_local = headers, rewards, file, ids_are_local
        self._name = file.experiment
        self._attributes = FeatureColumns(file.attributes) if file.attributes else None
        self._events = array("d")  # of each kept row, if there are attributes
        self._groups: dict[tuple[str, str], int] = {}
        self._experiments, self._variants = names.Spellings(), names.Spellings()
        self._samples, self._users = [Sample()] * MAX_VARIANTS, UserRows()
        self._event_totals = EventTotals() if "events" in headers else None
        self._scales, self._greatest = np.zeros((2, MAX_VARIANTS))
        self._least = np.ones(MAX_VARIANTS)  # each group's least logged probability; `_greatest` likewise
        self.unmatured: Counter[str] = Counter()

    def add(self, chunk: Chunk) -> None:
        if trial_rows.is_export(chunk):
            self.unmatured.update(dict(chunk.experiments(self._name).counts()))
            chunk = trial_rows.matured(chunk)
            self.unmatured.subtract(dict(chunk.experiments(self._name).counts()))
        if "user" in chunk.columns:
            chunk = chunk.only(~cells.among(chunk.columns["user"], names.TOTAL_LABELS))
        experiments = chunk.experiments(self._name, self._experiments)
        groups = self._numbered(chunk, experiments)
        if self._event_totals:
            rewards = self._add_events(self._event_totals, chunk, groups)
        else:
            rewards = self._rewards.read(chunk)
            np.maximum.at(self._scales, groups, scales(rewards))
        if "probability" in chunk.columns:
            probabilities = chunk.numbers("probability", cells.probability)
            np.minimum.at(self._least, groups, probabilities)
            np.maximum.at(self._greatest, groups, probabilities)
        users = self._hashed_users(chunk, experiments)
        is_kept = (users != NO_USER) | bool(self._attributes)
        self._users.add(users[is_kept], groups[is_kept], rewards[is_kept])
        self._count(groups[~is_kept], rewards[~is_kept])
        if self._attributes:
            self._attributes.add(chunk)

    def finish(self) -> dict[str, PastTest]:
        groups: dict[str, dict[str, int]] = {}
        for (experiment, variant), number in self._groups.items():
            groups.setdefault(experiment, {})[variant] = number
        rows = self._users.merged()
        unnamed_rows = np.bincount(rows.groups[rows.is_unnamed], minlength=MAX_VARIANTS)
        for numbers in groups.values():
            # Drop a row of totals. A real variant that is named `Total` has more than one row.
            for total in [name for name in numbers if names.is_total(name)]:
                if self._samples[numbers[total]].trials + unnamed_rows[numbers[total]] == 1:
                    del numbers[total]
            self._scales[list(numbers.values())] = self._scales[list(numbers.values())].max(initial=BINARY)
        self._count_kept(rows)
        contexts = self._attributes.finish(self._file.name) if self._attributes and groups else None
        repeated, crossed = (
            np.bincount(each, minlength=MAX_VARIANTS) for each in (rows.repeated, rows.crossed)
        )
        experiments = {}
        for experiment, numbers in groups.items():
            if not numbers:
                continue
            outcomes = experiments[experiment] = PastTest("row_per_user", self._headers)
            outcomes.failures = list(self._rewards.failures)
            # Rows come in random order, so the control is guessed from the names.
            for variant in names.control_first(numbers):
                number = numbers[variant]
                outcomes.variants[variant], outcomes.scale = self._samples[number], int(self._scales[number])
                if self._event_totals:
                    outcomes.event_means[variant] = self._event_totals.mean(number)
                if "probability" in self._headers:
                    outcomes.probabilities[variant] = self._least.item(number), self._greatest.item(number)
            if "user" in self._headers:
                outcomes.repeated_users = int(repeated[list(numbers.values())].sum())
                outcomes.crossed_users = int(crossed[list(numbers.values())].sum())
            outcomes.unmatured_rows = self.unmatured[experiment]
            if contexts is not None:
                outcomes.trials = self._trials(rows, contexts, [numbers[each] for each in outcomes.variants])
        return experiments

    def _trials(self, rows: MergedRows, contexts: Contexts, groups: list[int]) -> Trials:
        """Returns the trials of these groups, which are one experiment's variants."""
        positions = np.full(MAX_VARIANTS, -1)
        positions[groups] = np.arange(len(groups))
        own = np.flatnonzero(rows.is_trial & (positions[rows.groups] >= 0))
        events = np.asarray(self._events)[own] if self._event_totals else None
        attributes = list(self._file.attributes)
        return Trials(positions[rows.groups[own]], rows.rewards[own], events, attributes, contexts[own])

    def _add_events(self, totals: EventTotals, chunk: Chunk, groups: Groups) -> Floats:
        """Adds trials under a mean for each event, and returns the sum of each one's events."""
        events = chunk.numbers("events", cells.count)
        has_event = events > 0
        has_reward = ~cells.among(chunk.columns["reward"], cells.BLANKS)
        if (is_odd := has_event != has_reward).any():
            complaint = "does not fit the row: in a mean, a trial has a value just if it has an event"
            raise chunk.bad_cell(int(is_odd.argmax()), "events", complaint)
        values = self._rewards.read(chunk.only(has_event))
        totals.add(groups[has_event], values, events[has_event])
        np.maximum.at(self._scales, groups[has_event], np.maximum(scales(values), AMOUNTS))
        if self._attributes:
            self._events.frombytes(events.tobytes())
        sums = np.zeros(len(events))
        sums[has_event] = values * events[has_event]
        return sums

    def _numbered(self, chunk: Chunk, experiments: Coded) -> Groups:
        # An export has no typos, and may hold both `A` and `a`.
        if is_export := trial_rows.is_export(chunk):
            variants = Coded.of(chunk.texts("variant")).rewritten(cells.unguard)
        else:
            variants = chunk.coded_names("variant")
        pairs = experiments.codes * len(variants.texts) + variants.codes
        # NumPy sorts small integers in linear time.
        _, firsts, pair_of = np.unique(pairs.astype(np.min_scalar_type(pairs.max(initial=0))), True, True)
        numbers = np.zeros(len(firsts), np.uint16)
        for position in np.sort(firsts).tolist():
            key = experiments.texts[experiments.codes[position]], variants.texts[variants.codes[position]]
            if key not in self._groups:
                if not is_export and (complaint := self._variants.complaint(key[1], within=key[0])):
                    raise chunk.bad_cell(position, "variant", complaint)
                if len(self._groups) == MAX_VARIANTS:
                    complaint = f"holds more than {MAX_VARIANTS:,} variants"
                    raise bad_file(chunk.path, f"column `{chunk.headers['variant']}` {complaint}.")
            numbers[pair_of[position]] = self._groups.setdefault(key, len(self._groups))
        return numbers[pair_of]

    def _hashed_users(self, chunk: Chunk, experiments: Coded) -> NDArray[np.int64]:
        if "user" not in chunk.columns:
            return np.full(len(chunk.rows), NO_USER, np.int64)
        ids = chunk.columns["user"]
        # One person may be in several experiments. The factors keep the terms from changing places.
        users = trial_rows.hashes(ids) + 3 * trial_rows.hashes(experiments.texts)[experiments.codes]
        if self._ids_are_local:
            users += 5 * trial_rows.hashes(chunk.columns["variant"])
        return np.where(cells.among(ids, _PLACEHOLDERS), NO_USER, users)

    def _count_kept(self, rows: MergedRows) -> None:
        for start in range(0, len(rows.groups), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            groups, rewards, is_trial = rows.groups[part], rows.rewards[part], rows.is_trial[part]
            # A user is a success if any of their rows is.
            np.minimum(rewards, 1, out=rewards, where=(self._scales == BINARY)[groups])
            self._count(groups[is_trial], rewards[is_trial])

    def _count(self, groups: Groups, rewards: Floats) -> None:
        order = np.argsort(groups, kind="stable")
        numbers = np.flatnonzero(counts := np.bincount(groups))
        parts = np.split(rewards[order], counts[numbers].cumsum())[:-1]
        for number, own in zip(numbers.tolist(), parts, strict=True):
            self._samples[number] = self._samples[number].merged(Sample.of(own))
