"""Limits the memory of saves. A save that does not fit waits, and its download is prefetched to disk meanwhile."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from contextlib import ExitStack, aclosing, suppress
from functools import partial

from novo_adapters._support.loops import LoopLocal
from novo_adapters._support.temporary import TemporaryFile
from novo_adapters._support.threads import run_in_thread
from novo_adapters.artifact import Content
from novo_adapters.verify import CHUNK_BYTES, Chunks
from novo_receiver.content.budget import ByteBudget, Reservation
from novo_receiver.content.download import Download
from novo_receiver.errors import DeliveryError
from novo_receiver.limits import Limits


class MemoryPool:
    """The totals for the saves of all stores but the fallback store. Without a memory limit, there are none."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._local_budget = _create_optional_budget(limits.total_local_save_capacities, limits)
        self._streaming_budget = _create_optional_budget(limits.total_streaming_save_capacities, limits)
        self._prefetch_slots = None
        if limits.max_total_prefetches is not None:
            self._prefetch_slots = ByteBudget(limits.max_total_prefetches)

    def create_limiter(self) -> "MemoryLimiter":
        limits = self._limits
        local_budget = TieredBudget(limits.local_save_capacities, limits, self._local_budget)
        streaming_budget = TieredBudget(limits.streaming_save_capacities, limits, self._streaming_budget)
        return MemoryLimiter(local_budget, streaming_budget, self._prefetch_slots, limits)


def create_fallback_limiter(limits: Limits) -> "MemoryLimiter":
    """Return a limiter that shares nothing, so that content can be held while every other store is frozen."""
    if limits.fallback_save_capacities is None:
        return MemoryPool(limits).create_limiter()
    return MemoryLimiter(TieredBudget(limits.fallback_save_capacities, limits), None, None, limits)


class MemoryLimiter:
    """The memory of one store's saves. It is at most half of the total, so an unresponsive store blocks no other.

    Saves of local content have their own budget, so that they never wait for a slow download. A download that finds
    no streaming memory becomes local content by being prefetched.
    """

    def __init__(
        self,
        local_budget: "TieredBudget",
        streaming_budget: "TieredBudget | None",
        shared_prefetch_slots: ByteBudget | None,
        limits: Limits,
    ) -> None:
        self._limits = limits
        self._local_budget = local_budget
        self._streaming_budget = streaming_budget
        self._prefetch_slots = ByteBudget(limits.max_prefetches, shared_prefetch_slots)

    async def reserve_for_local_content(self, content: Content, size: int) -> Reservation:
        reservation = await self._local_budget.reserve(min(size, self._limits.max_save_bytes))
        self._limit_buffer(content, reservation)
        return reservation

    async def reserve_for_read_back(self, size: int) -> Reservation:
        """Reserve memory to verify a file that was just saved. Release the save's own reservation first."""
        return await self._local_budget.reserve(min(size, self._limits.max_save_bytes))

    async def reserve_for_download(self, content: "DownloadContent", size: int) -> ExitStack:
        """Reserve memory to stream `content` to the store, and prefetch it until that memory is free."""
        required_bytes = min(size, self._limits.max_save_bytes)
        with ExitStack() as exit_stack:
            reservation: Reservation | None = None

            def try_reserve_streaming() -> bool:
                nonlocal reservation
                if self._streaming_budget is not None:
                    reservation = self._streaming_budget.try_reserve(required_bytes)
                if reservation is not None:
                    exit_stack.enter_context(reservation)
                return reservation is not None

            if not try_reserve_streaming() and (prefetch_slot := self._prefetch_slots.try_reserve(1)):
                exit_stack.callback(content.discard_prefetched)
                with prefetch_slot:
                    await content.prefetch(should_stop=try_reserve_streaming)
            if content.is_fully_prefetched:
                reservation = exit_stack.enter_context(await self._local_budget.reserve(required_bytes))
            elif reservation is None:
                budget = self._streaming_budget or self._local_budget
                reservation = exit_stack.enter_context(await budget.reserve(required_bytes))
            self._limit_buffer(content, reservation)
            return exit_stack.pop_all()

    def _limit_buffer(self, content: Content, reservation: Reservation) -> None:
        if self._limits.memory_limit is not None:
            content.max_buffer_bytes = reservation.size


