"""`whicharm report`."""

from collections.abc import Sequence

import click
import msgspec

from whicharm.cli.breakdowns import LIFT, print_breakdown
from whicharm.cli.options import json_option, settings_option
from whicharm.cli.output import amount, between, figure, print_json, print_line, print_rows
from whicharm.model.metric import Metric
from whicharm.reports.comparisons import Comparison
from whicharm.reports.gain import Gain
from whicharm.reports.metrics import MetricReport, MetricVariant
from whicharm.reports.proof import Proof
from whicharm.reports.rate_format import rate_format
from whicharm.reports.reader import ExperimentDetail
from whicharm.reports.regret import Regret
from whicharm.reports.report import Report
from whicharm.reports.retention import still_counted_note
from whicharm.reports.variants import VariantReport
from whicharm.runtime.settings import Settings
from whicharm.runtime.wiring import open_reports


@click.command("report")
@click.argument("name")
@json_option
@settings_option
def command(settings: Settings, name: str, as_json: bool) -> None:
    """Show an experiment's rates, lifts, metrics, regret and recommendation.

    \b
    Example:
      whicharm report checkout
    """
    detail = open_reports(settings).detail(name)
    if as_json:
        print_json(msgspec.to_builtins(detail.report) | {"regret": detail.regret})
    else:
        _print(detail)


def _print(detail: ExperimentDetail) -> None:
    experiment, report = detail.experiment, detail.report
    label = ", simulated" if report.simulated else ""
    click.echo(
        f"{report.experiment} ({report.state}{label}) at {report.as_of:%Y-%m-%d %H:%M:%S} UTC\n"
        f"Trials: {report.trials:,}. Late rewards: {report.late_rewards:,}."
        + f" People with two variants: {report.crossed_users:,}."
        * (report.crossed_users > 0)
    )
    if statuses := [f"{count:,} {status}" for status, count in report.reward_statuses.items() if count]:
        click.echo(f"Rewards: {', '.join(statuses)}.")
    if detail.trials_since:
        click.echo(still_counted_note(detail.trials_since, experiment))
    control = experiment.roster.names[experiment.roster.control]
    lifts = (
        "" if experiment.is_duel else " Lifts are over it, and their intervals hold however often you look."
    )
    print_line(f"Control: {control}.{lifts}")
    _print_main_metric(detail, control)
    _print_retired(detail)
    for metric, results, proof in zip(experiment.metrics[1:], report.metrics, detail.proofs[1:], strict=True):
        _print_metric(metric, results, proof, control, experiment.is_lasting)
    if not experiment.metric.is_mean:
        _print_earnings(report, detail.regret)
    print_line(f"Delay: {report.delay.message}")
    for check in report.health:
        if not check.ok and check.message not in report.recommendation.message:
            print_line(f"Warning: {check.message}")
    print_line(f"Recommendation ({report.recommendation.action}): {report.recommendation.message}")


def _print_main_metric(detail: ExperimentDetail, control: str) -> None:
    metric, report, proof = detail.experiment.metric, detail.report, detail.proofs[0]
    style = rate_format(metric, report.variants)

    _print_heading(metric, proof)
    named = [(_name(variant), variant) for variant in report.variants]
    _print_variants("variant", named, metric, style)
    # With a half-life, a proof over the whole run does not say which variant is better now.
    _print_comparisons(
        report.verdict.comparisons, proof if detail.experiment.is_lasting else None, control, style
    )
    named = [(f"{each.name}: {_name(arm)}", arm) for each in report.segments for arm in each.variants]
    _print_variants("segment: variant", named, metric, style)
    print_rows(
        {
            "preference": f"{pair.variant} over {pair.rival}",
            "wins": amount(pair.wins),
            "losses": amount(pair.losses),
            "ties": amount(pair.ties),
            "rate": figure(pair.rate, style),
            "95% interval": between(pair.interval, style),
        }
        for pair in report.preferences
        if pair.is_ahead
    )
    for feature in report.features:
        print_line(f"Feature {feature.name}: {feature.message}")
    for breakdown in report.breakdowns:
        print_breakdown(breakdown, style)


