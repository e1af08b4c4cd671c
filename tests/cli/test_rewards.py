"""`whicharm rewards`, over HTTP to a service whose clock the test moves."""

import json
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from werkzeug.serving import make_server

from tests.support.logs import answer, refusal, run
from tests.support.service import KEYS
from whicharm.cli import connection

AMOUNTS = {"reward_range": [0, 1000], "aggregate": "sum"}


class Front:
    """Serves the service on a port. From the `fails_from`th batch on, it credits and then answers 503."""

    def __init__(self, service, path):
        self.app, self.path, self.batches, self.fails_from = service.client.application, path, 0, None
        self.server = make_server("127.0.0.1", 0, self)

    def __call__(self, environ, start_response):
        self.batches += (is_batch := environ["PATH_INFO"] == "/reward/batch")
        if is_batch and self.fails_from and self.batches >= self.fails_from:
            list(self.app(environ, lambda *_: None))
            start_response("503 Service Unavailable", [])
            return [b""]
        return self.app(environ, start_response)

    def words(self, text, *options):
        self.path.write_bytes(text.encode())
        return "rewards", self.path, "--url", f"127.0.0.1:{self.server.port}", *options

    def send(self, text, *options):
        statuses = answer(*self.words(text, *options))["statuses"]
        return {status: count for status, count in statuses.items() if count}


@pytest.fixture
def front(service, tmp_path, monkeypatch):
    monkeypatch.setenv("WHICHARM_KEY", KEYS.admin[0])
    front = Front(service, tmp_path / "rewards.csv")
    thread = threading.Thread(target=front.server.serve_forever, args=(0.01,))
    thread.start()
    yield front
    front.server.shutdown()
    thread.join()


def earned(service, name="test", metric=None):
    rows = service.history(name)
    rewards = {row["user_id"]: (row["metrics"][metric] if metric else row)["reward"] for row in rows}
    return {user: reward for user, reward in rewards.items() if reward is not None}


@pytest.mark.parametrize("key", [KEYS.admin[0], KEYS.client[0]])
@pytest.mark.parametrize(
    ("aggregate", "counted", "first"), [("first", 2, 10), ("sum", 4, 24), ("mean", 4, 8)]
)
def test_a_file_counts_once_however_often_it_is_sent(
    service, front, monkeypatch, key, aggregate, counted, first
):
    monkeypatch.setenv("WHICHARM_KEY", key)
    service.create(**AMOUNTS | {"aggregate": aggregate})
    service.choose_many(2, users="u")
    text = "user_id,amount\nu0,10\nu1,2.5\nu0,10\nstranger,1\nu0,4\n"
    statuses = front.send(text, "--experiment", "test")
    assert Counter(statuses) == Counter(counted=counted, duplicate=4 - counted, not_enrolled=1)
    saved_again = "Orders\r\n\r\nAmount;User ID\r\n4,00;u0\r\n10,00;u0\r\n2,50;u1\r\n10,00;u0\r\n"
    assert front.send(saved_again, "--metric", "reward") == {"duplicate": 4}
    service.drain()
    service.store.on_each_primary(lambda server: server.flushall())
    service.drain()
    assert front.send(text, "--experiment", "test") == {"duplicate": 4, "not_enrolled": 1}
    assert earned(service) == {"u0": first, "u1": 2.5}


