"""The option `--features`, and how findings about features are printed."""

from collections.abc import Callable

import click

from whicharm.cli.output import print_line
from whicharm.learners.context.describing import Finding
from whicharm.model.definition import MAX_FEATURES
from whicharm.offline.evaluation.features import FeaturesValue
from whicharm.offline.files.columns import FEATURE, key
from whicharm.problems import invalid


def _parse(_ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    names = [name.strip().removeprefix(FEATURE) for text in texts for name in text.split(",")]
    if not all(names) or len(set(map(key, names))) < len(names):
        complaint = f"takes different names between commas, as device,basket, not {','.join(texts)!r}."
        raise invalid(option.opts[0], complaint)
    if len(names) > MAX_FEATURES:
        raise invalid(option.opts[0], f"takes at most {MAX_FEATURES} names.")
    return names


def features_option(
    meaning: str, name: str = "--features"
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Returns an option that names columns, and passes them as a list. `meaning` is its help text."""
    return click.option(name, metavar="A,B,C", multiple=True, callback=_parse, help=meaning)


def print_findings(findings: list[Finding]) -> None:
    """Prints each feature's chance of changing the winner. If 50% or more, adds which variant wins where."""
    click.echo("The chance that each feature changes the winner:")
    for finding in sorted(findings, key=lambda finding: -finding.matters):
        print_line(f"  {finding.name}: {finding.matters:.0%}")
        if finding.matters >= 0.5:
            for group in finding.groups:
                print_line(f"    {group.values} ({group.share:.0%} of trials): {group.variant}")


def print_value(value: FeaturesValue, style: str) -> None:
    """Prints whether learning from the features would have earned more. `style` is a number format spec."""
    if value.interval is None:
        click.echo("The log cannot tell whether the features would have paid.")
    else:
        low, high = value.interval
        answer = "The features would have paid" if value.paid else "The log shows no gain from the features"
        change = f"{value.difference:+{style}} a decision (95%: {low:+{style}} to {high:+{style}})"
        click.echo(f"{answer}: {change}.")
    print_findings(value.findings)
