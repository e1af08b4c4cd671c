"""What the context model costs: a refit on a full window, its size, and a batch of decisions."""

import time
import timeit
from functools import partial

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.learner import ContextLearner
from whicharm.learners.context.learning import MAX_TRIALS, fit, next_fit
from whicharm.learners.context.model import Model
from whicharm.learners.context.observations import Observations
from whicharm.learners.learner import AllocationRequest, Knowledge
from whicharm.offline.simulation.audiences import shop
from whicharm.policies import Policy

BATCH = 10


def plain_rows(contexts):
    """Returns the contexts as lists, which is how the service has them."""
    columns = []
    for codes, numbers, texts in zip(contexts.codes, contexts.numbers, contexts.texts, strict=True):
        names = [None, None, *texts]
        cells = zip(codes.tolist(), numbers.tolist(), strict=True)
        columns.append([names[code] if np.isnan(number) else number for code, number in cells])
    return [list(row) for row in zip(*columns, strict=True)]


def least_seconds(call, repeats):
    return min(timeit.repeat(call, timer=time.process_time, number=1, repeat=repeats))


def main():
    rng = np.random.default_rng(0)
    contexts, chances = shop("category").draw(MAX_TRIALS, rng)
    plain = plain_rows(contexts)
    for count, copies in ((4, 1), (4, 4), (50, 4)):
        rows, variants = [row * copies for row in plain], rng.integers(count, size=MAX_TRIALS)
        rewards = rng.random(MAX_TRIALS) < chances[np.arange(MAX_TRIALS), variants % 4]
        seen = Observations(rows, variants, np.ones(MAX_TRIALS), rewards, variants * 0)
        first, refits = least_seconds(partial(fit, seen, count, len(rows[0]), None), 1), []
        model = fit(seen, count, len(rows[0]), None)
        for trials in (10**6, 10**7):
            model = fit(seen._replace(earlier=trials - MAX_TRIALS), count, len(rows[0]), model)
            later = seen._replace(earlier=next_fit(trials) - MAX_TRIALS)
            refits.append(least_seconds(partial(fit, later, count, len(rows[0]), model), 3))
        stored = model.to_bytes()
        config = LearnerConfig(Policy("tuned_thompson"))
        learner = ContextLearner(config, Knowledge(model=Model.from_bytes(stored)))
        decide = partial(
            learner.allocate, AllocationRequest(np.ones((BATCH, count), bool), contexts=rows[:BATCH])
        )
        print(
            f"{count} variants, {len(rows[0])} features: first fit {first:.2f} s; refit {refits[0]:.2f} s "
            f"at a million trials and {refits[1]:.2f} s at ten; {len(stored) / 1000:,.0f} kB; "
            f"{BATCH} decisions in {least_seconds(decide, 500) * 1e6:.0f} µs"
        )


if __name__ == "__main__":
    main()
