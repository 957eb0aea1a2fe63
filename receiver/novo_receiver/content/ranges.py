"""Reads a file in order, with parallel range requests if one connection to its origin is slow.

A download has up to three phases:

1. One request for the whole file, until a range ahead of it is complete. A known origin skips this phase.
2. Range requests, until the end of the file, or until they fail or are too slow.
3. The whole-file request again, for whatever remains. So no download depends on range requests.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Protocol

from novo_adapters._support import MIB
from novo_adapters.verify import Chunks
from novo_receiver.content.budget import ByteBudget, Reservation
from novo_receiver.content.errors import DownloadFailed
from novo_receiver.content.origins import ConnectionSpeed, OriginProfile
from novo_receiver.limits import Limits
from novo_receiver.telemetry.log import log

REQUIRED_SPEEDUP = 2  # Range requests are abandoned if they miss this by more than `range_grace_period`.
KEEP_ALIVE_BYTES = 2 * MIB  # The server sees no progress until much of the socket buffers has drained.


class RemoteFile(Protocol):
    size: int
    origin: OriginProfile
    supports_ranges: bool
    """According to the latest response to `fetch_remainder`."""

    @property
    def has_spare_url(self) -> bool:
        """Whether the file can still be downloaded if range requests consume a single-use URL."""

    def fetch_remainder(self, start: int) -> Chunks: ...

    def fetch_range(self, start: int, end: int) -> Chunks: ...


class ParallelRangeReader:
    def __init__(self, file: RemoteFile, position: int, range_slots: ByteBudget, limits: Limits) -> None:
        self._file = file
        self._position = position
        self._range_slots = range_slots
        self._limits = limits
        self._primary: _PrimaryConnection | None = None
        self._window: _RangeWindow | None = None

    async def stream(self) -> Chunks:
        try:
            if self._can_skip_primary():
                self._window = self._open_window(has_primary=False)
            if self._window is None:
                while not await self._have_ranges_overtaken():
                    if not (chunk := await self._read_primary()):
                        return
                    yield chunk
            assert self._window is not None
            try:
                while self._position < self._file.size:
                    yield await self._read_window(self._window)
                self._window.record_result()
                return
            except DownloadFailed as failure:
                log(logging.INFO, "ranges_abandoned", offset=self._position, cause=str(failure))
                self._file.origin.record_range_failure()
            await self._window.aclose()
            while chunk := await self._read_primary():
                yield chunk
        finally:
            await self._close()

    async def _close(self) -> None:
        try:
            if self._window is not None:
                await self._window.aclose()
        finally:
            if self._primary is not None:
                await self._primary.aclose()

    def _can_skip_primary(self) -> bool:
        """Every range must be requested at once: only an open response outlives the expiry of its URL."""
        origin = self._file.origin
        fits_in_window = self._file.size - self._position <= origin.max_ranges * self._limits.range_bytes
        return fits_in_window and self._file.has_spare_url and not origin.has_failed_ranges

    async def _have_ranges_overtaken(self) -> bool:
        if self._window is not None:
            await self._window.discard_before(self._position)
            return self._window.has_complete_range(self._position)
        if self._file.supports_ranges and self._primary is not None:
            if speed := self._primary.get_slow_speed():
                self._file.origin.record_slow_connection(speed)
            self._window = self._open_window(has_primary=True)
        return False

    def _open_window(self, *, has_primary: bool) -> "_RangeWindow | None":
        """Request the first ranges, unless they would not help or no slot is free."""
        limits = self._limits
        origin = self._file.origin
        speed = origin.slow_speed
        if speed is None or origin.is_throttled:
            return None
        start = self._position
        if has_primary:  # It receives this much before the first range does.
            start += min(int(speed.latency * speed.bytes_per_second), limits.range_bytes)
        remaining_bytes = self._file.size - start
        min_range_bytes = limits.range_bytes if origin.has_failed_ranges else limits.min_range_bytes
        range_count = min(remaining_bytes // min(min_range_bytes, limits.range_bytes), origin.max_ranges)
        if range_count < 2 or not (slot := self._range_slots.try_reserve(1)):
            return None
        range_bytes = min(math.ceil(remaining_bytes / range_count), limits.range_bytes)
        return _RangeWindow(self._file, start, range_bytes, speed, slot, limits)

    async def _read_primary(self) -> bytes:
        if self._primary is None:
            self._primary = _PrimaryConnection(self._file.fetch_remainder(self._position), self._position, self._limits)
        chunk = await self._primary.read(self._position)
        self._position += len(chunk)
        return chunk

    async def _read_window(self, window: "_RangeWindow") -> bytes:
        if self._primary is not None:
            await self._primary.keep_alive(self._position)
        chunk = await window.read(self._position)
        self._position += len(chunk)
        return chunk


class _TimedCursor:
    """Reads consecutive chunks, can skip forward, and measures how long it waits."""

    def __init__(self, read_next_chunk: Callable[[], Awaitable[bytes]], offset: int) -> None:
        self.offset = offset
        """The end of the latest chunk."""
        self.waited_seconds = 0.0
        self.idle_seconds = 0.0
        self._read_next_chunk = read_next_chunk
        self._chunk = b""

    async def read(self, position: int) -> bytes:
        """Return the bytes from `position` to the end of their chunk, or `b""` if the stream ends before it."""
        while self.offset <= position:
            started_at = time.monotonic()
            idle_time_at_start = _get_idle_time()
            self._chunk = await self._read_next_chunk()
            self.waited_seconds += time.monotonic() - started_at
            self.idle_seconds += _get_idle_time() - idle_time_at_start
            if not self._chunk:
                return b""
            self.offset += len(self._chunk)
        unread_bytes = self.offset - position
        return self._chunk[-unread_bytes:]


class _PrimaryConnection:
    """The request for the rest of the file."""

    def __init__(self, chunks: Chunks, offset: int, limits: Limits) -> None:
        self.aclose = chunks.aclose
        self._cursor = _TimedCursor(partial(anext, chunks, b""), offset)
        self._limits = limits
        self._latency: float | None = None
        self._measured_from = offset
        self._last_read_at = 0.0
        self._failure: DownloadFailed | None = None

    def get_slow_speed(self) -> ConnectionSpeed | None:
        """Return None if the connection is fast, or has not been measured for long enough."""
        cursor = self._cursor
        measured_bytes = cursor.offset - self._measured_from
        if self._latency is None or cursor.idle_seconds < self._limits.rate_measurement_period:
            return None
        if not 0 < measured_bytes < cursor.idle_seconds * self._limits.fast_download_bytes_per_second:
            return None
        return ConnectionSpeed(self._latency, measured_bytes / cursor.waited_seconds)

    async def read(self, position: int) -> bytes:
        if self._failure:
            raise self._failure
        cursor = self._cursor
        chunk = await cursor.read(position)
        if self._latency is None:  # The first read measures latency, not throughput.
            self._latency = cursor.waited_seconds
            self._measured_from = cursor.offset
            cursor.waited_seconds = cursor.idle_seconds = 0
        self._last_read_at = time.monotonic()
        return chunk

    async def keep_alive(self, position: int) -> None:
        """Periodically discard some of the bytes before `position`.

        A server closes an idle connection, and by then the URL may have expired with no way to renew it.
        """
        if time.monotonic() - self._last_read_at >= self._limits.download_keep_alive_interval:
            try:
                await self._cursor.read(min(self._cursor.offset + KEEP_ALIVE_BYTES, position))
            except DownloadFailed as failure:  # It is raised only if the range requests fail too.
                self._failure = failure
            self._last_read_at = time.monotonic()


class _RangeWindow:
    """A sliding window of range requests, which holds a slot until it is closed."""

    def __init__(
        self, file: RemoteFile, start: int, range_bytes: int, speed: ConnectionSpeed, slot: Reservation, limits: Limits
    ) -> None:
        self._file = file
        self._start = start
        self._range_bytes = range_bytes
        self._speed = speed
        self._slot = slot
        self._limits = limits
        self._cursor = _TimedCursor(self._read_next_chunk, start)
        self._requests: deque[_RangeRequest] = deque()
        self._sample: _RangeRequest | None = None
        """The first range that was read. It shows whether one connection is still slow."""
        self._next_start = start
        self._add_requests()

    def has_complete_range(self, position: int) -> bool:
        return bool(self._requests) and self._requests[0].start <= position and self._requests[0].is_complete

    async def discard_before(self, position: int) -> None:
        while self._requests and self._requests[0].end <= position:
            await self._requests[0].aclose()
            self._cursor.offset = self._requests.popleft().end
        if not self._requests:
            self._slot.release()

    async def read(self, position: int) -> bytes:
        """Raise `DownloadFailed` if a range fails, or if the total wait misses `REQUIRED_SPEEDUP`."""
        limits = self._limits
        allowed_seconds = self._speed.estimate_duration((position - self._start) // REQUIRED_SPEEDUP)
        timeout = limits.range_grace_period + allowed_seconds - self._cursor.waited_seconds
        try:
            async with asyncio.timeout(min(timeout, limits.range_wait_timeout)):
                return await self._cursor.read(position)
        except TimeoutError:
            raise DownloadFailed("the range requests were too slow") from None

    def record_result(self) -> None:
        """Update the origin's profile, after the last range has been read."""
        origin = self._file.origin
        if self._cursor.idle_seconds > self._speed.estimate_duration(self._file.size - self._start):
            origin.record_range_failure()
            return
        origin.record_range_success()
        assert self._sample is not None
        sample_bytes = self._sample.end - self._sample.start
        if sample_bytes < self._sample.idle_seconds * self._limits.fast_download_bytes_per_second:
            origin.record_slow_connection(self._speed)
        else:
            origin.clear_speed()

    async def aclose(self) -> None:
        self._slot.release()
        for request in self._requests:
            request.task.cancel()
        while self._requests:
            await self._requests.popleft().aclose()

    async def _read_next_chunk(self) -> bytes:
        if self._cursor.offset == self._requests[0].end:
            await self._requests.popleft().aclose()
        self._sample = self._sample or self._requests[0]
        self._add_requests()
        return await self._requests[0].read()

    def _add_requests(self) -> None:
        while self._next_start < self._file.size and len(self._requests) < self._file.origin.max_ranges:
            end = min(self._next_start + self._range_bytes, self._file.size)
            self._requests.append(_RangeRequest(self._file, self._next_start, end))
            self._next_start = end


