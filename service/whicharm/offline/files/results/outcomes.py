"""What a results file says of one experiment, whatever its shape."""

from dataclasses import dataclass, field
from typing import Literal

from whicharm.inference.fixed_horizon import Sample
from whicharm.policies import Floats

Shape = Literal["row_per_user", "row_per_variant", "column_per_variant"]
# From the narrowest to the widest: 0 or 1; from 0 to 1; 0 or more; any number.
BINARY, SHARES, AMOUNTS, SIGNED = range(4)


@dataclass
class PastTest:
    shape: Shape
    columns: dict[str, str]  # the file's header for each column that was read
    variants: dict[str, Sample] = field(default_factory=dict)
    scale: int = BINARY
    variants_are_files: bool = False  # whether any variant is named after its file
    # With --success, a sample of the other words, which count as failures.
    failures: list[str] = field(default_factory=list)
    # Only from a row per variant.
    summed_rows: int = 0  # 0 if each variant has one row
    blank_rows: list[str] = field(default_factory=list)  # the numbers of the rows that have no counts
    periods: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)  # (trials, successes)
    headlines: dict[str, str] = field(default_factory=dict)
    # Only from a row per user.
    repeated_users: int | None = None  # None without user ids
    crossed_users: int = 0  # seen in more than one variant, and left out
    unmatured_rows: int = 0
    probabilities: dict[str, tuple[float, float]] = field(default_factory=dict)  # the least and the greatest
    # Only from a column per variant: the empty cells that have a value somewhere below them.
    gaps: int = 0


def scales(values: Floats) -> Floats:
    """Classifies each value as BINARY, SHARES, AMOUNTS or SIGNED, whichever is the narrowest that fits."""
    scale: Floats = 1.0 * ((values != 0) & (values != 1)) + (values > 1) + 2 * (values < 0)
    return scale
