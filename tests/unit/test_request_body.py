"""The budgets and timeouts of request bodies, with senders that the test controls chunk by chunk."""

import asyncio
import errno
import os
import tempfile
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from novo_adapters._support import KIB, MIB, timers
from novo_receiver import DeliveryError, SignatureScheme
from novo_receiver.content import body_reader
from novo_receiver.content.request_body import BodyReceiver, VerifiedBody
from novo_receiver.content.spool import Spool
from novo_receiver.protocol.signature import SignatureCheck
from tests.support.event_loop import run_in_event_loop, run_ready_tasks

SECRET = "secret"
CHUNK_BYTES = 128 * KIB
DATA = os.urandom(3 * MIB)  # It takes two pages of 2 MiB.

# One body of DATA fits in memory.
small_budget = pytest.mark.limits(max_unverified_bytes=4 * MIB)
# Every body is spooled, and the capacity of the spool is `max_body_bytes`.
small_spool = pytest.mark.limits(max_unverified_bytes=0, max_spool_bytes=0)


@asynccontextmanager
async def open_body(body):
    try:
        yield await body.receive()
    finally:
        body.release()


class Sender:
    """Sends `data`. With `pause_at`, it stops there until `resume` is set."""

    def __init__(self, body_receiver, data=DATA, *, secret=SECRET, pause_at=None, declared=None, check=SignatureCheck):
        self.data = data
        self.sent = 0
        self.pause_at = pause_at
        self.paused = asyncio.Event()
        self.resume = asyncio.Event()
        self.is_disconnected = False
        header = SignatureScheme().sign(data, secret)
        signature = check(header, "", [SECRET], SignatureScheme(), 300)
        self.body = open_body(VerifiedBody(body_receiver, self.receive, declared or len(data), signature))

    async def receive(self):
        if self.sent == self.pause_at:
            self.paused.set()
            await self.resume.wait()
        if self.is_disconnected:
            return {"type": "http.disconnect"}
        end = self.sent + CHUNK_BYTES
        if self.pause_at and self.sent < self.pause_at < end:
            end = self.pause_at
        chunk = self.data[self.sent : end]
        self.sent += len(chunk)
        return {"type": "http.request", "body": chunk, "more_body": self.sent < len(self.data)}

    async def deliver(self):
        """Return "intact" or the error code."""
        try:
            async with self.body as body:
                assert body == self.data
        except DeliveryError as error:
            return error.code
        return "intact"

    async def start(self):
        task = asyncio.create_task(self.deliver())
        await self.paused.wait()
        return task


@pytest.fixture
def body_receiver(limits):
    return BodyReceiver(8 * MIB, limits)


