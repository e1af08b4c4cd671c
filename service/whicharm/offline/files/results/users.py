"""Finds the users who have several rows in a results file, and merges those rows."""

from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whicharm.policies import Bools, Floats

# A group is one variant of one experiment. Arrays hold its number.
Groups = NDArray[np.uint16]
# Stands for the hash of a row that has no user id.
NO_USER = 0
# Users are sorted one partition at a time, so that sorting needs little memory.
_PARTITIONS = 16


class MergedRows(NamedTuple):
    """The rows, in the file's order. A user's first row stands for them all."""

    groups: Groups
    rewards: Floats  # in a user's first row, the sum over all of their rows
    is_trial: Bools  # false for a user's later rows, and for a user who is in several groups
    is_unnamed: Bools  # true for a row with no user id
    repeated: Groups  # the first group of each user who has several rows
    crossed: Groups  # likewise, of each who is in several groups


class UserRows:
    """Keeps each row's user, group and reward in 18 bytes."""

    def __init__(self) -> None:
        self._users, self._groups, self._rewards = array("q"), array("H"), array("d")

    def add(self, users: NDArray[np.int64], groups: Groups, rewards: Floats) -> None:
        self._users.frombytes(users.tobytes())
        self._groups.frombytes(groups.tobytes())
        self._rewards.frombytes(rewards.tobytes())

    def merged(self) -> MergedRows:
        """Merges in place, so call it once. The result does not depend on which hash a user has."""
        users, groups, rewards = map(np.asarray, (self._users, self._groups, self._rewards))
        is_trial, repeated, crossed = np.ones(len(users), bool), [groups[:0]], [groups[:0]]
        partitions = users.astype(np.uint8)
        partitions &= _PARTITIONS - 1
        partitions[is_unnamed := users == NO_USER] = _PARTITIONS
        for partition in range(_PARTITIONS):
            rows = np.flatnonzero(partitions == partition)
            if np.diff(np.sort(users[rows])).all():
                continue
            _, firsts, user_of, counts = np.unique(users[rows], True, True, True)
            firsts = rows[firsts]
            is_crossed = np.bincount(user_of, groups[firsts][user_of] != groups[rows]) > 0
            rewards[firsts] = np.bincount(user_of, rewards[rows])
            is_trial[rows] = False
            is_trial[firsts] = ~is_crossed
            repeated.append(groups[firsts[counts > 1]])
            crossed.append(groups[firsts[is_crossed]])
        return MergedRows(
            groups, rewards, is_trial, is_unnamed, np.concatenate(repeated), np.concatenate(crossed)
        )
