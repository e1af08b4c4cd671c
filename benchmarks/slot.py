"""What a slot earns whose variants come and go, under the serving code with its defaults.

Each figure is the gain over an even split, as a share of the gain from serving each day's best variant.

Usage: python -m benchmarks.slot [years] [others]
"""

import sys

import numpy as np

from tests.support.slots import Slot

YEAR = 365


def years():
    gains, best = Slot().play(3 * YEAR, runs=4)
    for label, days in {"three years": slice(None), "the first 30 days": slice(30)}.items():
        show(label, gains[days], best[days])
    for year in range(3):
        show(f"year {year + 1}", *(each[year * YEAR :][:YEAR] for each in (gains, best)))


def others():
    """Leaves out the first days, in which the first variants are replaced."""
    cases = {
        "200,000 visitors a day": Slot(visitors=200_000),
        "5 live, 1 new a day": Slot(live=5, new=1),
        "the base rate differs by 30% from day to day": Slot(daily_sigma=0.3),
        "any 5 retire, not the oldest": Slot(retires_oldest=False),
        "one never retires": Slot(lasting=1),
    }
    for label, slot in cases.items():
        show(label, *slot.play(20, runs=20)[:, 8:])


def show(label, gains, best):
    shares = gains.sum(0) / best.sum(0)
    error = shares.std(ddof=1) / np.sqrt(len(shares))
    print(f"{label}: {gains.sum() / best.sum():.1%}, standard error {error:.1%}", flush=True)


if __name__ == "__main__":
    for part in (years, others):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
