"""How `analyze` prints a breakdown."""

from whicharm.cli.output import amount, between, figure, print_line, print_rows
from whicharm.inference.group_table import Breakdown

LIFT = "+,.1%"


def print_breakdown(breakdown: Breakdown, style: str) -> None:
    finding = "the groups differ" if breakdown.differs else "no clear difference among the groups"
    since = f", since {breakdown.since:%Y-%m-%d}" if breakdown.since else ""
    print_line(f"By {breakdown.name}{since}: {finding if breakdown.groups else 'too few trials so far'}.")
    print_rows(
        {
            "group: variant": f"{group.name}: {variant.name}",
            "group's trials": "" if place else amount(group.trials),
            "rate": figure(variant.rate, style),
            "lift": figure(variant.lift, LIFT),
            "lift's interval": between(variant.lift_interval, LIFT),
        }
        for group in breakdown.groups
        for place, variant in enumerate(group.variants)
    )
