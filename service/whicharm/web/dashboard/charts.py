"""Builds the data of an experiment's charts, which static/charts.js draws, and serves plotly.js."""

import gzip
import re
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from importlib.resources import files
from typing import Any, Literal, NamedTuple

import numpy as np
from flask import Response, request
from msgspec import Struct
from scipy.special import betaincinv, ndtri, xlog1py, xlogy

from whicharm.model.clock import in_words, to_datetime
from whicharm.model.metric import Metric
from whicharm.plain import headings
from whicharm.plain.numbers import several
from whicharm.policies import Floats
from whicharm.reports.reader import ExperimentDetail
from whicharm.reports.variants import Posterior
from whicharm.web.dashboard.shown import Shown

_CURVE_POINTS = 80
# A curve leaves out this much of each tail, which for a normal one is beyond so many standard deviations.
_TAIL, _TAIL_DEVIATIONS = 0.0005, 3.29
_TIME_AXIS = {"title": "Time (UTC)", "type": "date"}
# The trials per variant in one step of the traffic chart. With fewer, the shares are mostly noise.
_TRIALS_A_STEP = 40
_TICK_SECONDS = (0.01, 0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86_400, 7 * 86_400, 30 * 86_400)

_YEAR_SECONDS = 365 * 86_400


class Series(Struct):
    name: str
    tone: str
    x: Sequence[Any]
    y: Sequence[float]
    dashed: bool = False
    band: tuple[Sequence[float], Sequence[float]] | None = None  # the lows and highs to shade between


class Chart(Struct):
    title: str
    note: str
    kind: Literal["lines", "areas", "stack"]
    x: dict[str, Any]
    y: dict[str, Any]
    series: list[Series]


def traffic_charts(detail: ExperimentDetail, shown: Shown) -> list[Chart]:
    """Returns the charts of an experiment whose traffic adapts."""
    if not detail.report.trials or not detail.experiment.definition.policy.kind.learns:
        return []
    return list(filter(None, [_traffic(detail, shown), _regret(detail)]))


def method_charts(detail: ExperimentDetail, shown: Shown) -> list[Chart]:
    if not detail.report.trials:
        return []
    split = None if detail.experiment.definition.policy.kind.learns else _traffic(detail, shown)
    posteriors = None if detail.experiment.is_duel else _posteriors(detail, shown)
    return list(filter(None, [posteriors, _base_rate(detail), split, _delay(detail)]))


def _axis_format(metric: Metric) -> str:
    return ".2~%" if metric.is_share else ",.4~r"  # in d3's notation


def _posteriors(detail: ExperimentDetail, shown: Shown) -> Chart | None:
    metric, series = detail.experiment.metric, []
    for variant in shown.charted:
        if variant.rate is None or variant.interval is None:
            continue
        if metric.is_share:
            x, logs = _log_density_of_share(variant.posterior, metric)
        else:
            x, logs = _log_density_of_amount(variant.rate, variant.interval)
        # Scaled to equal height, or the busiest variant's spike would flatten the rest.
        heights = np.exp(logs - logs.max()).round(4).tolist()
        series.append(Series(shown.title(variant.name), shown.tone(variant.name), x.tolist(), heights))
    if not series:
        return None
    x_axis = {"title": headings.rate(metric).text, "format": _axis_format(metric)}
    note = "The narrower a curve, the better that variant is known."
    return Chart("Where the true values may lie", note, "areas", x_axis, {"visible": False}, series)


def _log_density_of_share(posterior: Posterior, metric: Metric) -> tuple[Floats, Floats]:
    """Returns points across a Beta posterior, as rates, and its log density there, less a constant."""
    alpha, beta = posterior.alpha, posterior.beta
    ends = betaincinv(alpha, beta, [_TAIL, 1 - _TAIL]).clip(1e-9, 1 - 1e-9)
    shares = np.linspace(float(ends[0]), float(ends[1]), _CURVE_POINTS, dtype=np.float64)
    logs = xlogy(alpha - 1, shares) + xlog1py(beta - 1, -shares)
    return metric.worst + metric.sign * shares, np.asarray(logs, np.float64)


def _log_density_of_amount(rate: float, interval: tuple[float, float]) -> tuple[Floats, Floats]:
    """Likewise, for a bell that spans a 95% interval. A Beta's shape would depend on the range."""
    z = np.linspace(-_TAIL_DEVIATIONS, _TAIL_DEVIATIONS, _CURVE_POINTS)
    deviations = np.where(z < 0, rate - interval[0], interval[1] - rate) / ndtri(0.975)
    return rate + z * deviations, -(z**2) / 2


