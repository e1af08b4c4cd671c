"""The CSV export is written by column. Here it is held to the JSON Lines, written by the module `csv`."""

import csv
import io
import math
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm.model.trial import decode_allocation, encode_allocation, offered_shares
from whicharm.reports import csv_cells, export

SEEDED = settings(derandomize=True, deadline=None, max_examples=150)
TEXTS = st.text("a-=+@＝'\",;\t\r\n \u2028é", max_size=4)
USERS = ["u", "=1+", 'say "hi", ', "x;-", "line\n", "日本"]


def by_module(rows):
    def cell(value):
        if isinstance(value, bool):
            return str(value).lower()
        return csv_cells.guard(value) if isinstance(value, str) else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue().encode()


@SEEDED
@given(
    st.lists(
        st.tuples(
            st.none() | TEXTS,
            st.sampled_from([None, 0.0, -0.0, 1e-7, 1e16, -2.5, 1 / 3]),
            st.sampled_from([None, True, False, 1, 1.0, 0, -1e22]) | TEXTS,
        ),
        min_size=1,
        max_size=4,
    )
)
def test_columns_are_written_as_the_module_csv_writes_rows(rows):
    texts, numbers, values = zip(*rows, strict=True)
    columns = [csv_cells.texts(texts), csv_cells.numbers(numbers), csv_cells.values(values)]
    assert csv_cells.lines(columns) == by_module(rows)


@SEEDED
@given(st.lists(st.sampled_from([math.nan, math.nan, 0.0, 0.25]), min_size=1), st.integers(0, 5000))
def test_an_allocations_shares_are_found_without_expanding_it(shares, retired):
    encoded = encode_allocation(np.array([math.nan] * retired + shares))
    expanded = enumerate(decode_allocation(encoded).tolist())
    assert list(offered_shares(encoded)) == [each for each in expanded if not math.isnan(each[1])]


def assert_formats_agree(service, decisions):
    def cell(row, column):
        field, _, name = column.partition(":")
        if field == "context":
            return row["context"].get(name)
        return row["metrics"].get(name, {}).get(field) if name else row[field]

    rows = service.history()
    written = b"".join(service.parts.reports.export("test", "csv"))
    header = next(csv.reader([written.decode().partition("\r\n")[0]]))
    assert written == by_module([header, *([cell(row, column) for column in header] for row in rows)])
    assert sorted(row["decision_id"] for row in rows) == sorted(each["decision_id"] for each in decisions)
    return rows


@pytest.mark.parametrize("engines", ["single-sqlite", "single-postgres"])
def test_the_formats_agree_on_every_kind_of_trial_and_metric(service, engines, monkeypatch):
    monkeypatch.setattr(export, "PAGE_CELLS", 300)
    amounts = {"reward_range": [-5, 5], "clip_rewards": True}
    metrics = [{"name": "basket", "aggregate": "mean"} | amounts]
    fields = {"segments": ["a,b", "@c"], "attributes": ["size", "=x"], "window_seconds": 60} | amounts
    service.create(variants=["-old", 'n"ew', "gone"], aggregate="sum", metrics=metrics, **fields)
    luck, decisions = Random(0), []
    for step in range(36):
        context = {"size": luck.choice([1, 2.5, True, "+1", None]), "=x": luck.choice(USERS)}
        user = {"user_id": f"{luck.choice(USERS)}{step}"} if step % 5 else {}
        defer = step % 7 == 0
        decision = service.choose(segment=luck.choice(["a,b", "@c"]), context=context, defer=defer, **user)
        if defer:
            service.ok("POST", "/expose", {"decision_id": decision["decision_id"]})
        decisions.append(decision)
        for event in range(luck.randrange(4)):
            sent = {"metric": luck.choice(["reward", "basket"]), "reward": luck.uniform(-9, 9)}
            sent["occurred_at"] = luck.choice([None, "2027-02-01T00:00:00.25Z"])
            service.reward(luck.choice(decisions), event_id=f"{step}-{event}", **sent)
        service.clock.advance(luck.choice([0, 1, 10.007]))
        if step == 18:
            service.patch(metrics=["click"])
            service.retire("gone")
    rows = assert_formats_agree(service, decisions)
    assert {"click" in row["metrics"] for row in rows} == {row["matured"] for row in rows} == {True, False}
    assert any(row["late_reward"] for row in rows) and any(row["occurred_at"] for row in rows)
    assert [len(rows[at]["allocation"]) for at in (0, -1)] == [3, 2]


def test_the_formats_agree_on_a_duel(service):
    service.create(variants=["=a", "b,", "c"], kind="duel", window_seconds=1)
    decisions = service.choose_many(10)
    service.reward_many(decisions[:3], tie=True)
    service.clock.advance(5)
    values = [row["value"] for row in assert_formats_agree(service, decisions)]
    assert (values.count(0.5), values.count(None)) == (3, 7)


def test_a_page_stays_small_where_most_variants_have_retired_since(service, monkeypatch):
    monkeypatch.setattr(export, "PAGE_CELLS", 2000)
    names = [f"v{number}" for number in range(100)]
    service.create(variants=names, policy="uniform")
    service.choose_many(100)
    service.retire(*names[2:])
    assert [len(row["allocation"]) for row in service.history()] == [100] * 100
    assert max(page.count(b"\n") for page in service.parts.reports.export("test", "jsonl")) <= 20
