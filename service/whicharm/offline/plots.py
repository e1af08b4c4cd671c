"""Regret curves, as a picture."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from whicharm.analysis import bounds
from whicharm.offline.simulator import Runs, curve_decisions
from whicharm.offline.summaries import Study
from whicharm.policies import Policy

FORMATS = (".png", ".svg", ".pdf")
# Okabe and Ito's palette, which the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")


def plot_regret(path: Path, study: Study, played: Sequence[tuple[Policy, Runs]]) -> None:
    """Bounds are often far above the curves, so they get a panel with a log scale."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    measured, bounded = figure.subplots(1, 2)
    decisions = curve_decisions(study.decisions)
    for number, (policy, runs) in enumerate(played):
        colour = _COLOURS[number % len(_COLOURS)]
        low, high = np.quantile(runs.curve, [0.1, 0.9], axis=0)
        measured.fill_between(decisions, low, high, color=colour, alpha=0.15, linewidth=0)
        for axes in (measured, bounded):
            axes.plot(decisions, runs.curve.mean(0), color=colour, label=policy.name)
        if (bound := study.bound(policy)) is not None:
            bounded.plot(decisions, bound, "--", color=colour, label=f"{policy.name}: proved bound")
    textbook = study.scenarios[0].is_textbook
    guide = textbook and np.mean(
        [bounds.lai_robbins(rates, decisions) for rates in study.experiments], axis=0
    )
    if np.any(guide):
        bounded.plot(decisions, guide, ":", color="#555555", label="Lai-Robbins rate (a guide, no bound)")
        bounded.set_yscale("log")
    measured.set(title="Mean regret, and the middle 80% of runs", ylabel="successes lost", ylim=(0, None))
    bounded.set(title="Beside the theory")
    for axes in (measured, bounded):
        axes.set(xlabel="decisions", xlim=(0, study.decisions))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=130)
