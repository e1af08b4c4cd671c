"""Reads results with a row per user, Whicharm's own exports among them."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from whicharm.inference.fixed_horizon import Sample
from whicharm.offline.files import cells, names, trial_rows
from whicharm.offline.files.results.event_means import EventTotals
from whicharm.offline.files.results.outcomes import AMOUNTS, BINARY, OneMetric, PastTest, UserOutcomes, scales
from whicharm.offline.files.results.roles import is_among
from whicharm.offline.files.results.source import ResultsFile, Source
from whicharm.offline.files.table import Chunk
from whicharm.offline.files.trial_rows import MAX_VARIANTS, REPEATED_DECISIONS
from whicharm.policies import Floats
from whicharm.problems import bad_file

# A group is one variant of one experiment. Arrays hold its number.
_Groups = NDArray[np.uint16]
# Users are sorted one partition at a time, so that sorting needs little memory.
_PARTITIONS = 32
_NO_USER = cells.BLANKS | {"undefined", "(not set)"}


def read(sources: Sequence[Source], file: ResultsFile) -> dict[str, PastTest]:
    headers, rewards, metric = sources[0].headers, UserOutcomes(file), OneMetric()
    if "matured" in headers and file.success is not None:
        raise bad_file(file.name, "it is an export, whose outcomes are numbers. Leave out --success.")
    if len({"events" in source.places for source in sources}) > 1:
        raise bad_file(file.name, "only some are exports of a mean for each event. Give one kind at a time.")
    if "events" in headers and file.missing_reward is not None:
        complaint = "it holds a mean for each event, to which a trial with no event adds nothing."
        raise bad_file(file.name, f"{complaint} Leave out --missing-reward.")
    tally = _UserTotals(headers, rewards, file.experiment, _have_local_ids(sources))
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


class _Users:
    """Stores rows that have a user id compactly, so that each user's rows can be merged at the end."""

    def __init__(self) -> None:
        self._partitions = [(array("Q"), array("H"), array("d")) for _ in range(_PARTITIONS)]

    def add(self, users: NDArray[np.uint64], groups: _Groups, rewards: Floats) -> None:
        partition_of = users % _PARTITIONS
        for number, (own_users, own_groups, own_rewards) in enumerate(self._partitions):
            rows = partition_of == number
            own_users.frombytes(users[rows].tobytes())
            own_groups.frombytes(groups[rows].tobytes())
            own_rewards.frombytes(rewards[rows].tobytes())

    def merged(self) -> Iterator[tuple[_Groups, Floats, NDArray[np.intp], NDArray[np.bool_]]]:
        """Merges each user's rows, and yields four arrays by user, one partition of the users at a time.

        They hold the first row's group, the total reward, the number of rows, and whether the groups differ.
        """
        for users, groups, rewards in self._partitions:
            if not users:
                continue
            _, first, user_of, rows = np.unique(users, True, True, True)
            own = np.asarray(groups)[first]
            crossed = np.bincount(user_of, own[user_of] != np.asarray(groups)) > 0
            yield own, np.bincount(user_of, rewards).astype(float), rows, crossed


