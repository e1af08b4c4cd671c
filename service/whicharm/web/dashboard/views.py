"""The dashboard's read-only pages."""

from typing import get_args

from flask import Blueprint, Response, g, render_template, request

from whicharm.model import validation
from whicharm.model.states import State
from whicharm.plain.earnings import total_gains
from whicharm.plain.headings import SHARE_NOW
from whicharm.reports.reader import LogQuery, Search
from whicharm.reports.retention import still_counted_note
from whicharm.web.api.admin import download
from whicharm.web.api.scoping import keeps_to_scope
from whicharm.web.dashboard import charts, sessions
from whicharm.web.dashboard.shown import Scale, Shown
from whicharm.web.dashboard.values import settings
from whicharm.web.first_calls import FIRST_CALLS, first_calls_of
from whicharm.web.services import Services


def blueprint(services: Services) -> Blueprint:
    pages, reports = Blueprint("views", __name__), services.reports
    pages.before_request(lambda: sessions.guard(services))
    pages.context_processor(lambda: {"command": services.command})

    @pages.get("/")
    @keeps_to_scope
    def overview() -> str:
        query = {name: request.args.get(name, "").strip() for name in ("q", "state")}
        search = validation.convert(query, Search)
        return render_template(
            "overview.html",
            summary=reports.summary(g.caller.scope),
            total_gains=total_gains,
            search=search,
            page=reports.overview(search, max(request.args.get("page", 1, int), 1), g.caller.scope),
            states=get_args(State),
            first_calls=FIRST_CALLS,
        )

    @pages.get("/changes")
    @keeps_to_scope
    def log() -> str:
        given = {name: request.args.get(name, "").strip() for name in ("experiment", "cursor")}
        query = validation.convert(given, LogQuery)
        return render_template("changes.html", query=query, log=reports.log(query, g.caller.scope))

    @pages.get("/experiments/<name>")
    def experiment(name: str) -> str:
        detail = reports.detail(name)
        shown = Shown(detail, everything="all" in request.args)
        experiment, since = detail.experiment, detail.trials_since
        return render_template(
            "experiment.html",
            experiment=experiment,
            definition=experiment.definition,
            detail=detail,
            report=detail.report,
            advice=detail.advice,
            shown=shown,
            scale_of=Scale.of,
            share_now=SHARE_NOW,
            first_calls=first_calls_of(experiment.definition),
            settings=settings(experiment.definition),
            pruned_note=still_counted_note(since, experiment) if since else "",
            traffic_charts=charts.traffic_charts(detail, shown),
            method_charts=charts.method_charts(detail, shown),
            plotly=charts.plotly_bundle(),
        )

    @pages.get("/experiments/<name>/history")
    def export(name: str) -> Response:
        return download(services, name)

    return pages
