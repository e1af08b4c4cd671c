from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from whicharm.offline.files.table import Chunk
from whicharm.offline.files.times import TimeReader
from whicharm.problems import Problem


def read(*texts, reader=None):
    chunk = Chunk("a.csv", ",", list(range(2, len(texts) + 2)), {"time": list(texts)}, {"time": "time"})
    return (reader or TimeReader(ZoneInfo("Europe/Berlin"))).read(chunk, "time")


@pytest.mark.parametrize(
    ("text", "in_utc"),
    [
        ("2026-01-31T14:05:07.250Z", "14:05:07.250"),
        ("2026-01-31 14:05:00+02", "12:05:00"),
        ("2026-01-31 14:05:07.250000 UTC", "14:05:07.250"),
        ("2026-01-31 14:05:07.000 -0800", "22:05:07"),
        ("2026-01-31 00:00:00Z", "00:00:00"),
        ("1769868307", "14:05:07"),
        ("1769868307250", "14:05:07.250"),
        ("1769868307.25", "14:05:07.250"),
        ("2026-01-31 14:05:07", "13:05:07"),
        ("31.01.2026 14:05:00", "13:05:00"),
        ("1/31/26 2:05 PM", "13:05:59"),
        ("2026-01-31T14:05+01:00", "13:05:59"),
        ("2026-01-31", "22:59:59"),
        ("2026-01-31 00:00:00", "22:59:59"),
        ("31 Jan 2026", "22:59:59"),
    ],
)
def test_times_are_read_as_warehouses_and_spreadsheets_write_them(text, in_utc):
    assert read(text) == [datetime.fromisoformat(f"2026-01-31T{in_utc}Z")]


@pytest.mark.parametrize("midnight", ["2026-01-31 00:00:00", "2026-01-31 00:00", "2026-01-31"])
def test_among_times_of_day_a_midnight_is_no_whole_day(midnight):
    reader = TimeReader(ZoneInfo("UTC"))
    in_one_chunk, in_the_next = (
        read(midnight, "2026-01-31 09:30", reader=reader),
        read(midnight, reader=reader),
    )
    assert f"{in_one_chunk[0]:%d %H:%M}" == f"{in_the_next[0]:%d %H:%M}" == "31 00:00"


def test_other_rows_settle_whether_the_day_comes_first():
    with pytest.raises(Problem, match=r"row 3.*day first or month first"):
        read("1/1/2026", "1/2/2026")
    reader = TimeReader(ZoneInfo("UTC"))
    assert [each.month for each in read("1/2/2026", "13/2/2026", reader=reader)] == [2, 2]
    assert read("1/3/2026", reader=reader)[0].month == 3
    with pytest.raises(Problem, match="not spelled like those above"):
        read("3/14/2026", reader=reader)


@pytest.mark.parametrize(
    "text", ["soon", "14:05", "2026-01", "46053.5", "1/31/2026 14:05 +01", "0001-01-01T00:00+05"]
)
def test_what_is_no_time_is_refused(text):
    with pytest.raises(Problem, match=r"not a time|out of range"):
        read(text)
