"""The dashboard's curve of a posterior keeps its place and shape however generous the range."""

import numpy as np
import pytest

from whicharm.model.metric import Metric
from whicharm.reports.variants import Posterior
from whicharm.stats.beta import Beta
from whicharm.stats.scale import Scale
from whicharm.web.dashboard.charts import _log_density


@pytest.mark.parametrize("direction", ["higher", "lower"])
@pytest.mark.parametrize("ends", [(0, 100), (0, 1e12), (-1e9, 1e9)])
def test_the_curve_has_the_posteriors_mean_and_width(ends, direction):
    metric = Metric(*ends, direction=direction)
    seen, belief = Scale(*sorted([0.0, metric.excess(100.0)])), [np.array(70.0), np.array(1930.0)]
    stated = Scale(*metric.ends).belief_from(seen, Beta(*belief[:: metric.sign]))
    x, logs = _log_density(Posterior(*map(float, stated)), metric)
    heights = np.exp(logs - logs.max())
    assert np.average(x, weights=heights) == pytest.approx(3.5, rel=0.01)
    assert np.average((x - 3.5) ** 2, weights=heights) ** 0.5 == pytest.approx(0.41, rel=0.03)
