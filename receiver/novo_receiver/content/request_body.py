"""Receives a request body and verifies its signature.

A body never waits for memory, which other deliveries keep reserved for as long as their store or hook blocks.
It is spooled to a temporary file instead.
"""

import mmap
from contextlib import suppress

from starlette.types import Receive

from novo_adapters._support import KIB, MIB
from novo_adapters._support.temporary import TemporaryFile
from novo_adapters._support.threads import PipelinedExecutor, run_in_thread
from novo_receiver.content.body_reader import BodyReader
from novo_receiver.content.budget import ByteBudget, Reservation
from novo_receiver.content.spool import MappedFile, Spool
from novo_receiver.errors import DeliveryError
from novo_receiver.limits import Limits
from novo_receiver.protocol.signature import SignatureCheck

UNRESERVED_BYTES = 64 * KIB  # A body may buffer this much without a reservation.
LARGE_BODY_BYTES = 1 * MIB  # Up to this size, a memory mapping and a hashing thread cost more than they save.
HASH_BATCH_BYTES = 1 * MIB
HUGE_PAGE_BYTES = 2 * MIB


class BodyReceiver:
    """The resources that the request bodies of one receiver share."""

    def __init__(self, max_body_bytes: int, limits: Limits) -> None:
        self.max_body_bytes = max_body_bytes
        self.limits = limits
        self.unverified_budget = ByteBudget(limits.max_unverified_bytes)
        self.verified_budget = ByteBudget(limits.max_verified_bytes)
        self.spool = Spool(max(limits.max_spool_bytes, max_body_bytes), prefer_disk=limits.memory_limit is not None)


class VerifiedBody:
    """The body of one request. Call `release` after `receive`, even if that raises."""

    def __init__(
        self, receiver: BodyReceiver, receive: Receive, content_length: int | None, signature_check: SignatureCheck
    ) -> None:
        self._receiver = receiver
        self._reader = BodyReader(receive, content_length, receiver.max_body_bytes, receiver.limits)
        self._signature_check = signature_check
        self._reservation: Reservation | None = None
        self._large_body: LargeBody | None = None

    async def receive(self) -> memoryview:
        """Return the whole body once its signature is verified. The view is valid until `release`."""
        with self._reader:
            body = await self._receive_body()
        self._signature_check.finish()
        self._move_to_verified_budget()
        return body.get_view() if isinstance(body, LargeBody) else memoryview(body)

    def release(self) -> None:
        if self._reservation is not None:
            self._reservation.release()
        if self._large_body is not None:
            self._large_body.release()

    async def _receive_body(self) -> "bytes | bytearray | LargeBody":
        reader = self._reader
        first_chunk = await reader.read()
        if reader.is_complete and len(first_chunk) <= UNRESERVED_BYTES:
            self._signature_check.update(first_chunk)
            return first_chunk

        buffer = bytearray(first_chunk)
        del first_chunk  # Otherwise a stalled client would keep two copies in memory.
        reservation = self._receiver.unverified_budget.force_reserve(0)
        self._reservation = reservation
        declared_size = reader.content_length or 0
        while max(len(buffer), declared_size) <= LARGE_BODY_BYTES and reservation.try_grow_to(len(buffer)):
            if reader.is_complete:
                self._signature_check.update(buffer)
                return buffer
            buffer += await reader.read()

        self._large_body = LargeBody(reader, self._receiver.spool, reservation, self._signature_check)
        await self._large_body.receive_remainder(buffer)
        return self._large_body

    def _move_to_verified_budget(self) -> None:
        """Free the unverified budget for new requests, if the verified budget has capacity."""
        if self._reservation is None or self._reservation.size == 0:
            return
        if verified_reservation := self._receiver.verified_budget.try_reserve(self._reservation.size):
            self._reservation.release()
            self._reservation = verified_reservation


