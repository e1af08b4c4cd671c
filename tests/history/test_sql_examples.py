import re
from pathlib import Path

import pytest
from sqlalchemy import text

from tests.support.traffic import play

pytestmark = pytest.mark.storage

QUERIES = re.findall(r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/sql.md").read_text(), re.DOTALL)


def test_the_documented_queries_give_the_reports_figures(service):
    service.create("checkout", policy="uniform")
    play(service, {"a": 0.2, "b": 0.4}, 500, experiment="checkout")
    service.clock.advance(8 * 86400)
    variants = service.report("checkout")["variants"]
    with service.database.reading() as connection:
        by_day, weighted = (connection.execute(text(query)).all() for query in QUERIES)
    assert [(row.trials, row.earned) for row in by_day] == [
        (each["trials"], each["successes"]) for each in variants
    ]
    assert [row.rate for row in weighted] == pytest.approx([each["observed_rate"] for each in variants])


def test_the_weighted_rate_and_the_exported_value_count_a_trial_once_however_many_orders_it_has(service):
    fields = {"aggregate": "sum", "reward_range": [0, 100], "clip_rewards": True, "policy": "uniform"}
    service.create("checkout", **fields)
    decisions = service.choose_many(40, "checkout")
    for variant, orders in (("a", [90]), ("b", [40, 40, 40])):
        for number, amount in enumerate(orders):
            own = [each for each in decisions if each["variant"] == variant]
            service.reward_many(own, reward=amount, event_id=number)
    service.choose("checkout", eligible=["a"])
    assert {row["value"] for row in service.history("checkout")} == {None}
    service.clock.advance(8 * 86_400)
    values = {(row["variant"], row["value"]) for row in service.history("checkout", "csv")}
    assert values == {("a", "90.0"), ("a", "0.0"), ("b", "100.0")}
    assert service.sql(QUERIES[1])[1] == (1, pytest.approx(120))
