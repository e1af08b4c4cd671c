import pytest

from tests.support.docs import code_blocks
from tests.support.traffic import play

pytestmark = pytest.mark.storage

LIFTS, BY_DAY, WEIGHTED = code_blocks("docs/reference/sql.md", "sql")[:3]
# The docs of 0.2.0 gave these, and users may still run them.
OLD_BY_DAY = """
SELECT t.decided_at_ms / 86400000 AS day, t.variant,
  COUNT(DISTINCT t.nonce) AS trials, SUM(r.reward) AS earned
FROM trials t
JOIN experiments e ON e.id = t.experiment_id
LEFT JOIN rewards r ON (r.experiment_id, r.decided_at_ms, r.nonce)
    = (t.experiment_id, t.decided_at_ms, t.nonce)
  AND r.rewarded_at_ms <= t.decided_at_ms + 7 * 86400000
WHERE e.name = 'checkout'
GROUP BY 1, 2 ORDER BY 1, 2;
"""
OLD_WEIGHTED = """
SELECT variant, SUM(earned / probability) / SUM(1 / probability) AS rate
FROM (
  SELECT t.variant, t.probability, COALESCE(SUM(r.reward), 0) AS earned
  FROM trials t
  JOIN experiments e ON e.id = t.experiment_id
  JOIN progress p ON p.experiment_id = e.id AND t.decided_at_ms <= p.matured_through_ms
  LEFT JOIN rewards r ON (r.experiment_id, r.decided_at_ms, r.nonce)
    = (t.experiment_id, t.decided_at_ms, t.nonce)
    AND r.rewarded_at_ms <= t.decided_at_ms + 7 * 86400000
  WHERE e.name = 'checkout'
  GROUP BY t.decided_at_ms, t.nonce, t.variant, t.probability
) AS each_trial
GROUP BY 1 ORDER BY 1;
"""


def test_the_documented_queries_give_the_reports_figures(service):
    service.create("checkout", policy="uniform")
    play(service, {"a": 0.2, "b": 0.4}, 500, experiment="checkout")
    service.clock.advance(8 * 86400)
    variants = service.report("checkout")["variants"]
    for query in (BY_DAY, OLD_BY_DAY):
        assert [(row.trials, row.earned) for row in service.sql(query)] == [
            (each["trials"], each["successes"]) for each in variants
        ]
    for query in (WEIGHTED, OLD_WEIGHTED):
        rates = [row.rate for row in service.sql(query)]
        assert rates == pytest.approx([each["observed_rate"] for each in variants])
    assert [(row.variant, row.lift) for row in service.sql(LIFTS)] == [
        ("a", None),
        ("b", variants[1]["lift"]),
    ]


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
    assert service.sql(WEIGHTED)[1] == ("b", pytest.approx(100))
    assert service.sql(OLD_WEIGHTED)[1] == (1, pytest.approx(120))
