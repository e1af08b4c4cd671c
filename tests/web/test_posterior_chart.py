"""The curve of a variant's posterior lies where its rate does, however generous the range."""

import json
import re
from html import unescape

import numpy as np
import pytest

from tests.support.pages import page_of


@pytest.mark.parametrize("direction", ["higher", "lower"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 100), (0, 1e12), (-1e9, 1e9)])
def test_the_curve_peaks_at_the_rate_and_spans_its_interval(service, direction, low, high):
    service.create(reward_range=[low, high], direction=direction, missing_reward=0)
    service.reward_many(service.choose_many(500, eligible=["a"])[:100], reward=min(high, 35))
    variant = service.report()["variants"][0]
    curve = json.loads(unescape(re.search('true values may lie" data-chart="(.*?)"', page_of(service))[1]))[
        "series"
    ][0]
    x, y = np.array(curve["x"]), np.array(curve["y"])
    start, end = variant["interval"]
    assert x[y.argmax()] == pytest.approx(variant["rate"], abs=(end - start) / 10)
    assert y[(start <= x) & (x <= end)].sum() / y.sum() == pytest.approx(0.95, abs=0.02)
