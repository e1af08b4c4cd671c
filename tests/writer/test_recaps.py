"""Recaps keep `variant_results` and the lists close to the report, and cost an idle experiment little."""

import re

import pytest

from tests.history.test_result_views import moment, select
from tests.support.pages import sign_in
from tests.support.service import KEYS
from tests.support.traffic import play
from whicharm.model.access import EVERYTHING
from whicharm.reports.reader import Search
from whicharm.reports.report import Results

DAY = 86_400


@pytest.fixture
def worked_out(monkeypatch):
    """The name of the experiment, each time that a recommendation is worked out."""
    names, recommend = [], Results.recommendation
    monkeypatch.setattr(
        Results, "recommendation", lambda self: names.append(self.main.experiment.name) or recommend(self)
    )
    return names


def listed(service):
    page = service.ok("GET", "/admin/experiments")["experiments"]
    return {each["name"]: each["recommendation"] for each in page}


def reported(service, name):
    """Without a turn of the writer."""
    return service.ok("GET", f"/admin/experiments/{name}/report")["recommendation"]


def age_in_view(service):
    service.parts.binding.beat()
    (as_of,) = {row["as_of"] for row in select(service, "variant_results", "test")}
    return service.clock() / 1000 - moment(as_of).timestamp()


def test_under_traffic_the_view_is_at_most_a_minute_old_and_is_renewed_no_more_than_it_must(
    service, worked_out
):
    service.create()
    trials_by_time = {}
    for step in range(1, 15):
        service.clock.advance(15)
        service.choose_many(10)
        service.drain()
        trials_by_time[service.clock() / 1000] = 10 * step
        in_view, age = (
            sum(row["trials"] for row in select(service, "variant_results", "test")),
            age_in_view(service),
        )
        assert (age < 45, in_view) == (True, trials_by_time[service.clock() / 1000 - age])
    assert len(worked_out) == 5


def test_the_view_of_an_idle_experiment_is_current_only_while_a_writer_runs(service):
    service.create(window_seconds=1)
    service.choose_many(10)
    service.clock.advance(10 * DAY)
    service.drain()
    service.clock.advance(600)
    assert age_in_view(service) == 0
    service.clock.advance(DAY)  # with a heartbeat, but no job
    assert age_in_view(service) > 0.8 * DAY
    service.drain()
    service.choose()
    service.clock.advance(30)
    service.drain()
    assert age_in_view(service) == 30


@pytest.mark.parametrize("fields", [{}, {"half_life_seconds": DAY}], ids=["lasting", "fading"])
def test_while_the_job_pauses_the_report_hardly_moves_and_in_the_end_the_job_stops(service, fields):
    def rates():
        in_view = [row["rate"] for row in select(service, "variant_results", "test")]
        return in_view, [
            each["rate"] for each in service.ok("GET", "/admin/experiments/test/report")["variants"]
        ]

    service.create(**fields)
    play(service, {"a": 0.1, "b": 0.3}, 300)
    pauses = []
    for wait in (60, 3600, DAY, 6 * DAY, 30 * DAY, 365 * DAY):
        service.clock.advance(wait)
        service.drain()
        if due_at_ms := service.sql("SELECT due_at_ms FROM recaps")[0][0]:
            pauses.append((due_at_ms - service.clock()) / 1000)
        service.clock.advance(pauses[-1] if due_at_ms else 3650 * DAY)
        in_view, in_report = rates()
        assert in_view == pytest.approx(in_report, rel=2e-3)
    assert (len(pauses), pauses[0], due_at_ms) == (5, 45, None) and pauses[-1] > 3000


def test_an_experiment_with_no_trials_or_that_is_over_needs_no_further_recap(service):
    service.create("unused")
    service.create(window_seconds=60)
    decision = service.choose()
    service.patch(state="concluded", winner="b")
    service.clock.advance(61)
    service.drain()
    assert service.sql("SELECT due_at_ms FROM recaps") == [(None,), (None,)]
    assert service.reward(decision) == "late"
    service.drain()
    assert service.sql("SELECT max(due_at_ms) FROM recaps") == [(service.clock() + 45_000,)]


def test_a_recap_from_a_clock_that_ran_ahead_is_made_again(service):
    service.create()
    service.clock.advance(DAY)
    service.drain()
    service.clock.advance(-DAY)
    service.choose()
    service.drain()
    assert sum(row["trials"] for row in select(service, "variant_results", "test")) == 1


def test_a_list_works_out_a_few_outdated_experiments_and_any_that_an_admin_has_changed(service, worked_out):
    names = [f"test{number}" for number in range(8)]
    for name in names:
        service.create(name)
    service.drain()
    unused = listed(service)
    assert len(worked_out) == 8  # by the writer

    for name in names[:5]:
        service.choose(name)
    service.drain()
    assert listed(service) == {name: reported(service, name) for name in names} != unused

    for name in names:
        service.choose(name)
    service.drain()
    worked_out.clear()
    assert (listed(service), worked_out) == (unused, [])

    service.patch("test0", state="concluded", winner="b")
    service.patch("test1", state="paused")
    service.create("new")
    changed = {name: reported(service, name) for name in ("test0", "test1", "new")}
    assert listed(service) == unused | changed

    service.clock.advance(61)  # and the writer has not come
    assert listed(service) == {name: reported(service, name) for name in [*names, "new"]}


def test_the_overview_puts_first_what_needs_attention_on_any_page(service, worked_out):
    for number in range(26):
        service.create(f"calm-{number:02}")
    service.create("stalled", ["a", {"name": "b", "enabled": False}])
    service.drain()
    sign_in(service.client, KEYS.viewer[0])
    worked_out.clear()
    names = re.findall(r'href="/experiments/([\w-]+)"', service.client.get("/").text)
    assert (names[:2], worked_out) == (["stalled", "calm-00"], [])


@pytest.mark.storage
def test_the_overview_is_paged_by_state_and_name_and_a_deletion_leaves_it_at_once(service, monkeypatch):
    def overview(number=1, **search):
        page = service.parts.reports.overview(Search(**search), number, EVERYTHING)
        return {row.experiment.name: row.trials for row in page.rows}, page.number, page.pages

    monkeypatch.setattr("whicharm.reports.overview.EXPERIMENTS_A_PAGE", 2)
    for trials, name in enumerate("CabDe", 1):
        service.create(name, simulated=name == "e")
        service.choose_many(trials, name)
    service.drain()
    service.patch("a", state="archived", tags=["Old"])
    service.drain()
    pages = [overview(number) for number in (1, 2, 9)]
    assert pages == [({"b": 3, "C": 1}, 1, 3), ({"D": 4, "e": 5}, 2, 3), ({"a": 2}, 3, 3)]
    assert overview(q="OLD") == overview(state="archived") == ({"a": 2}, 1, 1)

    monkeypatch.setattr("whicharm.history.experiments.purge", lambda *_: None)
    monkeypatch.setattr("whicharm.admin.changes._PATIENCE_SECONDS", 0.2)
    assert service.send("DELETE", "/admin/experiments/a").status_code == 204
    summary = service.ok("GET", "/admin/summary")
    assert (summary["trials"], summary["simulated"]["trials"], overview(q="old")) == (8, 5, ({}, 1, 1))