def _traffic(detail: ExperimentDetail, shown: Shown) -> Chart | None:
    times_ms, totals = detail.curve.at_ms, detail.curve.served.sum(1)
    all_trials = np.array(detail.curve.trials)
    kept: list[int] = []
    step = _TRIALS_A_STEP * len(shown.charted)
    for index, trials in enumerate(all_trials):
        if trials >= (all_trials[kept[-1]] if kept else 0) + step:
            kept.append(index)
    if not kept:
        return None
    added = np.diff(totals[kept], axis=0, prepend=0)
    shares = (added / np.diff(all_trials[kept], prepend=0)[:, None])[[0, *range(len(kept))]]
    times = [to_datetime(times_ms[index]).replace(tzinfo=None) for index in (0, *kept)]
    columns = {arm.name: shares[:, detail.experiment.roster.names.index(arm.name)] for arm in shown.charted}
    series = [
        Series(shown.title(name), shown.tone(name), times, y.round(4).tolist()) for name, y in columns.items()
    ]
    if others := detail.experiment.id_count - len(columns):
        rest = (1 - np.sum(list(columns.values()), axis=0)).round(4).tolist()
        series.append(Series(several(others, "other"), "other", times, rest))
    note = "Each variant's share of the visitors."
    y_axis = {"format": ".0%", "range": [0, 1]}
    return Chart("Traffic over time", note, "stack", _TIME_AXIS, y_axis, series)


def _base_rate(detail: ExperimentDetail) -> Chart | None:
    if not (points := detail.report.base_rate):
        return None
    times = [point.at.replace(tzinfo=None) for point in points]
    lows, highs = zip(*(point.interval for point in points), strict=True)
    series = [Series("All variants", "0", times, [point.rate for point in points], band=(lows, highs))]
    note = "The level that all variants share, such as a quiet weekend. Shaded: its 95% range."
    y_axis = {"format": _axis_format(detail.experiment.metric), "rangemode": "tozero"}
    return Chart("Results over time", note, "lines", _TIME_AXIS, y_axis, series)


def _regret(detail: ExperimentDetail) -> Chart | None:
    regret = detail.regret
    if regret.reason or detail.experiment.metric.is_mean:
        return None
    x = [0, *(point.trials for point in regret.curve)]
    even_split = [(regret.even_split or 0) * trials / x[-1] for trials in x]
    series = [
        Series("This experiment", "0", x, [0, *(point.regret for point in regret.curve)]),
        Series("An even split", "other", x, even_split, dashed=True),
    ]
    note = "About how much worse it has done than if everyone had got the best variant."
    axes = {"title": "Visitors", "format": ",~r"}, {"format": ",.3~r"}
    return Chart("The cost of testing", note, "lines", *axes, series)


def _delay(detail: ExperimentDetail) -> Chart | None:
    delay = detail.report.delay
    if not delay.curve:
        return None
    x, y = [point.seconds for point in delay.curve], [point.share for point in delay.curve]
    ticks = [tick for tick in _TICK_SECONDS if x[0] / 10 <= tick <= x[-1] * 10]
    labels = [in_words(tick) for tick in ticks]
    x_axis = {"title": "Time since the visit", "type": "log", "tickvals": ticks, "ticktext": labels}
    y_axis = {"format": ".0%", "range": [0, 1.03]}
    series = [Series("Rewards arrived", "0", [x[0] / 3, *x, x[-1] * 3], [0, *y, y[-1]])]
    return Chart("How long rewards take", delay.message, "lines", x_axis, y_axis, series)


class PlotlyBundle(NamedTuple):
    version: str
    packed: bytes
    # plotly.js adds inline styles, which our CSP forbids, unless the page has elements with these ids.
    style_ids: list[str]


@cache
def plotly_bundle() -> PlotlyBundle:
    script = (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    style_ids = [match.decode() for match in re.findall(rb'getElementById\("([0-9a-f]{64})"\)', script)]
    return PlotlyBundle(metadata.version("plotly"), gzip.compress(script, compresslevel=6), style_ids)


def serve_plotly(version: str) -> Response:
    """Serves plotly.js from its package. The version is in the URL so that browsers cache it for good."""
    headers = {"Cache-Control": f"max-age={_YEAR_SECONDS}", "Vary": "Accept-Encoding"}
    packed = plotly_bundle().packed
    if request.accept_encodings["gzip"]:
        return Response(packed, headers=headers | {"Content-Encoding": "gzip"}, mimetype="text/javascript")
    return Response(gzip.decompress(packed), headers=headers, mimetype="text/javascript")
