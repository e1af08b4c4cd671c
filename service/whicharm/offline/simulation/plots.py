"""Regret curves, as a picture."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np

from whicharm.inference import bounds
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Runs, curve_decisions
from whicharm.policies import Floats

FORMATS = (".png", ".svg", ".pdf")
# Okabe and Ito's palette, which the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")


def plot_regret(
    path: Path, scenarios: list[Scenario], played: Sequence[tuple[str, Runs, Floats | None]]
) -> None:
    """Saves a plot of regret to `path`. `played` holds each policy's name, runs and any proved bound.

    Bounds lie far above the measured regret, so they get a second panel with a log scale.
    """
    from matplotlib.figure import Figure  # here, since Matplotlib is an optional dependency

    decisions = curve_decisions(scenarios[0].decisions)
    guide = scenarios[0].is_textbook and np.mean(
        [bounds.lai_robbins(rates, decisions) for each in scenarios for rates in each.rates], axis=0
    )
    has_theory = np.any(guide) or any(bound is not None and bound.any() for _, _, bound in played)
    figure = Figure(figsize=(11 if has_theory else 7, 5), layout="constrained")
    panels = figure.subplots(1, 2 if has_theory else 1, squeeze=False)[0]
    measured, theory = panels[0], panels[-1]
    for (name, runs, bound), colour in zip(played, cycle(_COLOURS), strict=False):
        low, high = np.quantile(runs.curve, [0.1, 0.9], axis=0)
        measured.fill_between(decisions, low, high, color=colour, alpha=0.15, linewidth=0)
        for axes in panels:
            axes.plot(decisions, runs.curve.mean(0), color=colour, label=name)
        if has_theory and bound is not None:
            theory.plot(decisions, bound, "--", color=colour, label=f"{name}: proved bound")
    if np.any(guide):
        theory.plot(decisions, guide, ":", color="#555555", label="Lai-Robbins rate (a guide, no bound)")
    if has_theory:
        theory.set(title="Beside the theory", yscale="log")
    measured.set(title="Mean regret, and the middle 80% of runs", ylabel="successes lost", ylim=(0, None))
    for axes in panels:
        axes.set(xlabel="decisions", xlim=(0, decisions[-1]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    # Inside a panel, the legend would lie over some curve.
    figure.legend(
        handles=theory.lines,
        loc="outside lower center",
        ncols=4 if has_theory else 3,
        frameon=False,
        fontsize="small",
    )
    figure.savefig(path, dpi=130)