@pytest.mark.storage
def test_an_interrupted_run_can_be_repeated(service, front, monkeypatch):
    monkeypatch.setattr(connection, "_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("whicharm.offline.rewards.spool.MAX_BATCH", 40)
    service.create(reward_range=[0, 1000], metrics=[{"name": "spend"} | AMOUNTS])
    service.choose_many(100, users="u")
    rng = np.random.default_rng(0)
    rows = [
        (f"u{rng.integers(100)}", str(rng.choice(["reward", "spend"])), int(rng.integers(1, 4)))
        for _ in range(800)
    ]
    text = "user_id,metric,value\n" + "".join("{},{},{}\n".format(*row) for row in rows)
    front.fails_from = 5
    assert "Run the same command again" in refusal(*front.words(text, "--experiment", "test"))
    monkeypatch.setattr(connection, "_TIMEOUT_SECONDS", 60)
    front.fails_from, sums = None, Counter()
    for user, metric, value in rows:
        sums[user] += value * (metric == "spend")
    assert 0 < sum(earned(service, metric="spend").values()) < sums.total()
    front.send(text, "--experiment", "test")
    assert earned(service, metric="spend") == +sums
    assert earned(service) == {user: value for user, metric, value in rows[::-1] if metric == "reward"}


def test_overlapping_nightly_files_count_each_order_once_and_inside_its_window(service, front):
    service.create(window_seconds=3600, delivery_seconds=86_400, **AMOUNTS)
    service.choose_many(1, users="u")
    decided = datetime.fromtimestamp(service.clock() / 1000, UTC)
    service.clock.advance(7200)

    def orders(*minutes):
        times = (decided + timedelta(minutes=each, hours=1) for each in minutes)
        return "customer_id,total,created_at\n" + "".join(f"u0,5,{each:%F %T}\n" for each in times)

    options = "--metric", "reward", "--reward-column", "total", "--timezone", "Europe/Berlin"
    assert front.send(orders(-5, 10, 20), *options) == {"ignored": 1, "counted": 2}
    assert front.send(orders(20, 30, 70), *options) == {"duplicate": 1, "counted": 1, "late": 1}
    assert earned(service) == {"u0": 15}


def test_event_ids_are_those_that_the_application_sends(service, front):
    service.create(**AMOUNTS)
    service.choose_many(1, users="u")
    service.reward(experiment="test", user_id="u0", reward=5, event_id=1)
    text = "order_id,user_id,revenue\n1,u0,5\n2,u0,5\n2,u0,5\n,u0,5\n,u0,5\n"
    assert front.send(text, "--experiment", "test") == {"duplicate": 2, "counted": 3}
    assert earned(service) == {"u0": 20}


def test_made_up_event_ids_never_change(service, front):
    service.create(**AMOUNTS)
    service.choose_many(1, users="u")
    front.send("user_id,reward,time\n" + "u0,5,2027-01-15T08:00:30Z\n" * 2, "--experiment", "test")
    service.drain()
    stored = sorted(each for (each,) in service.sql("SELECT event_id FROM rewards"))
    assert stored == ["file-2c68b781ee9271e88d7341bb", "file-2c68b781ee9271e88d7341bb-2"]


def test_decision_ids_users_and_devices_mix_across_experiments(service, front):
    for name in ("test", "other", "over"):
        service.create(name, metrics=["signup"])
    old = service.choose("over")["decision_id"]
    service.patch("over", state="archived")
    one, deferred = service.choose(user_id="u0"), service.choose("other", user_id="u1", defer=True)
    service.choose(anonymous_id="d2"), service.choose("other", anonymous_id="d2")
    lines = [
        {"decision_id": one["decision_id"], "user_id": "u0"},
        {"decision_id": deferred["decision_id"]},
        {"anonymous_id": "d2"},
        {"decision_id": "default"},
        {"decision_id": old},
    ]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    assert front.send(text, "--metric", "signup") == {"counted": 3, "ignored": 2}
    assert earned(service, "test", "signup") == {"u0": 1, "d2": 1}
    assert earned(service, "other", "signup") == {"u1": 1, "d2": 1}


def test_options_pick_rows_and_what_is_left_out_is_said(service, front):
    service.create(metrics=["signup"])
    service.choose_many(3, users="u")
    text = "user_id,experiment,signup,converted\n"
    text += "u0,test,yes,0\nu1,other,1,0\nu2,test,,1\nu9,test,1,1\nTotal,,3,2\n"
    printed = run(*front.words(text, "--experiment", "test", "--metric", "signup")).stdout
    assert "reward from `signup`" in printed and "1 not_enrolled, first in row 5" in printed
    assert "1 rows of another experiment" in printed and "1 rows with no reward" in printed
    assert earned(service, metric="signup") == {"u0": 1} and not earned(service)


def test_a_row_with_any_id_is_no_row_of_totals(service, front):
    service.create(metrics=[{"name": "total"} | AMOUNTS])
    service.choose_many(1, users="u")
    assert front.send("metric,decision_id,user_id,reward\ntotal,,u0,3\nTotal,,,3\n") == {"counted": 1}


def test_a_key_that_first_comes_far_down_in_json_lines_is_not_overlooked(service, front, monkeypatch):
    monkeypatch.setattr("whicharm.offline.files.json_lines._CHUNK_CHARACTERS", 1)
    service.create(metrics=["refund"])
    text = '{"user_id": "u0"}\n{"user_id": "u1", "metric": "refund"}\n'
    assert "row 2 is the first with 'metric'" in refusal(*front.words(text, "--experiment", "test"))
    assert front.batches == 0


def test_a_duels_answers_are_sent(service, front):
    service.create(kind="duel")
    won, tied, _ = (each["decision_id"] for each in service.choose_many(3, users="u"))
    text = f"decision_id,preferred,tie\n{won},a,\n{tied},,true\n{_},,false\n"
    assert "'A' is no variant" in refusal(*front.words(text.replace(",a,", ",A,")))
    assert "is a duel's" in refusal(*front.words(f"decision_id\n{won}\n"))
    assert front.send(text) == {"counted": 2}
    assert front.send(text) == {"duplicate": 2} and earned(service)["u1"] == 0.5


def test_the_longest_ids_fit_in_a_batch(service, front):
    service.create(**AMOUNTS)
    user = "😀" * 256
    service.choose(user_id=user)
    text = "user_id,event_id,reward\n" + "".join(f"{user},{user[3:]}{n},1\n" for n in range(600))
    assert front.send(text, "--experiment", "test") == {"counted": 600}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("u0,,test,reward,ten,e,2027-02-01T10:00Z", "row 4, column `reward`: 'ten' is not a number"),
        ("u0,,test,reward,1001,e,2027-02-01T10:00Z", "row 4: 1001 is outside the range of the metric"),
        ("u0,,test,revenue,1,e,2027-02-01T10:00Z", "row 4: 'test' has no metric 'revenue'"),
        ("u0,,tset,reward,1,e,2027-02-01T10:00Z", "row 4: no experiment is named 'tset'"),
        ("u0,,,reward,1,e,2027-02-01T10:00Z", "row 4, column `experiment`: the cell is empty"),
        ("NULL,,test,reward,1,e,2027-02-01T10:00Z", "holds no id"),
        ("1.2E+11,,test,reward,1,e,2027-02-01T10:00Z", "saved as a number"),
        ("u0,,test,reward,1,17.0,2027-02-01T10:00Z", "saved as a number"),
        (f"{'u' * 257},,test,reward,1,e,2027-02-01T10:00Z", "over 256 characters"),
        (f",a{'A' * 48},test,reward,1,e,2027-02-01T10:00Z", "is not a whole decision id"),
        (f",a{'A' * 52},test,reward,1,e,2027-02-01T10:00Z", "row 4: its decision id is not from any"),
        ("u0,,test,reward,1,e,2027-02-01 10:00", "names no time zone"),
        ("u0,,test,reward,2,first,2027-02-01T10:00Z", "row 4 has the event id of row 2 and another amount"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_sent(service, front, row, message):
    service.create(**AMOUNTS)
    top = "user_id,decision_id,experiment,metric,reward,event_id,time\nu0,,test,reward,1,first,1801476000\n\n"
    assert message in refusal(*front.words(top + row))
    assert front.batches == 0


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("user_id,reward\nu0,1\n", [], "Give --experiment"),
        ("user_id,reward\nu0,1\n", ["--experiment", "tset"], "No experiment is named 'tset'"),
        ("user_id,reward\nu0,1\n", ["--metric", "sales"], "no experiment has a metric 'sales'"),
        ("user_id,reward\nu0,1\n", ["--metric", ""], "is empty"),
        ("user_id,reward\nu0,1\n", ["--timezone", "Mars"], "--timezone"),
        ("user_id,reward\n", ["--experiment", "test"], "holds no reward"),
        ("email,reward\nu0,1\n", ["--experiment", "test"], "--user-column"),
        ("user_id,is_buyer\nu0,0\n", ["--experiment", "test"], "give --reward 1"),
        ("user_id,amount\nu0,25\n", ["--experiment", "test"], "give --reward 1"),
        ("user_id\nu0\n", ["--metric", "spend"], "needs an amount"),
    ],
)
def test_a_file_that_leaves_doubt_is_refused(service, front, text, options, message):
    service.create(metrics=[{"name": "spend"} | AMOUNTS])
    assert message in refusal(*front.words(text, *options))
    assert front.batches == 0


def test_rows_that_only_the_service_can_refuse_are_named_and_can_be_sent_again(service, front, monkeypatch):
    service.create(**AMOUNTS)
    service.create("narrow", **AMOUNTS | {"reward_range": [0, 10]})
    service.choose_many(2, users="u"), service.choose("narrow", user_id="u1")
    text = "user_id,reward\nu0,50\nu1,50\n"
    result = run(*front.words(text, "--metric", "reward"))
    assert result.exit_code == 1 and "1 refused, first in row 3: In 'narrow'" in result.stdout
    service.patch("narrow", reward_range=[0, 100])
    assert front.send(text, "--metric", "reward") == {"duplicate": 1, "counted": 1}
    assert (earned(service), earned(service, "narrow")) == ({"u0": 50, "u1": 50}, {"u1": 50})
    monkeypatch.setenv("WHICHARM_KEY", KEYS.client[0])
    assert "the first in row 2" in refusal(*front.words("user_id,reward\nu0,5000\n", "--experiment", "test"))
