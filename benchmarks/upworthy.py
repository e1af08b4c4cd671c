"""The default policy's regret as a multiple of `thompson`'s, on a file of real tests. A few minutes.

Every other test, from the first on, is the half to tune on. The rest are held out to check the tuning.
FILE has the columns `experiment`, `variant`, `trials` and `successes`.
"""

from pathlib import Path

import click
import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.offline.files.rates import read_experiments
from whicharm.offline.files.results.reader import ResultsFile
from whicharm.offline.files.table import TextFile
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Runs, curve_decisions, simulate
from whicharm.offline.simulation.study import by_size
from whicharm.policies import Policy

HORIZONS = (20_000, 200_000)
TARGETS = {"mean": 0.88, "95th": 1.05, "99th": 1.45}


def regrets(experiments, policy, runs, seed):
    """Shaped (runs, horizons). The policies know no horizon: one run serves both."""
    rng, longest = np.random.default_rng(seed), max(HORIZONS)
    scenarios = by_size(experiments, Scenario(np.empty(0), longest))
    played = Runs.joined(
        [simulate(each, LearnerConfig(Policy(policy)), runs, rng, analyse=False) for each in scenarios]
    )
    return played.curve[:, np.isin(curve_decisions(longest), HORIZONS)]


def figures(regret):
    return np.array([regret.mean(), *np.quantile(regret, [0.95, 0.99])])


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--runs", type=click.IntRange(1), default=10, help="Of each test.")
@click.option("--seed", type=click.IntRange(0), default=0)
def main(file, runs, seed):
    experiments = read_experiments(ResultsFile(TextFile(file)))
    if len(experiments) < 2:
        raise click.BadParameter("needs two tests or more, one for each half.", param_hint="FILE")
    parts = {
        name: np.array([regrets(half, policy, runs, seed) for policy in ("tuned_thompson", "thompson")])
        for name, half in (("tuning", experiments[::2]), ("held out", experiments[1::2]))
    }
    parts["all"] = np.concatenate(list(parts.values()), axis=1)
    print(f"{len(experiments):,} tests, {runs} runs each: tuned_thompson / thompson = ratio")
    print(
        f"{'tests':<10}{'decisions':>9}",
        *(f"{f'{name} (target {top})':>23}" for name, top in TARGETS.items()),
    )
    for name, (tuned, plain) in parts.items():
        for column, horizon in enumerate(HORIZONS):
            pairs = zip(figures(tuned[:, column]), figures(plain[:, column]), strict=True)
            print(
                f"{name:<10}{horizon:>9,}", *(f"{f'{a:.1f} / {b:.1f} = {a / b:.3f}':>23}" for a, b in pairs)
            )


if __name__ == "__main__":
    main()
