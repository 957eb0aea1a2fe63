"""The number of requests for a read from a bucket. Each one is a round trip."""

import asyncio
import gc
import random
import threading
import tracemalloc

import pytest

from novo_adapters import FsspecAdapter
from novo_adapters._support import KIB, MIB
from novo_adapters.backends.s3 import S3Backend
from novo_adapters.backends.timeouts import idle_timeout
from novo_receiver.ledger.sql import SqlLedger
from novo_receiver.web import streaming
from tests.support.console import READ, TOKENS, ConsoleClient
from tests.support.harness import http
from tests.support.processes import wait_until

DATA = random.Random(16).randbytes(16 * MIB)


class RequestRecorder:
    """Records the requests for a delivery's file. Those that do not start at byte 0 block until `gate` is set."""

    def __init__(self):
        self.requests = []
        self.gate = threading.Event()
        self.gate.set()

    async def record(self, method, range_header):
        self.requests.append(range_header or method)
        if range_header and not range_header.startswith("bytes=0-"):
            while not self.gate.is_set():  # noqa: ASYNC110 (another thread sets it)
                await asyncio.sleep(0.01)


@pytest.fixture
def recorder(monkeypatch):
    recorder = RequestRecorder()
    request = S3Backend.request

    async def record_and_send(self, method, key, *arguments, **options):
        if key.startswith("run") and method in ("get_object", "head_object"):
            await recorder.record(method, options.get("Range"))
        return await request(self, method, key, *arguments, **options)

    monkeypatch.setattr(S3Backend, "request", record_and_send)
    yield recorder
    recorder.gate.set()


@pytest.fixture
def harness(make_harness, s3):
    return make_harness(**s3.settings(s3.create_unique_bucket()))


@pytest.mark.parametrize(("size", "filename"), [(1, "a.bin"), (40 * KIB, "page.html"), (MIB, "a.bin")])
def test_link_to_small_file_makes_one_request(harness, recorder, size, filename):
    assert harness.open(harness.deliver(DATA[:size], filename=filename)).content == DATA[:size]
    assert recorder.requests == [f"bytes=0-{MIB - 1}"]


def test_api_and_console_read_small_file_in_one_request(harness, make_harness, recorder):
    harness.deliver("small")
    [record] = harness.records()
    with_tokens = make_harness(**harness.settings, **TOKENS)
    assert "small" in ConsoleClient(with_tokens).read(f"delivery?key={record.key}")
    content = f"{with_tokens.url}/api/deliveries/{record.artifact_id}/content"
    assert http.get(content, headers={"Authorization": f"Bearer {READ}"}).text == "small"
    assert recorder.requests == ["bytes=0-65535", f"bytes=0-{MIB - 1}"]


def test_link_to_empty_file_returns_200(harness):
    response = harness.open(harness.deliver(b""))
    assert (response.status_code, response.content) == (200, b"")


def test_link_reads_only_bytes_it_sends(harness, recorder):
    verdict = harness.deliver(b"0123456789")
    etag = harness.open(verdict, "HEAD").headers["etag"]
    assert harness.open(verdict, headers={"If-None-Match": etag}).status_code == 304
    assert harness.open(verdict, headers={"Range": "bytes=2-3"}).content == b"23"
    assert recorder.requests == ["head_object"] * 3 + ["bytes=2-3"]


def test_stream_of_small_file_makes_one_request(harness, recorder):
    async def read(deliveries):
        [record] = await deliveries.list()
        return b"".join([chunk async for chunk in deliveries.stream(record)])

    harness.deliver(b"small")
    assert harness.run(read) == b"small"
    assert len(recorder.requests) == 1


def test_adapter_with_custom_read_is_called(make_harness, s3):
    class UppercaseAdapter(FsspecAdapter):
        async def read(self, key, start, end):
            return (await super().read(key, start, end)).upper()

    harness = make_harness(storage=UppercaseAdapter(f"s3://{s3.create_unique_bucket()}", endpoint_url=s3.url))
    assert harness.open(harness.deliver("quiet")).text == "QUIET"


def test_adapter_with_custom_size_is_called(make_harness, s3):
    class TrimmingAdapter(FsspecAdapter):
        async def size(self, key):
            return await super().size(key) - 3

    harness = make_harness(storage=TrimmingAdapter(f"s3://{s3.create_unique_bucket()}", endpoint_url=s3.url))
    assert harness.open(harness.deliver("text...")).text == "text"