class TieredBudget:
    """One `ByteBudget` each for small, medium and large saves, so that small saves never queue behind large ones.

    With two `capacities`, medium and large saves share the second.
    """

    def __init__(self, capacities: tuple[int, ...], limits: Limits, parent: "TieredBudget | None" = None) -> None:
        self._limits = limits
        self._tiers: LoopLocal[list[ByteBudget]] = LoopLocal(partial(self._create_tiers, capacities, parent))

    def try_reserve(self, size: int) -> Reservation | None:
        budget, size = self._select_tier(size)
        return budget.try_reserve(size)

    async def reserve(self, size: int) -> Reservation:
        """Wait until `size` bytes are free. Raise `overloaded` if the queue is full or the wait times out."""
        budget, size = self._select_tier(size)
        if reservation := budget.try_reserve(size):
            return reservation
        if budget.waiter_count >= self._limits.max_memory_waiters:
            raise DeliveryError("overloaded", "too many saves to the same store are waiting for memory")
        timeout = self._limits.memory_wait_timeout
        try:
            async with asyncio.timeout(timeout):
                return await budget.reserve(size)
        except TimeoutError:
            message = f"timed out after {timeout} s waiting for memory that other saves are using"
            raise DeliveryError("overloaded", message) from None

    @staticmethod
    def _create_tiers(capacities: tuple[int, ...], parent: "TieredBudget | None") -> list[ByteBudget]:
        if parent is None:
            return [ByteBudget(capacity) for capacity in capacities]
        return list(map(ByteBudget, capacities, parent._tiers.get()))

    def _select_tier(self, size: int) -> tuple[ByteBudget, int]:
        """Return the budget for `size`, and `size` capped at that budget's capacity."""
        tiers = self._tiers.get()
        index = bisect_left(self._limits.save_size_thresholds, size)
        budget = tiers[min(index, len(tiers) - 1)]
        return budget, min(size, budget.capacity)


def _create_optional_budget(capacities: tuple[int, ...] | None, limits: Limits) -> TieredBudget | None:
    return None if capacities is None else TieredBudget(capacities, limits)


class DownloadContent(Content):
    """Yields the prefetched bytes, if any, and then downloads the rest."""

    def __init__(self, download: Download, size: int, disk_budget: ByteBudget, *, can_fetch_again: bool) -> None:
        super().__init__(self._iter_chunks)
        self.is_download = True
        self.is_fully_prefetched = False
        self._download = download
        self._size = size
        self._disk_budget = disk_budget
        self._can_fetch_again = can_fetch_again
        self._file: TemporaryFile | None = None
        self._disk_reservation: Reservation | None = None
        self._prefetched_bytes = 0

    async def prefetch(self, should_stop: Callable[[], bool]) -> None:
        """Download to a temporary file until the end, until `should_stop()`, or until the rest exceeds the budget."""
        if not self._can_fit_remainder():
            return
        with suppress(OSError):  # Without a temporary file, the download waits for memory.
            # Twice the size must be free, because request bodies and the store may use the same disk.
            create_file = partial(TemporaryFile, prefer_disk=self.prefer_disk, min_free_bytes=2 * self._size)
            self._file = await run_in_thread(create_file)
            await self._download_to_file(self._file, should_stop)

    def discard_prefetched(self) -> None:
        """Delete the temporary file. A later reader downloads those bytes again."""
        self._prefetched_bytes = 0
        self.is_fully_prefetched = False
        if self._disk_reservation is not None:
            self._disk_reservation.release()
        if self._file is not None:
            run_in_thread(self._file.close)  # Closing a large file blocks.
            self._file = None

    def _can_fit_remainder(self) -> bool:
        return self._size - self._prefetched_bytes <= self._disk_budget.free_bytes

    async def _download_to_file(self, file: TemporaryFile, should_stop: Callable[[], bool]) -> None:
        reservation = self._disk_budget.force_reserve(0)  # It grows as bytes arrive.
        self._disk_reservation = reservation
        async with aclosing(self._download.stream()) as chunks:
            async for chunk in chunks:
                reservation.force_grow_to(reservation.size + len(chunk))
                await run_in_thread(file.append, chunk)
                self._prefetched_bytes += len(chunk)
                if self._prefetched_bytes > self._size:  # Verification will reject the content.
                    break
                if self._prefetched_bytes == self._size:
                    continue
                if not self._can_fit_remainder():
                    return
                # Resuming takes a second request, and the delivery's URL may be single-use.
                if self._can_fetch_again and should_stop():
                    return
        self.is_fully_prefetched = True

    async def _iter_chunks(self) -> Chunks:
        position = 0
        while self._file is not None and position < self._prefetched_bytes:
            length = min(CHUNK_BYTES, self._prefetched_bytes - position)
            yield await run_in_thread(self._file.read, position, length)
            position += length
        if not self.is_fully_prefetched:
            async with aclosing(self._download.stream(position)) as chunks:
                async for chunk in chunks:
                    yield chunk
