"""The dashboard's read-only pages."""

from typing import get_args

from flask import Blueprint, Response, g, render_template, request

from whicharm.model import validation
from whicharm.model.states import State
from whicharm.reports.reader import LogQuery, Search
from whicharm.reports.retention import still_counted_note
from whicharm.web.api.admin import download
from whicharm.web.api.scoping import keeps_to_scope
from whicharm.web.dashboard import sessions
from whicharm.web.dashboard.charts import charts, plotly_bundle
from whicharm.web.dashboard.rule_lines import show_audience
from whicharm.web.dashboard.shown import Shown
from whicharm.web.first_calls import FIRST_CALLS, first_calls_of
from whicharm.web.services import Services


def blueprint(services: Services) -> Blueprint:
    pages, reports = Blueprint("views", __name__), services.reports
    pages.before_request(lambda: sessions.guard(services))
    pages.context_processor(lambda: {"key_command": services.key_command})

    @pages.get("/")
    @keeps_to_scope
    def overview() -> str:
        query = {name: request.args.get(name, "").strip() for name in ("q", "state")}
        search = validation.convert(query, Search)
        return render_template(
            "overview.html",
            summary=reports.summary(g.caller.scope),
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
        return render_template(
            "experiment.html",
            experiment=detail.experiment,
            first_calls=first_calls_of(detail.experiment.definition),
            definition=detail.experiment.definition,
            conditions=show_audience(detail.experiment.definition.audience).split("\n"),
            report=detail.report,
            regret=detail.regret,
            holds=detail.holds,
            retired=detail.retired,
            pruned_note=still_counted_note(since, detail.experiment)
            if (since := detail.trials_since)
            else "",
            changes=detail.changes,
            recommendation=detail.report.recommendation,
            charts=charts(detail, shown, shown.main.units),
            shown=shown,
            units=shown.main.units,
            plotly=plotly_bundle(),
        )

    @pages.get("/experiments/<name>/history")
    def export(name: str) -> Response:
        return download(services, name)

    return pages