class _UserTotals:
    """Adds up users' rows into a `Sample` for each variant of each experiment.

    `name` is the default experiment. With `ids_are_local`, the same id in two variants means two users.
    """

    def __init__(
        self, headers: dict[str, str], rewards: UserOutcomes, name: str, ids_are_local: bool
    ) -> None:
        self._headers, self._rewards, self._name, self._ids_are_local = headers, rewards, name, ids_are_local
        self._groups: dict[tuple[str, str], int] = {}
        self._experiments, self._variants = names.Spellings(), names.Spellings()
        self._samples, self._users = [Sample()] * MAX_VARIANTS, _Users()
        self._event_totals = EventTotals() if "events" in headers else None
        self._scales, self._greatest = np.zeros((2, MAX_VARIANTS))
        self._least = np.ones(MAX_VARIANTS)  # each group's least logged probability; `_greatest` likewise
        self.unmatured: Counter[str] = Counter()

    def add(self, chunk: Chunk) -> None:
        if trial_rows.is_export(chunk):
            self.unmatured.update(chunk.experiments(self._name))
            chunk = trial_rows.matured(chunk)
            self.unmatured.subtract(chunk.experiments(self._name))
        ids = [text.lower() for text in chunk.columns.get("user", [])]
        if not names.TOTAL_LABELS.isdisjoint(ids):
            chunk = chunk.only([text not in names.TOTAL_LABELS for text in ids])
            ids = [text for text in ids if text not in names.TOTAL_LABELS]
        experiments = chunk.experiments(self._name, self._experiments)
        groups = self._numbered(chunk, experiments)
        if self._event_totals:
            self._add_events(self._event_totals, chunk, groups)
        rewards = np.zeros(len(groups)) if self._event_totals else self._rewards.read(chunk)
        np.maximum.at(self._scales, groups, scales(rewards))
        if "probability" in chunk.columns:
            probabilities = chunk.numbers("probability", cells.probability)
            np.minimum.at(self._least, groups, probabilities)
            np.maximum.at(self._greatest, groups, probabilities)
        known = np.zeros(len(groups), bool)
        if ids:
            known[:] = [text not in _NO_USER for text in ids]
            users = chunk.columns["user"]
            if "experiment" in chunk.columns:  # One person may be in several.
                users = list(map("\0".join, zip(experiments, users, strict=True)))
            if self._ids_are_local:
                users = list(map("\0".join, zip(chunk.columns["variant"], users, strict=True)))
            users = list(compress(users, known.tolist()))
            self._users.add(trial_rows.fingerprints(users), groups[known], rewards[known])
        self._count(groups[~known], rewards[~known])

    def finish(self) -> dict[str, PastTest]:
        groups: dict[str, dict[str, int]] = {}
        for (experiment, variant), number in self._groups.items():
            groups.setdefault(experiment, {})[variant] = number
        for numbers in groups.values():
            # Drop a row of totals. A real variant that is named `Total` has more than one row.
            for total in [name for name in numbers if names.is_total(name)]:
                if self._samples[numbers[total]].trials == 1:
                    del numbers[total]
            self._scales[list(numbers.values())] = self._scales[list(numbers.values())].max(initial=BINARY)
        repeated, crossed = np.zeros((2, MAX_VARIANTS), int)
        for own, rewards, rows, is_crossed in self._users.merged():
            repeated += np.bincount(own[rows > 1], minlength=MAX_VARIANTS)
            crossed += np.bincount(own[is_crossed], minlength=MAX_VARIANTS)
            rewards = np.where(self._scales[own] == BINARY, rewards > 0, rewards)
            self._count(own[~is_crossed], rewards[~is_crossed])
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
        return experiments

    def _add_events(self, totals: EventTotals, chunk: Chunk, groups: _Groups) -> None:
        events = chunk.numbers("events", cells.count)
        has_event = events > 0
        has_reward = np.array([text.lower() not in cells.BLANKS for text in chunk.columns["reward"]], bool)
        if (is_odd := has_event != has_reward).any():
            complaint = "does not fit the row: in a mean, a trial has a value just if it has an event"
            raise chunk.bad_cell(int(is_odd.argmax()), "events", complaint)
        values = self._rewards.read(chunk.only(has_event.tolist()))
        totals.add(groups[has_event], values, events[has_event])
        np.maximum.at(self._scales, groups[has_event], np.maximum(scales(values), AMOUNTS))

    def _numbered(self, chunk: Chunk, experiments: list[str]) -> _Groups:
        # An export has no typos, and may hold both `A` and `a`.
        is_export = trial_rows.is_export(chunk)
        variants = cells.unguard_all(chunk.texts("variant")) if is_export else chunk.names("variant")
        keys = list(zip(experiments, variants, strict=True))
        for key in dict.fromkeys(keys):
            if key in self._groups:
                continue
            if not is_export and (complaint := self._variants.complaint(key[1], within=key[0])):
                raise chunk.bad_cell(keys.index(key), "variant", complaint)
            if len(self._groups) == MAX_VARIANTS:
                header = chunk.headers["variant"]
                raise bad_file(chunk.path, f"column `{header}` holds more than {MAX_VARIANTS:,} variants.")
            self._groups[key] = len(self._groups)
        return np.array([self._groups[key] for key in keys], np.uint16)

    def _count(self, groups: _Groups, rewards: Floats) -> None:
        order = np.argsort(groups, kind="stable")
        numbers, starts = np.unique(groups[order], return_index=True)
        for number, own in zip(numbers.tolist(), np.split(rewards[order], starts)[1:], strict=True):
            self._samples[number] = self._samples[number].merged(Sample.of(own))
