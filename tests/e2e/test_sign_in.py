from concurrent.futures import ThreadPoolExecutor

from redis import Redis

from tests.support.servers import serve, wait_for

PEOPLE = 1000


def test_people_who_browse_sign_in_and_buy_at_once_have_one_trial_each_also_after_redis_is_emptied(tmp_path):
    def choose(**ids):
        decision = server.post("/choose", {"experiment": "test", **ids})
        return decision["variant"], decision["decision_id"]

    def buy(person, order):
        return server.post(
            "/reward", {"user_id": f"u{person}", "metric": "reward", "reward": 1, "event_id": order}
        )

    def first_visit(person):
        device = {"anonymous_id": f"d{person}"}
        both = device | {"user_id": f"u{person}"}
        seen = {choose(**device, defer=person % 3 == 0)}
        # A page and its sign-in race each other.
        racing = [tabs.submit(choose, **both), tabs.submit(choose, **device)]
        server.post("/identify", both)
        seen |= {each.result() for each in racing} | {choose(user_id=f"u{person}")}
        return seen, buy(person, 1)["status"]

    def second_visit(person):
        return {choose(anonymous_id=f"d{person}"), choose(user_id=f"u{person}")}, buy(person, 2)["status"]

    def stored():
        report = server.get("/admin/experiments/test/report")
        return report["trials"], report["reward_statuses"]["counted"]

    with serve(tmp_path) as server, ThreadPoolExecutor(32) as people, ThreadPoolExecutor(32) as tabs:
        definition = {"name": "test", "variants": ["a", "b"], "aggregate": "sum", "reward_range": [0, 2]}
        server.post("/admin/experiments", definition)
        first = list(people.map(first_visit, range(PEOPLE)))
        assert {(len(seen), status) for seen, status in first} == {(1, "counted")}
        wait_for(lambda: stored() == (PEOPLE, PEOPLE))
        with Redis.from_url(server.redis_url) as redis:
            redis.flushall()
        wait_for(lambda: server.request("GET", "/readyz").status == 200)
        assert list(people.map(second_visit, range(PEOPLE))) == first
        wait_for(lambda: stored() == (PEOPLE, 2 * PEOPLE))
        assert server.run("check").returncode == 0
