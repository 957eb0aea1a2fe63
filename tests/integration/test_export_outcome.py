"""`export_failed` and `duration_ms`, after disconnects, errors, rescues and duplicates."""

import asyncio
import threading
import time

import pytest
from prometheus_client import CollectorRegistry
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount

from novo_adapters._support import MIB
from novo_receiver.telemetry.report import Report
from novo_receiver.web.results import DisconnectWatcher
from tests.support.connections import TIMEOUT, connect, raw_request
from tests.support.console import TOKENS, ConsoleClient
from tests.support.harness import http
from tests.support.ledgers import InMemoryLedger
from tests.support.processes import wait_until

pytestmark = [
    pytest.mark.usefixtures("short_timeouts", "no_background"),
    pytest.mark.limits(ledger_timeout=600, stall_timeout=600),  # A paused delivery must reach neither timeout.
]

TOKEN = "t" * 64


class PausingHook:
    def __init__(self):
        self.has_started = threading.Event()
        self.may_return = threading.Event()

    def __call__(self, *arguments):
        self.has_started.set()
        assert self.may_return.wait(TIMEOUT)


class PausingLedger(InMemoryLedger):
    """Pauses the write of a stored record."""

    def __init__(self, pause):
        super().__init__()
        self.pause = pause

    async def put(self, records):
        if any(record.status == "stored" for record in records):
            await asyncio.to_thread(self.pause)
        return await super().put(records)


@pytest.fixture
def hook(stack):
    hook = PausingHook()
    yield hook
    hook.may_return.set()


@pytest.fixture
def reports(monkeypatch):
    """The report of each request so far."""
    reports = []
    begin_report = Report.begin

    def record_report(report):
        reports.append(report)
        return begin_report(report)

    monkeypatch.setattr(Report, "begin", record_report)
    return reports


@pytest.fixture
def send_and_disconnect(novo, hook, reports):
    """Disconnect while `hook` is paused, and wait until the receiver has detected that."""

    def send(harness, delivery):
        with connect(harness.server) as connection:
            connection.sendall(raw_request(novo, delivery))
            assert hook.has_started.wait(TIMEOUT)
        wait_until(reports[0].is_client_disconnected)

    return send


def mount_behind_middleware(receiver):
    middleware = Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    return Starlette(routes=[Mount("/", receiver)], middleware=[middleware], lifespan=receiver.lifespan)


def rescue(harness):
    [record] = harness.records()
    harness.run(lambda deliveries: deliveries.retry(record))
    [rescued] = harness.records()
    assert rescued.status == "stored"
    return rescued


@pytest.mark.limits(disconnect_watch_delay=600)
def test_delivery_fast_and_healthy_has_no_watcher_task_or_extra_write(make_harness, events, monkeypatch):
    started_watchers = []
    monkeypatch.setattr(DisconnectWatcher, "_start_task", lambda watcher: started_watchers.append(watcher))
    written_statuses = []

    class RecordingLedger(InMemoryLedger):
        async def put(self, records):
            written_statuses.extend(record.status for record in records)
            return await super().put(records)

    harness = make_harness(ledger=RecordingLedger(), limits={"lease_renewal_interval": 600})
    assert harness.deliver("x").status == 200

    assert (started_watchers, written_statuses) == ([], ["working", "stored"])
    [record] = harness.records()
    [line] = events()
    assert (record.export_failed, line["export_failed"], "disconnected" in line) == (False, False, False)
    assert 0 < record.duration_ms <= line["duration_ms"]


@pytest.mark.parametrize("size", [10, MIB])
@pytest.mark.parametrize("wrap", [None, mount_behind_middleware])
def test_delivery_client_disconnect_is_stored_and_reported(
    make_harness, novo, hook, send_and_disconnect, events, caplog, wrap, size
):
    harness = make_harness(wrap=wrap, after_save=hook, read_token=TOKEN)
    registry = CollectorRegistry()
    harness.receiver.export_metrics(registry)
    delivery = novo.delivery(bytes(size))
    send_and_disconnect(harness, delivery)
    paused_at = time.perf_counter()
    assert harness.records()[0].duration_ms is None
    min_duration_ms = (time.perf_counter() - paused_at) * 1000
    hook.may_return.set()
    wait_until(events)

    [line] = events()
    assert (line["outcome"], line["export_failed"], line["disconnected"]) == ("stored", True, True)
    assert [record.levelname for record in caplog.records if '"disconnected"' in record.getMessage()] == ["WARNING"]
    assert registry.get_sample_value("novo_receiver_client_disconnects_total") == 1

    assert harness.open(harness.send(delivery)).content == bytes(size)  # A later replay does not change the row.
    [fields] = http.get(f"{harness.url}/api/deliveries", headers={"Authorization": f"Bearer {TOKEN}"}).json()["data"]
    assert (fields["status"], fields["export_failed"]) == ("stored", True)
    assert min_duration_ms <= fields["duration_ms"] <= line["duration_ms"]


