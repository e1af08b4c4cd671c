"""What PostgreSQL reads for a query, which its plan decides."""

import pytest

from whicharm.history import contexts


@pytest.mark.parametrize("engines", ["single-postgres"])
def test_the_latest_contexts_are_read_without_the_rest_of_the_history(service):
    service.create(features=["device"])
    for _ in range(20):
        service.clock.advance(1)
        service.choose_many(250, context={"device": "phone"})
    service.drain()
    service.sql("ANALYZE")
    count = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
    experiment = service.parts.reports.experiment("test")
    with service.database.reading() as connection:
        before = connection.exec_driver_sql(count).scalar()
        assert len(contexts.read_back(connection, experiment, 500)) == 500
        assert 500 <= connection.exec_driver_sql(count).scalar() - before < 2000