class _RangeRequest:
    """Buffers one range without back-pressure, so that its connection is never idle."""

    def __init__(self, file: RemoteFile, start: int, end: int) -> None:
        self.start = start
        self.end = end
        self.is_complete = False
        self.idle_seconds = 0.0
        self._queue: asyncio.Queue[bytes | DownloadFailed] = asyncio.Queue()
        self.task = asyncio.create_task(self._enqueue_chunks(file))

    async def read(self) -> bytes:
        item = await self._queue.get()
        if isinstance(item, DownloadFailed):
            raise item
        return item

    async def aclose(self) -> None:
        """Cancel the request, and wait until its connection is released."""
        if self.task.cancel():
            await asyncio.wait([self.task])

    async def _enqueue_chunks(self, file: RemoteFile) -> None:
        idle_time_at_start = _get_idle_time()
        try:
            async with aclosing(file.fetch_range(self.start, self.end)) as chunks:
                async for chunk in chunks:
                    self.idle_seconds = _get_idle_time() - idle_time_at_start
                    self._queue.put_nowait(chunk)
            self.is_complete = True
        except Exception as error:  # No error here may fail the download. Another type's message may contain the URL.
            file.origin.record_range_failure()
            self._queue.put_nowait(error if isinstance(error, DownloadFailed) else DownloadFailed(type(error).__name__))


def _get_idle_time() -> float:
    """Return a clock that excludes CPU time. In a CPU-bound process, more connections would not help."""
    return time.monotonic() - time.process_time()