def _print_retired(detail: ExperimentDetail) -> None:
    if not detail.retired:
        return
    summary, style = detail.report.retired, rate_format(detail.experiment.metric, detail.report.variants)
    latest = f" The latest {len(detail.retired)}:" * (len(detail.retired) < summary.variants)
    print_line(f"Retired variants: {summary.variants:,}, with {summary.trials:,} trials.{latest}")
    print_rows(
        {
            "retired": each.name,
            "trials": f"{each.trials:,}",
            "rewarded": f"{each.rewarded:,}",
            "observed": figure(each.observed_rate, style),
            "on": f"{each.retired_at:%Y-%m-%d}",
        }
        for each in detail.retired
    )


def _print_variants(header: str, named: list[tuple[str, VariantReport]], metric: Metric, style: str) -> None:
    """Prints traffic and results in a table each, so that both fit in a terminal."""
    print_rows(
        {
            header: name,
            "trials": amount(variant.trials),
            "pending": amount(variant.pending),
            "P(best)": figure(variant.probability_best, ".1%").replace("100.0%", ">99.9%"),
            "allocation": figure(variant.allocation, ".1%"),
        }
        for name, variant in named
    )
    _print_rates(header, named, metric, style)


def _print_metric(
    metric: Metric, results: MetricReport, proof: Proof, control: str, is_lasting: bool
) -> None:
    style = rate_format(metric, results.variants)
    _print_heading(metric, proof)
    _print_rates("variant", [(each.name, each) for each in results.variants], metric, style)
    has_results = is_lasting and not metric.is_guardrail  # a guardrail has findings of its own
    _print_comparisons(results.comparisons, proof if has_results else None, control, style)
    found = {"Harmed": results.harmed, "Cleared": results.cleared, "Catch retracted": results.retracted}
    for finding, names in found.items():
        if names:
            print_line(f"{finding}: {', '.join(names)}.")


def _print_heading(metric: Metric, proof: Proof) -> None:
    notes = [f"{metric.direction} is better"] + ["a mean for each event"] * metric.is_mean
    if metric.tolerance is not None:
        notes.append(f"a guardrail, with a tolerance of {100 * metric.tolerance:g}%")
    print_line(f"Metric {metric.name} ({'; '.join(notes)}). {proof.reach}".rstrip())
    if proof.adjustment:
        print_line(proof.adjustment)


def _print_rates(
    header: str, named: Sequence[tuple[str, VariantReport | MetricVariant]], metric: Metric, style: str
) -> None:
    has_lifts = any(variant.lift is not None for _, variant in named)
    print_rows(
        {
            header: name,
            "with an event" if metric.is_mean else "rewarded": amount(variant.rewarded),
            "mean" if metric.is_mean else "rate": figure(variant.rate, style),
            "95% interval": between(variant.interval, style),
            **({"lift": figure(variant.lift, LIFT)} if has_lifts else {}),
            **({"lift's interval": between(variant.lift_interval, LIFT)} if has_lifts else {}),
        }
        for name, variant in named
    )


def _print_comparisons(comparisons: list[Comparison], proof: Proof | None, control: str, style: str) -> None:
    """Prints the difference of each pair that has no lift and, given a `proof`, what is proven of each."""
    # The control against the leader only mirrors the leader against the control.
    pairs = {
        f"{pair.variant} against {pair.versus}": pair
        for pair in comparisons
        if pair.interval and pair.variant != control
    }
    print_rows(
        {
            "comparison": name,
            "difference": figure(pair.difference, f"+{style}").replace("%", " pp"),
            "interval": between(pair.interval, f"+{style}").replace("%", " pp"),
        }
        for name, pair in pairs.items()
        if pair.lift is None
    )
    if proof:
        print_rows(
            {"comparison": name, "result": proof.result(pair.variant, pair.versus)}
            for name, pair in pairs.items()
        )


def _print_earnings(report: Report, regret: Regret) -> None:
    if regret.at_most is None:
        print_line(f"Regret: unknown. {regret.reason}")
    else:
        click.echo(
            f"Regret: at most {figure(regret.at_most)}, estimated at {figure(regret.estimate)}. "
            f"An even split's: {figure(regret.even_split)}."
        )
    print_line(f"Gain over an even split: {_gain(report.gain)}")
    if report.personalisation:
        print_line(f"Gain over the best single variant: {_gain(report.personalisation)}")


def _gain(gain: Gain) -> str:
    if gain.interval is None:
        return f"unknown. {gain.reason}"
    return f"{figure(gain.estimate)} ({between(gain.interval)})."


def _name(variant: VariantReport) -> str:
    name = f"{variant.name}: {variant.label}" if variant.label else variant.name
    return name if variant.enabled else f"{name} (disabled)"
