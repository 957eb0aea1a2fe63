"""Streams a stored file, in bounded memory, to a client that may be slow, stall or disconnect."""

import asyncio
import logging
import math
import time
import traceback
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from weakref import WeakSet

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from novo_adapters._support import KIB
from novo_adapters._support.loops import LoopLocal
from novo_adapters.verify import Chunks
from novo_receiver.content.budget import ByteBudget, Reservation
from novo_receiver.delivery.errors import to_delivery_error
from novo_receiver.limits import Limits
from novo_receiver.telemetry import sentry
from novo_receiver.telemetry.log import log_limited
from novo_receiver.telemetry.report import get_error_fields

ReadRange = Callable[[int, int], Chunks]
"""`read_range(start, end)` yields the bytes `[start:end]` of one file."""

MIN_CHUNK_BYTES = 32 * KIB

# A chunk is sent in slices. The server buffers the last slices sent to a stalled client, and the application cannot
# free them. Large slices cost less CPU, so they are used below `busy_stream_count`.
LARGE_SLICE_BYTES = 256 * KIB
SMALL_SLICE_BYTES = 16 * KIB


class ReadBudget(ByteBudget):
    """The memory for chunks read from one store. No reader waits for it: chunks shrink as it fills."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits.max_read_bytes)
        self.limits = limits
        self.opening_count = 0
        """The reservations of files that are being opened."""
        self._all_budgets = _read_budgets.get()
        if limits.max_total_read_bytes is not None:
            self._all_budgets.add(self)

    def reserve_chunk(self, requested_size: int) -> Reservation:
        """Reserve up to `requested_size` bytes. `MIN_CHUNK_BYTES` is always available."""
        reader_count = self.reservation_count - self.opening_count  # Most opens need little of what they reserve.
        return self.force_reserve(self._compute_chunk_size(requested_size, reader_count))

    def reserve_for_open(self, requested_size: int) -> Reservation:
        """Like `reserve_chunk`, for a file whose size is not known yet. It does not reduce the readers' shares."""
        return _OpeningReservation(self, self._compute_chunk_size(requested_size, self.reservation_count))

    def try_reserve_read_ahead(self, size: int) -> Reservation | None:
        """Reserve `size` bytes only if half of the capacity stays free."""
        used_bytes = self.capacity - self.free_bytes
        if used_bytes + size > self.capacity // 2 or size > self._compute_shared_headroom():
            return None
        return self.force_reserve(size)

    def _compute_chunk_size(self, requested_size: int, reader_count: int) -> int:
        fair_share = self.capacity // 2 // (reader_count + 1)  # The other half is for new readers.
        available_bytes = max(min(self.free_bytes, fair_share, self._compute_shared_headroom()), MIN_CHUNK_BYTES)
        return min(requested_size, available_bytes)

    def _compute_shared_headroom(self) -> int:
        """Return half of what all stores leave free of `max_total_read_bytes`. The rest is for new readers."""
        if self.limits.max_total_read_bytes is None:
            return self.capacity
        used_bytes = sum(budget.capacity - budget.free_bytes for budget in self._all_budgets)
        return (self.limits.max_total_read_bytes - used_bytes) // 2


class _OpeningReservation(Reservation):
    __slots__ = ("_read_budget",)

    def __init__(self, budget: ReadBudget, size: int) -> None:
        super().__init__(budget, size)
        self._read_budget = budget
        budget.opening_count += 1

    def release(self) -> None:
        if not self._is_released:
            self._read_budget.opening_count -= 1
        super().release()


_read_budgets = LoopLocal(WeakSet[ReadBudget])


class _ReadAhead:
    """One read in its own task. A task can survive in a reference cycle, so it must not reference the bytes."""

    def __init__(self, read_chunk: Callable[[], Awaitable[bytes]], reservation: Reservation) -> None:
        self.reservation = reservation
        self._results: list[bytes] = []
        self._task = asyncio.create_task(self._run(read_chunk))

    async def wait_for_chunk(self) -> bytes:
        await self._task
        return self._results.pop()

    def cancel(self) -> None:
        self._task.cancel()
        self._results.clear()
        self.reservation.release()

    async def _run(self, read_chunk: Callable[[], Awaitable[bytes]]) -> None:
        try:
            self._results.append(await read_chunk())
        except asyncio.CancelledError as error:
            traceback.clear_frames(error.__traceback__)  # The frames reference the bytes received so far.
            raise


