"""What has happened since an experiment's cohorts were last stored. Noting is cheap; folding is not."""

import struct

import numpy as np

from whicharm.analysis import delay
from whicharm.analysis.cohorts import EXCESS, SQUARES, TRIALS, Cohorts

# When the trial was decided, its segment and variant; trials, excess and squares; a reward's delay; its kind.
NOTE = struct.Struct("<8d")
OF_TRIALS, COUNTED, LATE, SILENT = -1, 0, 1, 2  # a silent reward says nothing about delays


def fold(cohorts: Cohorts, notes: bytes, now_ms: int) -> None:
    if not notes:
        return
    times_ms, segments, variants, trials, excess, squares, delays_ms, kinds = (
        np.frombuffer(notes, "<f8").reshape(-1, 8).T
    )
    cohorts.open(times_ms[kinds == OF_TRIALS], now_ms)
    if len(cohorts.starts_ms):
        places = cohorts.index_of(times_ms)
        for row, amounts in ((TRIALS, trials), (EXCESS, excess), (SQUARES, squares)):
            np.add.at(cohorts.sums[:, row], (places, segments.astype(int), variants.astype(int)), amounts)
    telling = (kinds == COUNTED) | (kinds == LATE)
    np.add.at(cohorts.delays, (kinds[telling].astype(int), delay.bucket_of(delays_ms[telling])), 1)
    cohorts.merge(now_ms)
