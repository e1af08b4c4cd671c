import re
from pathlib import Path

import pytest
from sqlalchemy import text

from tests.support.traffic import play

pytestmark = pytest.mark.storage


def test_the_documented_queries_give_the_reports_figures(service):
    service.create("checkout", policy="uniform")
    play(service, {"a": 0.2, "b": 0.4}, 500, experiment="checkout")
    service.clock.advance(8 * 86400)
    variants = service.report("checkout")["variants"]
    queries = re.findall(
        r"```sql\n(.*?)```", Path(__file__, "../../../docs/sql.md").resolve().read_text(), re.DOTALL
    )
    with service.database.reading() as connection:
        by_day, weighted = (connection.execute(text(query)).all() for query in queries)
    assert [(row.trials, row.earned) for row in by_day] == [
        (each["trials"], each["successes"]) for each in variants
    ]
    assert [row.rate for row in weighted] == pytest.approx([each["observed_rate"] for each in variants])
