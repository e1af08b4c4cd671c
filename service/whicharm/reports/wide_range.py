"""The check for a declared range so wide that it alone holds up a proof."""

import numpy as np

from whicharm.inference.health import Check
from whicharm.reports.metric_results import MetricResults


def range_check(main: MetricResults) -> Check:
    """Fails if the leader's lead over some rival would be proven, but for the ends of `reward_range`."""
    test, metric = main.test, main.metric
    contrast = test.against_all(main.leader)
    is_clear = (contrast.difference > contrast.margin(test.alpha)) & ~test.beats[main.leader]
    is_held = contrast.difference <= contrast.unseen(test.alpha, metric.ends)
    if not (is_clear & is_held & main.roster.enabled).any():
        return Check("reward_range", True, "The range holds up no proof.")
    least, most = np.sort(metric.from_excess(np.array(test.extremes)))
    message = (
        f"A proof must allow for rewards from {metric.low:,.10g} to {metric.high:,.10g}, though those so"
        f" far lie from {least:,.6g} to {most:,.6g}. If none can be so extreme, narrow `reward_range`."
    )
    return Check("reward_range", False, message)
