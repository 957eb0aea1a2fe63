"""A query returns the same rows whichever index it uses, and scans few other rows."""

import asyncio
import itertools
import random
import sqlite3
from contextlib import aclosing, closing

import pytest
from msgspec.structs import replace

from novo_receiver import Query
from novo_receiver.ledger import open_ledger
from novo_receiver.ledger.search import choose_aggregate_index
from novo_receiver.ledger.sqlite import SqliteLedger
from novo_receiver.limits import Limits
from tests.support.ledgers import create_record, replace_envelope

LIMITS = Limits(index_sample_size=10)


@pytest.fixture
def make_row(novo):
    template = create_record(novo, "req", "nobody")

    def make_row(number, labels, **fields):
        held = fields.get("status") == "held"
        record = replace_envelope(template, labels=labels, is_held=held, retry_at=1 if held else None)
        return replace(record, **{"key": f"{number:05}", "received_at": number} | fields)

    return make_row


def test_find_any_filter_combination_returns_matching_rows(ledger_url, make_row):
    choose = random.Random(1).choice
    rows = [
        make_row(
            number,
            choose([None, {}, {"plan": "pro"}, {"plan": "pro", "tenant": "acme"}]),
            status=choose(["stored", "stored", "failed", "held"]),
            request_id=choose(["req_1", "req_2"]),
            thread_id=choose(["thread_1", None]),
            agent_id=choose(["agent_1", "agent_1", "agent_2", None]),
            received_at=choose(range(20)),  # Pages end between rows of the same time.
        )
        for number in range(120)
    ]
    rows[::3] = [replace_envelope(row, is_response_undelivered=True) for row in rows[::3]]
    rows.sort(key=lambda row: (row.received_at, row.key), reverse=True)
    combinations = itertools.product(
        [{}, {"agent_id": "agent_1"}, {"agent_id": "agent_2", "thread_id": "thread_1"}, {"request_id": "req_1"}],
        [
            *({}, {"status": "stored"}, {"status": "failed"}, {"held": True}, {"held": False}),
            *({"export_failed": True}, {"export_failed": False}),
        ],
        [{}, {"labels": {"plan": "pro"}}, {"labels": {"plan": "pro", "tenant": "acme"}}],
        [{}, {"since": 5, "before": (15, "00060")}],
    )

    async def main():
        async with aclosing(open_ledger(ledger_url, LIMITS)) as ledger:
            await ledger.add(rows)
            for ids, state, labels, times in combinations:
                query = Query(**ids, **state, **labels, **times, limit=9)
                expected = [row.key for row in rows if query.matches(row)]
                assert [row.key for row in await ledger.find(query)] == expected[:9], query
                assert [row.key async for row in ledger.scan(query)] == expected, query
                assert await ledger.get_totals(query) == (len(expected), len(expected)), query

    asyncio.run(main())


def test_find_by_label_changed_received_at_returns_row(ledger_url, make_row):
    row = make_row(1, {"tenant": "acme"}, status="failed")

    async def main():
        async with aclosing(open_ledger(ledger_url, LIMITS)) as ledger:
            await ledger.add([row])
            assert await ledger.take_over(row, replace(row, received_at=9))
            return await ledger.find(Query(labels={"tenant": "acme"}, since=5))

    assert [found.key for found in asyncio.run(main())] == [row.key]


@pytest.mark.parametrize("shared_count", [1, 20])
def test_find_by_artifact_ids_shared_id_displaces_no_other(ledger_url, make_row, shared_count):
    artifact_ids = ["a"] * shared_count + ["b", "c"]
    rows = [make_row(index, {}, artifact_id=artifact_id) for index, artifact_id in enumerate(artifact_ids)]

    async def main():
        async with aclosing(open_ledger(ledger_url, LIMITS)) as ledger:
            await ledger.add(rows)
            return await ledger.find_by_artifact_ids(["a", "b", "missing"], limit=3)

    assert sorted(row.artifact_id for row in asyncio.run(main())) == ["a"] * min(shared_count, 3) + ["b"]