def test_console_delivery_page_after_disconnect_shows_failed_export(
    make_harness, novo, hook, send_and_disconnect, events
):
    harness = make_harness(after_save=hook, **TOKENS)
    send_and_disconnect(harness, novo.delivery("x"))
    hook.may_return.set()
    wait_until(events)

    page = ConsoleClient(harness).read(f"delivery?key={harness.records()[0].key}")
    assert "The export failed: Novo had stopped waiting" in page
    assert "Novo had disconnected before the response. The export took " in page
    assert "HTTP 200" not in page


def test_delivery_disconnect_during_final_write_corrects_row(make_harness, novo, hook, send_and_disconnect, events):
    harness = make_harness(ledger=PausingLedger(hook))
    send_and_disconnect(harness, novo.delivery("x"))
    hook.may_return.set()
    wait_until(events)

    assert [(record.status, record.export_failed) for record in harness.records()] == [("stored", True)]


@pytest.mark.parametrize("replica_count", [1, 2])
def test_duplicate_overlapping_disconnected_attempt_clears_export_failed(
    make_harness, novo, hook, send_and_disconnect, reports, pool, ledger_url, replica_count
):
    replicas = [make_harness(after_save=hook, ledger=ledger_url) for _ in range(replica_count)]
    delivery = novo.delivery("x")
    send_and_disconnect(replicas[0], delivery)
    proxy_retry = pool.submit(replicas[-1].send, delivery)
    wait_until(lambda: reports[-1].has_waited)
    hook.may_return.set()

    assert proxy_retry.result(TIMEOUT).status == 200
    assert [(record.status, record.export_failed) for record in replicas[0].records()] == [("stored", False)]


def test_duplicate_disconnect_does_not_fail_connected_attempt(make_harness, novo, hook, reports, pool, events):
    harness = make_harness(after_save=hook)
    delivery = novo.delivery("x")
    first_request = pool.submit(harness.send, delivery)
    assert hook.has_started.wait(TIMEOUT)
    with connect(harness.server) as connection:
        connection.sendall(raw_request(novo, delivery))
        wait_until(lambda: reports[-1].has_waited)
    wait_until(reports[-1].is_client_disconnected)
    hook.may_return.set()

    assert first_request.result(TIMEOUT).status == 200
    wait_until(lambda: len(events()) == 2)
    assert [record.export_failed for record in harness.records()] == [False]


@pytest.mark.parametrize("is_disconnected", [False, True])
def test_held_acknowledged_delivery_keeps_outcome_after_move(
    make_harness, novo, hook, send_and_disconnect, faulty_adapter, tmp_path, events, is_disconnected
):
    harness = make_harness(storage=faulty_adapter, fallback=tmp_path / "fallback", after_save=hook)
    faulty_adapter.refusals["save"] = 10**9
    if is_disconnected:
        send_and_disconnect(harness, novo.delivery("x"))
    hook.may_return.set()
    if not is_disconnected:
        assert harness.deliver("x").status == 200
    wait_until(events)
    [held] = harness.records()
    assert (held.status, held.export_failed) == ("held", is_disconnected)

    faulty_adapter.refusals.clear()
    moved = rescue(harness)
    assert (moved.export_failed, moved.duration_ms) == (is_disconnected, held.duration_ms)


@pytest.mark.parametrize("is_redelivered", [False, True])
def test_failed_export_stays_failed_after_rescue_but_not_redelivery(make_harness, novo, events, is_redelivered):
    errors = [RuntimeError("the hook failed")]

    def raise_once(artifact):
        if errors:
            raise errors.pop()

    harness = make_harness(before_save=raise_once)
    delivery = novo.delivery("x")
    assert harness.send(delivery).status == 500
    [failed] = harness.records()
    assert (failed.export_failed, events()[0]["export_failed"]) == (True, True)
    assert failed.duration_ms > 0

    if is_redelivered:
        assert harness.send(delivery).status == 200
        assert [record.export_failed for record in harness.records()] == [False]
    else:
        rescued = rescue(harness)
        assert (rescued.export_failed, rescued.duration_ms) == (True, failed.duration_ms)
        assert [line["export_failed"] for line in events("retry")] == [True]
