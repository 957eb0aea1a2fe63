"""The notice on every console page, and the rows behind its counts."""

import asyncio
import html
import re
import time
from contextlib import aclosing

import pytest

from novo_receiver import LedgerUnavailable, Query
from novo_receiver.ledger import Ledger, open_ledger, state
from novo_receiver.ledger.record import PastError
from tests.support.console import TOKENS, ConsoleClient
from tests.support.databases import execute
from tests.support.harness import http
from tests.support.ledgers import InMemoryLedger, create_record
from tests.support.processes import wait_until


def get_notice_links(response):
    """Map the text of each link in the notice to its URL."""
    notice = re.search(r'<ul id="attention".*?</ul>', response.text, re.DOTALL)[0]
    links = re.findall(r'<a href="(.*?)">(.*?)</a>', notice, re.DOTALL)
    return {html.unescape(re.sub(r"<.*?>", "", text)): url for url, text in links}


def wait_for_notice(console_client, expected_links, page=""):
    wait_until(lambda: get_notice_links(console_client.get(page)) == expected_links)


def test_query_waiting_each_state_matches_only_pending_retries(novo, ledger_url):
    error = PastError("storage_unavailable", "down", time.time())

    def receive(request_id):
        return state.from_record(create_record(novo, request_id, "owner"))

    def schedule(request_id):
        return state.fail(receive(request_id), error, retry_at=time.time() + 60)

    held = receive("held")
    entries = [
        receive("receiving"),
        state.fail(receive("lost"), error, retry_at=None),
        state.complete(state.resume(schedule("stored"), "owner"), state.RecordedResponse("id", "{}")),
        state.begin_deletion(schedule("deleting"), state.generate_background_owner()),
        schedule("scheduled"),
        state.fail(state.hold(held, held, time.time()), error, retry_at=time.time() + 60),
        state.resume(schedule("retrying"), state.generate_background_owner()),
        state.resume(schedule("redelivering"), "another-owner"),
        state.resume(receive("interrupted"), state.generate_background_owner()),
    ]
    records = [state.to_record(entry) for entry in entries]
    expected = {"scheduled", "held", "retrying", "redelivering", "interrupted"}
    query = Query(waiting=True, limit=100)

    async def check_ledger():
        async with aclosing(open_ledger(ledger_url)) as ledger:
            await ledger.put(records)
            assert {record.request_id for record in await ledger.find(query)} == expected
            assert await ledger.count_waiting() == await Ledger.count_waiting(ledger) == len(expected)

    asyncio.run(check_ledger())
    assert {record.request_id for record in records if query.matches(record)} == expected


@pytest.mark.limits(attention_check_ttl=0.1, attention_count_ttl=0.05)
@pytest.mark.parametrize("ledger_kind", ["sqlite", "custom"])
def test_notice_store_outage_links_to_waiting_deliveries(
    make_harness, faulty_adapter, short_timeouts, tmp_path, ledger_kind
):
    settings = {"ledger": InMemoryLedger(), "fallback": tmp_path / "held"} if ledger_kind == "custom" else {}
    harness = make_harness(storage=faulty_adapter, **settings, **TOKENS)
    console_client = ConsoleClient(harness)
    harness.deliver(b"x", filename="stored.txt")
    assert get_notice_links(console_client.get("health")) == {}

    faulty_adapter.refuse_everything()
    harness.deliver(b"y", filename="inline.txt")
    harness.deliver(b"z", filename="download.txt", kind="url")
    expected = {"Store “default”: unavailable": "./health", "2 deliveries to retry": "./?waiting=true"}
    for page in ("", "health", "attention", f"delivery?key={harness.records()[0].key}"):
        wait_for_notice(console_client, expected, page)
    health_page = console_client.get("health").text
    assert 'href="./?waiting=true">Held or waiting deliveries<' in health_page
    assert "2 deliveries</span>" in health_page
    assert set(re.findall(r'"name">(\w+\.txt)<', console_client.get("?waiting=true").text)) == {
        "inline.txt",
        "download.txt",
    }

    faulty_adapter.refusals.clear()
    wait_for_notice(console_client, {})


@pytest.mark.limits(health_check_timeout=600)
def test_notice_hanging_checks_do_not_block_pages(make_harness, faulty_adapter, tmp_path):
    async def hang():
        await asyncio.Event().wait()

    ledger = open_ledger(f"sqlite:///{tmp_path}/ledger.db")
    ledger.count_waiting = hang
    harness = make_harness(storage=faulty_adapter, ledger=ledger, **TOKENS)
    harness.deliver("x")
    faulty_adapter.silent = "check"
    faulty_adapter.calls.clear()
    console_client = ConsoleClient(harness)
    http.post(harness.endpoint)

    wait_for_notice(console_client, {"1 request rejected": "./health#rejections"})
    for _ in range(3):
        assert console_client.get().status_code == 200
    wait_until(lambda: "check" in faulty_adapter.calls)
    assert faulty_adapter.calls.count("check") == 1
    faulty_adapter.silent = False


@pytest.mark.limits(attention_check_ttl=0.1, attention_count_ttl=0.05)
def test_notice_ledger_outage_appears_on_error_page(make_harness, tmp_path):
    async def raise_error(*arguments):
        raise LedgerUnavailable("down")

    ledger = open_ledger(f"sqlite:///{tmp_path}/ledger.db")
    harness = make_harness(ledger=ledger, fallback=tmp_path / "held", **TOKENS)
    console_client = ConsoleClient(harness)
    ledger.fetch = ledger.execute = raise_error
    wait_until(lambda: "Ledger" in " ".join(get_notice_links(console_client.get("delivery?key=missing"))))


def test_notice_undelivered_events_links_to_each_state(make_harness):
    def raise_error(event):
        raise RuntimeError("down")

    harness = make_harness(on_event=raise_error, **TOKENS)
    harness.deliver("x")
    execute(
        harness.settings["ledger"],
        """INSERT INTO novo_events (change, target, type, key, artifact_id, created_at)
            VALUES ('change', 'on_event', 'delivery.deleted', 'key', 'id', strftime('%s', 'now'))""",
    )
    expected = {"1 event waiting": "./events?state=waiting", "1 event given up": "./events?state=given_up"}
    wait_for_notice(ConsoleClient(harness), expected)


@pytest.mark.limits(rejection_notice_duration=0)
def test_notice_old_rejection_appears_only_on_health_page(make_harness):
    harness = make_harness(**TOKENS)
    http.post(harness.endpoint)
    response = ConsoleClient(harness).get("health")
    assert "The request had no signature" in response.text
    assert get_notice_links(response) == {}


def test_notice_without_session_reveals_nothing(make_harness):
    harness = make_harness(**TOKENS)
    http.post(harness.endpoint)
    wait_for_notice(ConsoleClient(harness), {"1 request rejected": "./health#rejections"})
    response = http.get(f"{harness.url}/console/attention")
    assert response.status_code == 401
    assert "rejected" not in response.text