def test_aggregate_index_is_table_only_for_label_on_most_rows(ledger_url, make_row):
    rows = [make_row(index, {"tenant": "small" if index < 12 else "large"}) for index in range(200)]

    async def main():
        async with aclosing(open_ledger(ledger_url, LIMITS)) as ledger:
            await ledger.add(rows)
            queries = [Query(labels={"tenant": tenant}) for tenant in ("small", "large")]
            return [await choose_aggregate_index(query, ledger.fetch, LIMITS.index_sample_size) for query in queries]

    assert [index.table for index in asyncio.run(main())] == ["novo_labels", "novo_deliveries"]


class CountingLedger(SqliteLedger):
    """Counts the instructions that SQLite runs for reads. Unlike a time, the count is the same on every run."""

    instructions = 0

    async def fetch(self, statement, parameters):
        def count():
            self.instructions += 1

        with closing(sqlite3.connect(self.path)) as database:
            database.set_progress_handler(count, 1)
            return database.execute(statement, parameters).fetchall()


def test_find_common_value_does_not_scan_table(tmp_path, make_row):
    rows = [
        make_row(
            number,
            {"plan": "common", "tenant": "rare" if number == 1 else "common"},
            agent_id="rare" if number == 2 else "common",
            status="failed" if number > 1500 else "stored",
        )
        for number in range(3000)
    ]
    combinations = itertools.product(
        [{}, {"agent_id": "common"}, {"agent_id": "rare"}, {"agent_id": "nothing"}, {"request_id": "nothing"}],
        [None, "stored", "failed", "held"],
        [None, {"plan": "common"}, {"plan": "common", "tenant": "rare"}],
    )

    async def main():
        async with aclosing(CountingLedger(str(tmp_path / "ledger.db"), LIMITS)) as ledger:
            await ledger.add(rows)
            for ids, status, labels in combinations:
                query = Query(**ids, status=status, labels=labels, limit=5)
                ledger.instructions = 0
                await ledger.find(query)
                assert 0 < ledger.instructions < len(rows), query

    asyncio.run(main())


def test_find_novo_artifact_id_or_newer_rows_does_not_scan_table(tmp_path, make_row):
    rows = [make_row(number, {"plan": "common"}, status="stored", agent_id="common") for number in range(3000)]
    rows[1] = replace_envelope(rows[1], novo_artifact_id="art_1")

    async def main():
        async with aclosing(CountingLedger(str(tmp_path / "ledger.db"), LIMITS)) as ledger:
            await ledger.add(rows)
            assert [row.key for row in await ledger.find(Query(novo_artifact_id="art_1"))] == ["00001"]
            assert ledger.instructions < len(rows)
            for filters in ({}, {"agent_id": "common"}, {"status": "stored"}, {"labels": {"plan": "common"}}):
                ledger.instructions = 0
                async with aclosing(ledger.scan_oldest_first(Query(**filters, limit=5), (1000, "01000"))) as scan:
                    assert (await anext(scan)).key == "01000"
                assert 0 < ledger.instructions < len(rows), filters

    asyncio.run(main())


def test_find_export_failed_does_not_scan_table(tmp_path, make_row):
    rows = [make_row(number, {}, status="stored") for number in range(3000)]
    rows[1] = replace_envelope(rows[1], is_response_undelivered=True)

    async def main():
        async with aclosing(CountingLedger(str(tmp_path / "ledger.db"), LIMITS)) as ledger:
            await ledger.add(rows)
            for status in (None, "stored"):
                ledger.instructions = 0
                found = await ledger.find(Query(export_failed=True, status=status, limit=5))
                assert [row.key for row in found] == [rows[1].key]
                assert 0 < ledger.instructions < len(rows)

    asyncio.run(main())