class LargeBody:
    """A body that is hashed in a thread as it arrives, and is spooled once its reservation cannot grow.

    The reservation grows with the bytes received. If it followed Content-Length, one idle unauthenticated
    client could force every delivery to disk.

    When a client disconnects, uvicorn discards the unread chunks. So this class never waits for a thread
    while the end of the body may be among them.
    """

    def __init__(
        self, reader: BodyReader, spool: Spool, reservation: Reservation, signature_check: SignatureCheck
    ) -> None:
        self.size = 0
        self.is_receiving = True
        self._reader = reader
        self._spool = spool
        self._reservation = reservation
        self._signature_check = signature_check
        self._buffer_capacity = reader.content_length or reader.max_size
        self._hashed_bytes = 0
        self._buffer: mmap.mmap | None = None
        self._file: TemporaryFile | None = None
        self._mapped_file: MappedFile | None = None
        self._executor = PipelinedExecutor()

    async def receive_remainder(self, prefix: bytearray) -> None:
        """Consume `prefix`, read the rest of the body, and pass all of it to the signature check."""
        try:
            async with self._executor:
                await self._append(await self._complete_prefix(prefix))
                while not self._reader.is_complete:
                    await self._append(await self._reader.read())
        except OSError as error:
            raise _build_overloaded_error(error) from None
        finally:
            self.is_receiving = False

    def evict(self) -> None:
        """Make `receive_remainder` raise `overloaded`."""
        self.is_receiving = False
        self._reader.interrupt(DeliveryError("overloaded", "the spool for large request bodies is full"))

    def get_view(self) -> memoryview:
        """Return the whole body. The view is valid until `release`."""
        if self._file is not None:
            return self._map_file(self._file)
        assert self._buffer is not None
        return memoryview(self._buffer)[: self.size]

    def release(self) -> None:
        """Free the body now, because a traceback may keep a view of it alive. Such a view then reads zeros."""
        self._spool.release(self)
        if self._buffer is not None:
            self._buffer.madvise(mmap.MADV_DONTNEED)
            self._buffer = None
        if self._mapped_file is not None:
            run_in_thread(self._mapped_file.deallocate)
            self._mapped_file = None
        if self._file is not None:
            run_in_thread(self._file.close)  # Closing a large file blocks.
            self._file = None

    def _map_file(self, file: TemporaryFile) -> memoryview:
        try:
            self._mapped_file = MappedFile(file.file.fileno(), self.size)
        except OSError as error:
            raise _build_overloaded_error(error) from None
        file.close()  # The mapping has its own file descriptor.
        self._file = None
        return memoryview(self._mapped_file)

    async def _complete_prefix(self, prefix: bytearray) -> bytes:
        """Buffer `UNRESERVED_BYTES` first. Otherwise one unauthenticated byte would reserve a whole huge page."""
        while len(prefix) < UNRESERVED_BYTES and not self._reader.is_complete:
            prefix += await self._reader.read()
        chunk = bytes(prefix)
        prefix.clear()  # The caller still references it, and the reservation will no longer cover it.
        return chunk

    async def _append(self, chunk: bytes) -> None:
        if self._file is None and self._try_reserve_pages(self.size + len(chunk)):
            await self._append_to_buffer(chunk)
        else:
            await self._append_to_file(chunk)

    def _try_reserve_pages(self, size: int) -> bool:
        if size > self._buffer_capacity:  # Content-Length is too small behind middleware that decompresses.
            return False
        return self._reservation.try_grow_to(_round_up_to_pages(size))

    async def _append_to_buffer(self, chunk: bytes) -> None:
        if self._buffer is None:
            self._buffer = _allocate_buffer(self._buffer_capacity)
        self._buffer.write(chunk)
        self.size += len(chunk)

        has_full_batch = self.size - self._hashed_bytes >= HASH_BATCH_BYTES
        if self._reader.is_complete or (has_full_batch and not self._executor.is_busy):
            unhashed = memoryview(self._buffer)[self._hashed_bytes : self.size]
            await self._executor.submit(self._signature_check.update, unhashed)
            self._hashed_bytes = self.size

    async def _append_to_file(self, chunk: bytes) -> None:
        # The write below waits for a thread, so read the end of the body first.
        while self._reader.is_almost_complete:
            chunk += await self._reader.read()
        self.size += len(chunk)
        self._spool.reserve(self)
        await self._executor.submit(self._write_chunk, chunk)
        await self._executor.drain()
        self._reservation.release()

    def _write_chunk(self, chunk: bytes) -> None:
        """Runs in a thread."""
        if self._file is None:
            self._file = self._spool.create_file()
            self._move_buffer_to(self._file)
        self._signature_check.update(chunk)
        self._file.append(chunk)

    def _move_buffer_to(self, file: TemporaryFile) -> None:
        if self._buffer is None:
            return
        buffered = memoryview(self._buffer)[: self._buffer.tell()]
        self._signature_check.update(buffered[self._hashed_bytes :])
        file.append(buffered)
        self._buffer = None


def _allocate_buffer(size: int) -> mmap.mmap:
    """Return an anonymous mapping. Its pages are committed on first write, so a growing body is never copied."""
    buffer = mmap.mmap(-1, _round_up_to_pages(size), mmap.MAP_PRIVATE)
    # With small pages, the page faults cost more than a copy would. MADV_HUGEPAGE needs Linux.
    with suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


def _round_up_to_pages(size: int) -> int:
    return (size // HUGE_PAGE_BYTES + 1) * HUGE_PAGE_BYTES


def _build_overloaded_error(error: OSError) -> DeliveryError:
    return DeliveryError("overloaded", f"cannot buffer the request body: {error.strerror}")
