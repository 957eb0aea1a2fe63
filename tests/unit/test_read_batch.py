import asyncio
import threading

import pytest

from novo_adapters.backends.base import FilePrefix
from novo_adapters.backends.local.read_batch import ReadBatcher
from novo_adapters.backends.timeouts import StoreThreadPool
from novo_adapters.limits import AdapterLimits

PREFIX = FilePrefix(1, b"x")


class CountingThreadPool(StoreThreadPool):
    call_count = 0

    def start(self, function):
        self.call_count += 1
        return super().start(function)


@pytest.fixture
def read_blocked():
    """A read that blocks until the end of the test."""
    release = threading.Event()
    yield release.wait
    release.set()


def read_missing():
    raise FileNotFoundError


def test_read_batcher_concurrent_reads_share_one_call_and_keep_their_results():
    threads = CountingThreadPool(AdapterLimits())

    async def read_concurrently():
        batcher = ReadBatcher(threads, split_delay=60)
        futures = [batcher.submit(read) for read in (lambda: PREFIX, read_missing, lambda: FilePrefix(2, b"yz"))]
        return await asyncio.gather(*futures, return_exceptions=True)

    first, second, third = asyncio.run(read_concurrently())
    assert (first, type(second), third) == (PREFIX, FileNotFoundError, (2, b"yz"))
    assert threads.call_count == 1


def test_read_batcher_cancelled_read_is_skipped():
    calls = []

    async def cancel_first_read():
        batcher = ReadBatcher(StoreThreadPool(AdapterLimits()), split_delay=60)
        batcher.submit(lambda: calls.append("cancelled")).cancel()
        return await batcher.submit(lambda: PREFIX)

    assert asyncio.run(cancel_first_read()) == PREFIX
    assert calls == []


def test_read_batcher_blocked_read_blocks_no_earlier_or_later_read(read_blocked):
    async def read_around_blocked_read():
        batcher = ReadBatcher(StoreThreadPool(AdapterLimits(idle_timeout=60)), split_delay=0.05)
        earlier, blocked, later = [batcher.submit(read) for read in (lambda: PREFIX, read_blocked, lambda: PREFIX)]
        async with asyncio.timeout(30):
            results = [await earlier, await later, await batcher.submit(lambda: PREFIX)]
        return results, blocked.done()

    assert asyncio.run(read_around_blocked_read()) == ([PREFIX] * 3, False)


@pytest.mark.parametrize("split_delay", [0.001, 60])
def test_read_batcher_blocked_reads_time_out(read_blocked, split_delay):
    async def read_frozen_disk():
        batcher = ReadBatcher(StoreThreadPool(AdapterLimits(idle_timeout=0.05)), split_delay)
        return await asyncio.gather(*(batcher.submit(read_blocked) for _ in range(3)), return_exceptions=True)

    assert [type(result) for result in asyncio.run(read_frozen_disk())] == [TimeoutError] * 3


def test_read_batcher_thread_limit_fails_the_read(monkeypatch):
    def fail_to_start(thread):
        raise RuntimeError("can't start new thread")

    async def read_without_threads():
        batcher = ReadBatcher(StoreThreadPool(AdapterLimits()), split_delay=0.001)
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", fail_to_start)
            with pytest.raises(RuntimeError, match="new thread"):
                await batcher.submit(lambda: PREFIX)
        return await batcher.submit(lambda: PREFIX)

    assert asyncio.run(read_without_threads()) == PREFIX
