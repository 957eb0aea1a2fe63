import asyncio
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from novo_receiver import Query
from novo_receiver.errors import DeleteIncomplete
from novo_receiver.ledger import open_ledger
from tests.support.api import call_api, label_by_agent
from tests.support.console import ADMIN
from tests.support.harness import get_error
from tests.support.ledgers import InMemoryLedger, create_record, replace_envelope

ROWS = {
    "a": ("Straße ÉTÉ 100%.png", "base64", "image/png"),
    "b": ("a_b.txt", "text", "Text/Plain; charset=utf-8"),
    "c": ("axb 100 İzmir.jpg", "url", "image/jpeg"),
    "d": ("a_b.png", "unknown", "image/png"),
}
EXPECTED_MATCHES = [
    ({"name": "STRASSE e\u0301té"}, "a"),
    ({"name": "100%"}, "a"),
    ({"name": "izmir"}, "c"),
    ({"name": "A_B"}, "b"),
    ({"media_type": "image/*"}, "ac"),
    ({"media_type": "text/plain"}, "b"),
    ({"media_type": "image/p"}, ""),
    ({"kind": "export"}, "ac"),
    ({"kind": "tool_result", "media_type": "image/*"}, ""),
    ({"export_failed": False}, "abc"),
    ({"unknown": "outcome"}, "d"),
]


def create_records(novo):
    records = []
    for request_id, (name, content_kind, media_type) in ROWS.items():
        record = create_record(novo, request_id, "owner")
        record = replace(record, status="stored", content_kind=content_kind, media_type=media_type, size=10)
        records.append(replace_envelope(record, name=name, is_rebuilt=content_kind == "unknown"))
    return records


async def assert_expected_matches(ledger):
    for fields, expected in EXPECTED_MATCHES:
        query = Query(**fields, limit=10)
        assert "".join(sorted(row.request_id for row in await ledger.find_first(query))) == expected, fields
        assert await ledger.get_totals(query) == (len(expected), 10 * len(expected))
        assert sum(usage.count for usage in await ledger.get_usage(query, None)) == len(expected)
    groups = await ledger.get_usage(Query(), "kind")
    assert {usage.group: usage.bytes for usage in groups} == {"export": 20, "tool_result": 10, None: 10}


def test_filters_sql_ledger_match_current_and_earlier_rows(novo, ledger_url):
    async def main():
        async with aclosing(open_ledger(ledger_url)) as ledger:
            await ledger.put(create_records(novo))
            await assert_expected_matches(ledger)
            await ledger.execute("UPDATE novo_deliveries SET folded_name = NULL")
            await assert_expected_matches(ledger)

    asyncio.run(main())


def test_filters_custom_ledger_match_same_rows(novo):
    ledger = InMemoryLedger()
    asyncio.run(ledger.put(create_records(novo)))
    asyncio.run(assert_expected_matches(ledger))


@pytest.mark.parametrize(
    "filters", [{"kind": "export"}, {"name": "a_b"}, {"media_type": "image/*"}, {"export_failed": False}]
)
def test_delete_unknown_value_keeps_row_and_raises(novo, make_harness, filters):
    ledger = InMemoryLedger()
    asyncio.run(ledger.put(create_records(novo)[-1:]))
    harness = make_harness(ledger=ledger)
    with pytest.raises(DeleteIncomplete, match="cannot be evaluated"):
        harness.run(lambda deliveries: deliveries.delete_matching(**filters))
    assert len(harness.records()) == 1


def test_api_usage_groups_and_rejects_invalid_filters(make_harness):
    harness = make_harness(admin_token=ADMIN, before_save=label_by_agent)
    harness.deliver("abc", agentId="acme")
    harness.deliver(b"abcde", agentId="zeta")
    for query in ("name=", "media_type=*/*", "media_type=text/plain%3Ba", "kind=", "held="):
        assert get_error(call_api(harness, "DELETE", f"/deliveries?{query}")) == (400, "invalid_request")
    assert get_error(call_api(harness, "GET", "/usage?group_by=label:")) == (400, "invalid_request")
    assert call_api(harness, "GET", "/usage?group_by=label:tenant&held=false").json()["data"] == [
        {"group": "acme", "count": 1, "bytes": 3},
        {"group": "zeta", "count": 1, "bytes": 5},
    ]
    empty_usage = call_api(harness, "GET", "/usage?label=tenant:none").json()
    assert empty_usage == {"data": [{"group": None, "count": 0, "bytes": 0}]}
    assert call_api(harness, "DELETE", "/deliveries?kind=tool_result").json() == {"deleted": 1}
    assert [item["kind"] for item in call_api(harness, "GET", "/deliveries").json()["data"]] == ["export"]