@pytest.fixture
def spooled_files(monkeypatch):
    """The temporary files that were opened."""
    files = []

    def open_and_record(real=tempfile.TemporaryFile, **options):
        files.append(real(**options))
        return files[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", open_and_record)
    return files


@small_budget
@run_in_event_loop
async def test_body_over_budget_is_spooled_and_releases_memory(body_receiver, spooled_files):
    large = Sender(body_receiver, DATA * 2, pause_at=5 * MIB)
    delivery_task = await large.start()
    assert [os.fstat(file.fileno()).st_size for file in spooled_files] == [5 * MIB]

    assert await Sender(body_receiver).deliver() == "intact"
    assert len(spooled_files) == 1
    large.resume.set()
    assert await delivery_task == "intact"
    while not spooled_files[0].closed:  # noqa: ASYNC110 (a thread closes it)
        await asyncio.sleep(0.01)


@small_budget
@run_in_event_loop
async def test_bodies_in_parallel_share_one_budget(body_receiver, spooled_files):
    await Sender(body_receiver, pause_at=2 * MIB + CHUNK_BYTES).start()
    assert await Sender(body_receiver).deliver() == "intact"
    assert len(spooled_files) == 1


@pytest.mark.parametrize("outcome", ["intact", "signature_mismatch", "body_incomplete", "cancelled"])
@small_budget
@run_in_event_loop
async def test_body_with_any_outcome_releases_budget(body_receiver, spooled_files, outcome):
    secret = "wrong" if outcome == "signature_mismatch" else SECRET
    first = Sender(body_receiver, secret=secret, pause_at=2 * MIB)
    delivery_task = await first.start()
    first.is_disconnected = outcome == "body_incomplete"
    if outcome == "cancelled":
        delivery_task.cancel()
        await asyncio.wait([delivery_task])
    else:
        first.resume.set()
        assert await delivery_task == outcome

    assert await Sender(body_receiver).deliver() == "intact"
    assert spooled_files == []


@small_budget
@run_in_event_loop
async def test_body_when_verified_releases_unverified_budget(body_receiver, spooled_files):
    async with Sender(body_receiver).body:
        assert await Sender(body_receiver).deliver() == "intact"
    assert spooled_files == []


@small_budget
@run_in_event_loop
async def test_body_with_large_content_length_reserves_only_received_bytes(body_receiver, spooled_files):
    for _ in range(5):
        await Sender(body_receiver, secret="wrong", declared=8 * MIB, pause_at=60 * KIB).start()
    assert await Sender(body_receiver).deliver() == "intact"
    assert spooled_files == []


@run_in_event_loop
async def test_body_longer_than_declared_is_accepted_up_to_limit(body_receiver):
    assert await Sender(body_receiver, declared=1000).deliver() == "intact"
    assert await Sender(body_receiver, DATA * 3, declared=1000).deliver() == "body_too_large"


@small_budget
@run_in_event_loop
async def test_body_longer_than_declared_is_spooled(body_receiver, spooled_files):
    await Sender(body_receiver, declared=1000, pause_at=2 * MIB).start()
    assert [os.fstat(file.fileno()).st_size for file in spooled_files] == [2 * MIB]


@small_spool
@run_in_event_loop
async def test_spool_after_rejected_bodies_is_released(body_receiver):
    for _ in range(3):
        assert await Sender(body_receiver, secret="wrong").deliver() == "signature_mismatch"
    assert await Sender(body_receiver).deliver() == "intact"


@small_spool
@run_in_event_loop
async def test_spool_when_full_evicts_only_oldest_body(body_receiver):
    oldest = await Sender(body_receiver, DATA * 2, pause_at=4 * MIB).start()
    newer = Sender(body_receiver, pause_at=2 * MIB)
    delivery_task = await newer.start()
    assert await Sender(body_receiver).deliver() == "intact"
    assert await oldest == "overloaded"
    newer.resume.set()
    assert await delivery_task == "intact"


def test_spool_on_chunk_after_eviction_evicts_no_other_body():
    class Body:
        size = 6
        is_receiving = True

        def evict(self):
            self.is_receiving = False

    spool = Spool(capacity=10, prefer_disk=False)
    older = Body()
    newer = Body()
    for body in (older, newer, older):
        spool.reserve(body)
    assert (older.is_receiving, newer.is_receiving) == (False, True)


@small_spool
@run_in_event_loop
async def test_spool_when_full_keeps_verified_body(body_receiver):
    async with Sender(body_receiver).body as body:
        assert await Sender(body_receiver, DATA * 2, secret="wrong").deliver() == "overloaded"
        assert body == DATA
    assert await Sender(body_receiver, DATA * 2).deliver() == "intact"


@small_spool
@run_in_event_loop
async def test_body_on_full_disk_raises_overloaded(body_receiver, monkeypatch):
    def fail(**options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", fail)
    with pytest.raises(DeliveryError, match="cannot buffer the request body: No space left"):
        await Sender(body_receiver).body.__aenter__()


@pytest.mark.parametrize(("budget_bytes", "size"), [(8 * MIB, 3 * MIB), (0, 2 * CHUNK_BYTES)], ids=["memory", "disk"])
@run_in_event_loop
async def test_body_end_is_read_without_waiting_for_thread(limits, budget_bytes, size):
    """Otherwise uvicorn would drop it, when the client disconnects right after the last byte."""
    may_hash = threading.Event()

    class BlockingCheck(SignatureCheck):
        def update(self, chunk):
            may_hash.wait(20)
            super().update(chunk)

    body_receiver = BodyReceiver(8 * MIB, replace(limits, max_unverified_bytes=budget_bytes))
    sender = Sender(body_receiver, DATA[:size], check=BlockingCheck)
    delivery_task = asyncio.create_task(sender.deliver())
    await run_ready_tasks()
    sent_before_any_hashing = sender.sent
    may_hash.set()
    assert await delivery_task == "intact"
    assert sent_before_any_hashing == size


@run_in_event_loop
async def test_large_body_with_live_view_is_freed(body_receiver):
    async with Sender(body_receiver).body as body:
        assert body == DATA
    assert body == bytes(len(DATA))


@pytest.mark.parametrize("size", [100 * KIB, 3 * MIB])
@small_budget
@run_in_event_loop
async def test_bodies_over_both_budgets_are_spooled_without_waiting(spooled_files, limits, size):
    limits = replace(limits, max_verified_bytes=size * 3 // 2)
    if size < MIB:
        limits = replace(limits, max_unverified_bytes=size * 5 // 2)
    body_receiver = BodyReceiver(100 * MIB, limits)
    for _ in range(2):  # The second iteration shows that every reservation was released.
        spooled_files.clear()
        async with AsyncExitStack() as exit_stack:
            for _ in range(10):
                assert await exit_stack.enter_async_context(Sender(body_receiver, DATA[:size]).body) == DATA[:size]
            assert len(spooled_files) == {100 * KIB: 7, 3 * MIB: 8}[size]


@pytest.mark.parametrize("sent", [0, 10, MIB])
@pytest.mark.limits(body_idle_timeout=0.02)
@run_in_event_loop
async def test_body_from_idle_client_times_out(body_receiver, sent):
    with pytest.raises(DeliveryError, match=f"idle for 0.02 s, after {sent} bytes"):
        await Sender(body_receiver, pause_at=sent).body.__aenter__()


@run_in_event_loop
async def test_body_with_progress_is_limited_by_total_timeout(limits):
    class EndlessSender(Sender):
        async def receive(self):
            await asyncio.sleep(0.001)
            return {"type": "http.request", "body": b"x", "more_body": True}

    body_receiver = BodyReceiver(8 * MIB, replace(limits, body_timeout=0.05))
    with pytest.raises(DeliveryError, match=r"timed out after 0\.05 s"):
        await EndlessSender(body_receiver).body.__aenter__()


@run_in_event_loop
async def test_body_with_progress_outlasts_idle_timeout(limits, monkeypatch):
    class SlowSender(Sender):
        """Takes 10 s for each of its 24 chunks."""

        async def receive(self):
            clock.monotonic = lambda: 10 * self.sent / CHUNK_BYTES
            timers.Timer(0).start(lambda: None)  # Makes the event loop check every timer now.
            await run_ready_tasks()
            return await super().receive()

    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(body_reader, "time", clock)
    monkeypatch.setattr(timers, "time", clock)
    assert await SlowSender(BodyReceiver(8 * MIB, limits)).deliver() == "intact"
