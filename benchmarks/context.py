"""The context model's regret, beside no context and Vowpal Wabbit. About 25 minutes.

FOLDER holds shuttle.csv and letter.csv, each with a column `class`. Vowpal Wabbit is no dependency of
Whicharm: `pip install vowpalwabbit` to run it here.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.observations import NUMBER
from whicharm.offline.files.features import read_classified
from whicharm.offline.files.table import TextFile
from whicharm.offline.simulation.audiences import of_classes, shop
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.study import compare_with_features, gains_without_features
from whicharm.policies import Policy

CONFIG = LearnerConfig(Policy("tuned_thompson"))
# Runs without context cost little, and many of them keep their error out of the ratios.
BLIND_RUNS = 1000
PEER_SETTINGS = (
    "",
    "--squarecb",
    "--squarecb --gamma_scale 30 -l 0.05",
    "--squarecb --gamma_scale 100",
    "--squarecb --gamma_scale 1000",
)


class Row(NamedTuple):
    case: str
    runs: int
    of_no_context: float | None = None  # the targets
    of_peer: float | None = None
    at_most: float | None = None
    conditions: tuple = ()


ROWS = {
    "useless": Row("useless", 200, 1.25),
    "base": Row("base", 200, 1.25),
    "category": Row("category", 100, 0.6, 0.6),
    "number": Row("number", 100, 0.6, 0.6),
    "junk": Row("junk", 100, 0.6, 0.6),
    "shuttle": Row("shuttle.csv", 5, at_most=450),
    "letter": Row("letter.csv", 5, at_most=4800),
    "step": Row("category", 30, 0.7, conditions=(("drift", "step"),)),
    "delayed": Row("category", 30, 0.7, conditions=(("delay", 0.1),)),
    "revenue": Row("category", 30, conditions=(("orders", np.full(4, 0.1)),)),
}


def peer_lines(contexts):
    """Returns each context in Vowpal Wabbit's format. Numbers are standardised, to its advantage."""
    columns = []
    for at, (codes, numbers, texts) in enumerate(
        zip(contexts.codes, contexts.numbers, contexts.texts, strict=True)
    ):
        if (codes == NUMBER).any():
            numbers = (numbers - np.nanmean(numbers)) / (np.nanstd(numbers) or 1)
        names = ["missing", "", *texts]
        cells = zip(codes.tolist(), numbers.tolist(), strict=True)
        columns.append(
            [f"f{at}:{number:.4f}" if code == NUMBER else f"f{at}={names[code]}" for code, number in cells]
        )
    return ["shared |U " + " ".join(cells) for cells in zip(*columns, strict=True)]


def peer_regret(audience, decisions, setting, rng):
    """Plays one run of Vowpal Wabbit, which learns after every decision."""
    from vowpalwabbit import Workspace

    contexts, chances = audience.draw(decisions, rng)
    peer = Workspace(f"--cb_explore_adf -q UA --quiet {setting}")
    actions = [f"|A variant{at}" for at in range(chances.shape[1])]
    regret = 0.0
    for line, own, (pick, luck) in zip(
        peer_lines(contexts), chances, rng.random((decisions, 2)), strict=True
    ):
        shares = peer.predict([line, *actions])
        variant = min(int(np.cumsum(shares).searchsorted(pick)), len(actions) - 1)
        labelled = actions.copy()
        labelled[variant] = f"0:{-int(luck < own[variant])}:{shares[variant]} {actions[variant]}"
        peer.learn([line, *labelled])
        regret += own.max() - own[variant]
    peer.finish()
    return regret


def with_error(regrets):
    error = np.std(regrets, ddof=1) / len(regrets) ** 0.5 if len(regrets) > 1 else np.nan
    return f"{np.mean(regrets):,.1f} ± {error:.1f}"


def judged(figure, target, style=".2f"):
    verdict = "" if target is None else f" (at most {target:g}: {'met' if figure <= target else 'MISSED'})"
    return f"{figure:{style}}{verdict}"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", type=click.Choice(list(ROWS)), multiple=True)
@click.option("--peer-runs", type=click.IntRange(0), default=30, help="Of each setting; 0 leaves it out.")
@click.option("--seed", default=0)
def main(folder, only, peer_runs, seed):
    if peer_runs and not find_spec("vowpalwabbit"):
        raise click.UsageError("Install vowpalwabbit, or give --peer-runs 0.")
    for name in only or ROWS:
        row = ROWS[name]
        if row.case.endswith(".csv"):
            audience, decisions = of_classes(read_classified(TextFile(folder / row.case), "class")), 10_000
        else:
            audience, decisions = shop(row.case), 50_000
        scenario = Scenario(np.empty(0), decisions, **dict(row.conditions))
        summary = compare_with_features(audience, scenario, CONFIG, {}, row.runs, seed)
        ours, blind_runs = summary.regret, BLIND_RUNS if row.at_most is None else row.runs
        gains = gains_without_features(audience, scenario, CONFIG, blind_runs, np.random.default_rng(seed))
        blind = summary.even_split_regret - gains
        print(f"{name}, {row.runs} runs: {judged(ours.mean, row.at_most, ',.1f')} ± {ours.se:.1f}")
        print(
            f"  no context: {with_error(blind)}; ratio {judged(ours.mean / blind.mean(), row.of_no_context)}"
        )
        if peer_runs and row.of_peer:
            means = []
            for setting in PEER_SETTINGS:
                rngs = (np.random.default_rng([seed, run]) for run in range(peer_runs))
                regrets = [peer_regret(audience, decisions, setting, rng) for rng in rngs]
                means.append(np.mean(regrets))
                print(f"  Vowpal Wabbit {setting or 'by default'}: {with_error(regrets)}")
            print(f"  ratio to its best: {judged(ours.mean / min(means), row.of_peer)}")


if __name__ == "__main__":
    main()
