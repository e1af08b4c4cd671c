"""Whether a report's `rate` is free of bias and its `interval` covers, under ramps and in small segments.

Name some of the parts to run only those; all take a few minutes.

Usage: python -m benchmarks.rates [PART...]
"""

import sys

import numpy as np

from tests.support.splits import Phase, Played

RUNS = 1000
TRIPLED, RAISED = (3, 3), (1.3, 1.3)
FLIP = [Phase(8000, (9, 1)), Phase(8000, (1, 9), TRIPLED)]


def show(label, played):
    chances = played.chances_best()[:, -1]
    line = f"{label}: ratio of rates {played.ratio():.3f} of the truth, interval {played.covers().min():.1%}"
    line += (
        f"; the last is ahead in {(chances > 0.5).mean():.1%}, at over 95% in {(chances > 0.95).mean():.1%}"
    )
    print(line, flush=True)


def ramps():
    close, equal = [0.022, 0.02], [0.05, 0.05]
    show("9:1, then 1:9 as the rates triple", Played(close, FLIP, RUNS))
    show("the same with amounts", Played(close, FLIP, RUNS, amounts=True))
    show("the same in two segments", Played([close, [0.044, 0.04]], FLIP, RUNS, (0.7, 0.3)))
    cases = {
        "9:1, then 1:9, steady": [Phase(8000, (9, 1)), Phase(8000, (1, 9))],
        "95/5, then 50/50, rising": [Phase(30_000, (95, 5), (0.6, 1.1)), Phase(30_000, (1, 1), (1.1, 1.6))],
        "1%, 5%, 20%, 50%, each 20% up": [
            Phase(10_000, (100 - share, share), (1.2**step, 1.2**step))
            for step, share in enumerate((1, 5, 20, 50))
        ],
        "enabled as the rates rise 30%": [Phase(8000, (1, 0)), Phase(8000, (1, 1), RAISED)],
        "9:1, then the default policy as they do": [Phase(8000, (9, 1)), Phase(8000, None, RAISED)],
        "the default policy, then 1:9 as they do": [Phase(8000), Phase(8000, (1, 9), RAISED)],
    }
    for label, phases in cases.items():
        show(f"equal variants, {label}", Played(equal, phases, RUNS))


def segments():
    """The second segment has 4% of the trials."""
    cases = {
        "its winner differs": [[0.1, 0.05], [0.05, 0.1]],
        "it is like the rest": [[0.1, 0.05], [0.1, 0.05]],
        "its rates are ten times the rest's": [[0.02, 0.015], [0.15, 0.2]],
    }
    for label, rates in cases.items():
        for trials in (5000, 20_000):
            for policy, weights in (("uniform", (1, 1)), ("default", None)):
                played = Played(rates, [Phase(trials, weights)], RUNS, (0.96, 0.04))
                small, overall = (np.round(100 * played.covers(each), 1) for each in (1, None))
                means = np.round(100 * played.estimate(1).rates.mean(0), 1)
                line = f"{label}, {trials:,} trials, {policy}: rates {means}%, intervals {small}%"
                print(f"{line}, overall {overall}%", flush=True)


PARTS = {part.__name__: part for part in (ramps, segments)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"No part is named {unknown.pop()}. The parts are {', '.join(PARTS)}.")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
