"""The pages that only show."""

from typing import get_args

from flask import Blueprint, Response, render_template, request

from whicharm.history.reader import Search
from whicharm.model import validation
from whicharm.model.definition import State
from whicharm.web.admin_routes import download
from whicharm.web.dashboard import changes, plotly, sessions
from whicharm.web.dashboard.charts import charts
from whicharm.web.dashboard.recommendation import recommend
from whicharm.web.dashboard.shown import Shown
from whicharm.web.dashboard.words import Units
from whicharm.web.first_calls import FIRST_CALLS
from whicharm.web.services import Services

_EXPERIMENTS_A_PAGE = 25


def blueprint(services: Services) -> Blueprint:
    pages, history = Blueprint("views", __name__), services.history
    pages.before_request(lambda: sessions.guard(services))

    @pages.get("/")
    def overview() -> str:
        given = {
            name: text for name in ("q", "state", "cursor") if (text := request.args.get(name, "").strip())
        }
        search = validation.convert(given | {"limit": _EXPERIMENTS_A_PAGE}, Search)
        rows, cursor = history.glances(search)
        return render_template(
            "overview.html",
            summary=history.summary(),
            search=search,
            rows=rows,
            next=cursor,
            states=get_args(State),
            first_calls=FIRST_CALLS,
        )

    @pages.get("/experiments/<name>")
    def experiment(name: str) -> str:
        whole = history.whole(name)
        shown, units = Shown(whole, everything="all" in request.args), Units(whole.experiment.definition)
        return render_template(
            "experiment.html",
            definition=whole.experiment.definition,
            report=whole.report,
            regret=whole.regret,
            changes=changes.latest_first(whole.changes),
            recommendation=recommend(whole.experiment, whole.report),
            charts=charts(whole, shown, units),
            shown=shown,
            units=units,
            plotly=plotly.bundle(),
        )

    @pages.get("/experiments/<name>/history")
    def export(name: str) -> Response:
        return download(services, name)

    return pages