class ChunkedRange:
    """The bytes `[start:end]` of a file, read from the store in chunks and consumed in slices.

    A chunk expires after `read_chunk_ttl`. Its unconsumed bytes and all read-ahead are then discarded,
    and are read again on demand.
    """

    def __init__(
        self, source: ReadRange, start: int, end: int, budget: ReadBudget, *, may_read_ahead: bool = False
    ) -> None:
        self.remaining = end - start
        self.limits = budget.limits
        self._read_range = source
        self._end = end
        self._budget = budget
        self._may_read_ahead = may_read_ahead
        self._next_chunk_size = self.limits.max_read_chunk_bytes
        self._chunk = b""
        self._chunk_offset = 0
        self._chunk_loaded_at = -math.inf
        self._reservation: Reservation | None = None
        self._read_aheads: deque[_ReadAhead] = deque()
        self._expiry_timer: asyncio.TimerHandle | None = None

    def set_first_chunk(self, chunk: bytes) -> None:
        """Use `chunk`, which the caller has already read, as the start of the range."""
        self._next_chunk_size = len(chunk)
        self._set_chunk(chunk, self._budget.force_reserve(len(chunk)))

    async def read(self, max_size: int) -> bytes:
        """Return up to `max_size` bytes. They are a copy, because a view would keep the chunk alive."""
        if not self._chunk:
            await self._load_next_chunk()
        data = self._chunk[self._chunk_offset : self._chunk_offset + max_size]
        self._chunk_offset += len(data)
        self.remaining -= len(data)
        if self._chunk_offset == len(self._chunk):
            self._next_chunk_size = min(2 * self._next_chunk_size, self.limits.max_read_chunk_bytes)
            self._discard_chunk()
            if not self._read_aheads:
                self._cancel_expiry()
        return data

    def release(self) -> None:
        """Discard the current chunk and all read-ahead."""
        self._cancel_expiry()
        self._discard_chunk()
        while self._read_aheads:
            self._read_aheads.pop().cancel()

    async def _load_next_chunk(self) -> None:
        self._cancel_expiry()  # The client is now waiting for the store.
        start = self._end - self.remaining
        if self._read_aheads:
            read_ahead = self._read_aheads.popleft()
            reservation = read_ahead.reservation
            pending_chunk = read_ahead.wait_for_chunk()
        else:
            reservation = self._budget.reserve_chunk(min(self._next_chunk_size, self.remaining))
            pending_chunk = self._read_chunk(start, reservation.size)
        is_client_fast = time.monotonic() - self._chunk_loaded_at < self.limits.read_ahead_threshold
        if self._may_read_ahead and is_client_fast:
            self._start_read_aheads(start + reservation.size)
        try:
            chunk = await pending_chunk
        except BaseException:
            reservation.release()
            self.release()
            raise
        self._set_chunk(chunk, reservation)

    def _start_read_aheads(self, start: int) -> None:
        start += sum(read_ahead.reservation.size for read_ahead in self._read_aheads)
        while start < self._end and len(self._read_aheads) < self.limits.max_read_ahead_chunks:
            size = min(self._next_chunk_size, self._end - start)
            reservation = self._budget.try_reserve_read_ahead(size)
            if reservation is None:
                return
            self._read_aheads.append(_ReadAhead(partial(self._read_chunk, start, size), reservation))
            start += size

    async def _read_chunk(self, start: int, size: int) -> bytes:
        async with aclosing(self._read_range(start, start + size)) as parts:
            chunk = b"".join([part async for part in parts])
        if len(chunk) != size:
            raise ValueError(f"the store returned {len(chunk)} bytes for [{start}:{start + size}]")
        return chunk

    def _set_chunk(self, chunk: bytes, reservation: Reservation) -> None:
        self._chunk = chunk
        self._reservation = reservation
        self._chunk_loaded_at = time.monotonic()
        self._expiry_timer = asyncio.get_running_loop().call_later(self.limits.read_chunk_ttl, self._expire_chunk)

    def _discard_chunk(self) -> None:
        if self._reservation is not None:
            self._reservation.release()
        self._chunk = b""
        self._chunk_offset = 0

    def _cancel_expiry(self) -> None:
        if self._expiry_timer is not None:
            self._expiry_timer.cancel()
        self._expiry_timer = None

    def _expire_chunk(self) -> None:
        """Shrink the next chunk to a size that this client can consume within `read_chunk_ttl`."""
        self._next_chunk_size = max(self._chunk_offset // 2, MIN_CHUNK_BYTES)
        self.release()


class _StreamScheduler:
    """Paces the file responses of one event loop, and times out those whose client has stalled."""

    def __init__(self) -> None:
        self.stream_count = 0
        self._iteration_lock = asyncio.Lock()
        self._blocked_since: OrderedDict[asyncio.Timeout, float] = OrderedDict()  # oldest first

    async def throttle(self, limits: Limits) -> None:
        """From `busy_stream_count` streams, allow one slice in each iteration of the event loop.

        uvloop accepts one connection an iteration, so long iterations would keep deliveries in the accept queue.
        """
        if self.stream_count >= limits.busy_stream_count:
            async with self._iteration_lock:
                await asyncio.sleep(0)

    async def send_message(self, send: Send, message: Message, limits: Limits) -> None:
        """Raise `TimeoutError` if `send` blocks for `stream_stall_timeout`."""
        async with asyncio.timeout(limits.stream_stall_timeout) as timeout:
            self._blocked_since[timeout] = time.monotonic()
            self._evict_oldest_blocked(limits)
            try:
                await send(message)
            finally:
                self._blocked_since.pop(timeout, None)

    def _evict_oldest_blocked(self, limits: Limits) -> None:
        while len(self._blocked_since) > limits.max_blocked_streams:
            timeout, blocked_since = next(iter(self._blocked_since.items()))
            if time.monotonic() - blocked_since < limits.overloaded_stream_stall_timeout:
                return
            del self._blocked_since[timeout]
            if not timeout.expired():
                timeout.reschedule(0)


_scheduler = LoopLocal(_StreamScheduler)


def get_slice_size(limits: Limits) -> int:
    if _scheduler.get().stream_count < limits.busy_stream_count:
        return LARGE_SLICE_BYTES
    return SMALL_SLICE_BYTES


async def create_file_response(body: ChunkedRange, path: str, status: int, headers: Mapping[str, str]) -> Response:
    """Read the first slice now, while a failure can still become an error response. `path` is only logged."""
    first_slice = b""
    if body.remaining:
        first_slice = await body.read(get_slice_size(body.limits))
    if not body.remaining:
        return Response(first_slice, status, headers)
    return _StreamingFileResponse(first_slice, body, path, status, headers)


class _StreamingFileResponse(Response):
    """Starlette's `StreamingResponse` has no timeout, and leaves its chunk in a reference cycle on a disconnect."""

    def __init__(
        self, first_slice: bytes, remainder: ChunkedRange, path: str, status: int, headers: Mapping[str, str]
    ) -> None:
        super().__init__(None, status, headers)
        # Compression middleware would remove Content-Length, and a truncated file could then look complete.
        self.headers["Content-Encoding"] = "identity"
        self._slice = first_slice
        self._remainder = remainder
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheduler = _scheduler.get()
        scheduler.stream_count += 1
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await self._send_slices(scheduler, send, disconnect)
        except TimeoutError:
            # The server closes the connection of an incomplete response. The client can resume with `Range`.
            log_limited(logging.WARNING, "link_reader_stalled", path=self._path)
        except OSError:
            pass  # Some servers report a disconnect by raising from `send`.
        finally:
            scheduler.stream_count -= 1
            disconnect.cancel()
            self._remainder.release()
            self._slice = b""

    async def _send_slices(self, scheduler: _StreamScheduler, send: Send, disconnect: asyncio.Task[None]) -> None:
        limits = self._remainder.limits
        start_message = {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        await scheduler.send_message(send, start_message, limits)
        while not disconnect.done():
            has_more = self._remainder.remaining > 0
            await scheduler.send_message(
                send, {"type": "http.response.body", "body": self._slice, "more_body": has_more}, limits
            )
            if not has_more or disconnect.done():
                return
            await scheduler.throttle(limits)
            self._slice = await self._read_slice(get_slice_size(limits))

    async def _read_slice(self, max_size: int) -> bytes:
        try:
            return await self._remainder.read(max_size)
        except Exception as error:
            failure = to_delivery_error(error)
            log_limited(logging.ERROR, "link_failed", path=self._path, **get_error_fields(failure))
            sentry.ignore(failure)
            raise failure from None  # The headers were sent, so the only way to report it is to abort the connection.


async def _wait_for_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