def test_link_queries_ledger_and_store_concurrently(harness, recorder, monkeypatch):
    verdict = harness.deliver(DATA[:10], filename="Q3 (final).bin")
    steps = []
    find_rows = SqlLedger.find_by_artifact_ids

    async def record_and_find_rows(self, *arguments):
        steps.append("ledger queried")
        rows = await find_rows(self, *arguments)
        steps.append("ledger returned")
        return rows

    async def wait_for_ledger(method, range_header):
        steps.append("store queried")
        async with asyncio.timeout(2):
            while "ledger returned" not in steps:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    monkeypatch.setattr(SqlLedger, "find_by_artifact_ids", record_and_find_rows)
    monkeypatch.setattr(recorder, "record", wait_for_ledger)
    assert "Q3%20%28final%29.bin" in harness.open(verdict).headers["content-disposition"]
    assert steps.index("store queried") < steps.index("ledger returned")


@pytest.mark.limits(read_ahead_threshold=60, read_chunk_ttl=60)
class TestReadAhead:
    @pytest.fixture
    def video(self, harness, recorder):
        return harness.deliver(DATA, kind="url")

    def test_read_ahead_for_fast_client_reads_four_ranges(self, harness, video, recorder, pool):
        recorder.gate.clear()
        reading = pool.submit(harness.open, video)
        wait_until(lambda: len(recorder.requests) == 5)
        recorder.gate.set()
        assert reading.result().content == DATA
        ranges = [[int(bound) for bound in range_header[6:].split("-")] for range_header in recorder.requests]
        assert sum(last + 1 - first for first, last in ranges) == len(DATA)

    @pytest.mark.parametrize("overrides", [{"read_ahead_threshold": 0}, {"max_read_bytes": 4 * MIB}])
    def test_read_ahead_for_slow_client_or_small_budget_is_disabled(self, make_harness, s3, recorder, pool, overrides):
        harness = make_harness(limits=overrides, **s3.settings(s3.create_unique_bucket()))
        video = harness.deliver(DATA, kind="url")
        recorder.gate.clear()
        reading = pool.submit(harness.open, video)
        wait_until(lambda: len(recorder.requests) >= 2)
        harness.open(video, "HEAD")  # By the time of its response, any other read would have begun.
        assert recorder.requests[2:] == ["head_object"]
        recorder.gate.set()
        assert reading.result().content == DATA

    @pytest.mark.parametrize("read_size", [1, 2 * KIB], ids=["within a chunk", "between chunks"])
    @pytest.mark.limits(read_chunk_ttl=0.05)
    def test_read_ahead_for_paused_client_is_cancelled(self, limits, read_size):
        """No socket is used, since its buffers would accept megabytes for a paused client."""
        cancelled = asyncio.Queue()
        unblocked = asyncio.Event()

        async def source(start, end):
            try:
                if start > KIB:
                    await unblocked.wait()
            except asyncio.CancelledError:
                cancelled.put_nowait(start)
                raise
            yield DATA[start:end]

        async def pause_and_resume():
            budget = streaming.ReadBudget(limits)
            body = streaming.ChunkedRange(source, 0, 64 * KIB, budget, may_read_ahead=True)
            body.set_first_chunk(DATA[:KIB])
            data = await body.read(KIB) + await body.read(read_size)
            for _ in range(3):
                await asyncio.wait_for(cancelled.get(), 5)
            assert budget.free_bytes == limits.max_read_bytes, "all of its memory should be free"
            unblocked.set()
            while body.remaining:
                data += await body.read(KIB)
            return data

        assert asyncio.run(pause_and_resume()) == DATA[: 64 * KIB]

    def test_read_ahead_memory_is_freed_without_garbage_collector(self, limits, stack):
        async def source(start, end):
            async with idle_timeout(15):
                chunk = bytes(end - start)
                if start > 8 * MIB:
                    await asyncio.Event().wait()
            yield chunk

        async def read_and_disconnect():
            body = streaming.ChunkedRange(source, 0, 64 * MIB, streaming.ReadBudget(limits), may_read_ahead=True)
            for _ in range(2 * 4 + 1):  # into the third chunk
                await body.read(MIB)
                await asyncio.sleep(0)
            body.release()
            await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
            return tracemalloc.get_traced_memory()[0]

        gc.disable()
        stack.callback(gc.enable)
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        assert asyncio.run(read_and_disconnect()) < 3 * MIB
