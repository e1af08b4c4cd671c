"""The `headline` column of a rates file."""

from pathlib import Path

from whicharm.offline.table import read_table


def read_headlines(path: Path, experiment: str) -> dict[str, str]:
    """By variant, for those that have one."""
    headlines: dict[str, str] = {}
    if not path.is_file():  # A pipe has been read already, for its rates.
        return headlines
    for chunk in read_table(path, ["variant", "trials", "successes"], optional=["experiment", "headline"]):
        if "headline" not in chunk.columns:
            break
        names = chunk.columns.get("experiment", [experiment] * len(chunk.rows))
        rows = zip(names, chunk.columns["variant"], chunk.columns["headline"], strict=True)
        headlines |= {
            variant: headline for name, variant, headline in rows if name == experiment and headline
        }
    return headlines
