import pytest

from tests.support.service import KEYS
from whicharm.reports import export

pytestmark = pytest.mark.storage


def test_redis_the_report_and_the_export_agree(service):
    service.create()
    service.reward_many(service.choose_many(100)[:10])
    assert (service.report()["trials"], sum(service.column("successes"))) == (100, 10)
    assert sum(row["reward"] == "1.0" for row in service.history(format="csv")) == 10
    service.assert_stores_agree()


@pytest.mark.parametrize("policy", ["tuned_thompson", "ucb1"])
def test_reports_are_strict_json_with_null_where_undefined(service, policy):
    service.create(policy=policy)
    assert (service.column("rate"), service.column("interval")) == ([None, None], [None, None])
    assert service.read("regret")["at_most"] is None
    assert ("index" in service.report()["variants"][0]) == (policy == "ucb1")
    decisions = service.choose_many(20)
    assert service.column("observed_rate") == [0, 0]
    service.reward_many(decisions)
    assert (service.column("observed_rate"), service.column("interval")) == ([1, 1], [None, None])
    service.reward_many(service.choose_many(5), reward=0)
    assert all(0 < low < high <= 1 for low, high in service.column("interval"))


def test_regret_is_the_gap_times_the_trials_in_the_users_units(service):
    service.create(policy="uniform", reward_range=[0, 10])
    for _ in range(3):
        service.reward_many([each for each in service.choose_many(1000) if each["variant"] == "b"], reward=5)
    regret, (on_a, _) = service.read("regret"), service.column("trials")
    assert regret["estimate"] == pytest.approx(5 * on_a, rel=0.01)
    assert regret["even_split"] == pytest.approx(5 * 1500, rel=0.01)
    assert regret["estimate"] < regret["at_most"]
    assert regret["curve"][-1] == {"trials": 3000, "regret": pytest.approx(regret["estimate"])}
    assert 50 < len(regret["curve"]) < 120
    assert all(
        point["regret"] == pytest.approx(2.5 * point["trials"], rel=0.2) for point in regret["curve"][-20:]
    )


def test_text_in_any_script_comes_back_unchanged(service):
    names, user = ['naïve, "café"', "日本語 🙂 עברית"], "ü\u2028ser\r\n;😀"
    service.create(variants=[{"name": name, "payload": {name: [name]}} for name in names])
    decision = service.choose(user_id=user)
    assert decision["payload"] == {decision["variant"]: [decision["variant"]]}
    for format in ("jsonl", "csv"):
        (row,) = service.history(format=format)
        assert (row["decision_id"], row["user_id"], row["variant"]) == (
            decision["decision_id"],
            user,
            decision["variant"],
        )


@pytest.mark.parametrize(
    ("text", "guarded"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@A1", "'@A1"),
        (" =1", "' =1"),
        ("x;=1", "x;'=1"),
        ("a-b", "a-b"),
    ],
)
def test_csv_runs_no_formula_and_jsonl_is_verbatim(service, text, guarded):
    service.create(variants=[text, {"name": "b", "enabled": False}], reward_range=[-5, 5])
    service.reward(service.choose(user_id=text), reward=-2)
    (row,) = service.history(format="csv")
    assert (row["user_id"], row["variant"], row["reward"]) == (guarded, guarded, "-2.0")
    assert service.history()[0]["user_id"] == text


@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_only_an_admin_key_exports_user_ids(service, format):
    service.create()
    service.choose(user_id="private")
    (row,) = service.history(format=format, key=KEYS.viewer[0])
    assert "user_id" not in row
    assert row["variant"] in "ab"


def test_the_export_reads_a_page_at_a_time_and_loses_no_row_between_pages(service, monkeypatch):
    monkeypatch.setattr(export, "PAGE_CELLS", 12 * 2000)
    service.create()
    decisions = [each for _ in range(5) for each in service.choose_many(1000)]
    service.reward_many(decisions[::10])
    service.drain()
    assert max(chunk.count(b"\n") for chunk in service.parts.reports.export("test", "csv")) == 2000
    rewards = {row["decision_id"]: row["reward"] for row in service.history()}
    assert rewards == {each["decision_id"]: None if n % 10 else 1 for n, each in enumerate(decisions)}


def test_a_writer_that_dies_before_trimming_stores_nothing_twice(service, monkeypatch):
    service.create()
    service.reward_many(service.choose_many(50, users="u")[:5])
    shard = service.parts.shards.live[service.parts.reports.experiment("test").shard]
    advance = shard.advance

    def die_after_the_commit(cursor, *, or_close):
        if not or_close:
            raise SystemExit
        return advance(cursor, or_close=or_close)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(shard, "advance", die_after_the_commit)
        service.drain()
    assert shard.peek().backlog == 2
    assert (service.report()["trials"], sum(service.column("successes")), shard.peek().backlog) == (50, 5, 0)


def test_a_crowd_of_barely_tried_variants_does_not_inflate_the_regret(service):
    service.create(variants=[str(n) for n in range(500)], policy="uniform")
    for _ in range(3):
        service.reward_many(service.choose_many(1000)[:10])
    # All are at 1%. A flat prior would put the best near 70%, and the regret near 1,700.
    assert service.read("regret")["at_most"] < 400


def test_the_export_is_whole_on_a_node_whose_clock_is_behind(service):
    service.create()
    service.choose_many(10)
    service.clock.advance(-5)
    assert len(service.history()) == 10
