"""The headers by which a results file's columns are known."""

from collections.abc import Sequence

from whicharm.offline.files import columns
from whicharm.offline.files.columns import AcceptedHeaders

_USERS = ("user id", "user", "visitor id", "customer id", "client id", "uid", "anonymous id", "device id")
# Headers for trials that may also count one user's own visits.
VISITS = ("impressions", "sessions", "visits", "views", "exposures")
# Further headers for the outcome, when outcomes are words.
EVENTS = ("action", "event", "event name", "event type", "status", "result")
# Headers for the number of users that a row stands for.
FREQUENCIES = ("count", "freq", "frequency")


def _counted(headers: Sequence[str]) -> list[str]:
    return [f"{start} {header}" for start in ("# of", "number of", "no. of") for header in headers]


_CLICKS = ("link clicks", "website clicks")
HEADERS: AcceptedHeaders = {
    "variant": (["variant"], columns.VARIANT),
    "trials": (["trials"], columns.TRIALS, _counted(columns.TRIALS)),
    "successes": (
        ["successes"],
        columns.SUCCESSES,
        [*_CLICKS, *_counted([*columns.SUCCESSES, *_CLICKS, "purchase"])],
    ),
    "reward": (["reward"], columns.REWARD),
    "rate": (["conversion rate"], ["rate"], ["cvr"], ["ctr"]),
    "mean": (["mean"], ["average"], ["avg"]),
    "sd": (["sd"], ["std"], ["stdev"], ["stddev"], ["standard deviation"]),
    "user": [[header] for header in _USERS],
    "experiment": columns.EXPERIMENT,
    "period": (["period"], ["day"], ["week"], ["month"]),
    "metric": (["metric"], ["metric name"], ["kpi"], ["measure"]),
}


def is_among(header: str, accepted: Sequence[str]) -> bool:
    """Returns whether `header` is in `accepted`, with or without a prefix such as `# of`."""
    return columns.key(header) in map(columns.key, [*accepted, *_counted(accepted)])
