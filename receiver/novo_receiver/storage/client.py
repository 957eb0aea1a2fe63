"""Calls one adapter, with retries, timeouts and a circuit breaker."""

import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import TypeVar

from novo_adapters import (
    AdapterError,
    Artifact,
    FsspecAdapter,
    StorageAdapter,
    StorageUnavailable,
    Stored,
    StoredFile,
    calls,
)
from novo_adapters._support.backoff import Backoff
from novo_adapters._support.redact import describe_error
from novo_adapters._support.timers import Timeout
from novo_adapters.backends.base import HIDDEN_DIRECTORY, FilePrefix
from novo_adapters.errors import StorageRejected
from novo_adapters.metadata_files import MetadataFiles
from novo_adapters.verify import Chunks
from novo_receiver.circuit_breaker import CircuitBreaker
from novo_receiver.content import MemoryLimiter
from novo_receiver.ledger import Ledger, Query
from novo_receiver.limits import Limits
from novo_receiver.storage.credentials import CredentialRedactor
from novo_receiver.telemetry.log import log, log_limited

T = TypeVar("T")

PRIVATE_MARKER = "private-files"
"""Some file in the store has the application's URL. A rebuild needs this for files that have no description."""


class StoreClient:
    def __init__(
        self,
        name: str,
        setting: str,
        adapter: StorageAdapter,
        memory: MemoryLimiter,
        limits: Limits,
        ledger: Ledger | None = None,
        redactor: CredentialRedactor | None = None,
    ) -> None:
        self.name = name
        self.setting = setting
        """Where the user configured it, for messages."""
        self.adapter = adapter
        self.metadata = MetadataFiles(adapter) if isinstance(adapter, FsspecAdapter) else None
        """Where markers and journal entries go. None for a custom adapter, whose keys the receiver cannot choose."""
        self.memory = memory
        self.is_remote = calls.get_local_directory(adapter) is None
        self.last_saved_key: str | None = None
        self.last_write_error_at = -math.inf
        """In monotonic time."""
        self.marker_due_at = 0.0
        """When this process must next write its ledger marker here, in monotonic time."""
        self.breaker = CircuitBreaker(
            self._probe,
            probe_interval=limits.store_probe_interval,
            probe_timeout=limits.store_call_timeout,
            slow_failure_threshold=limits.store_slow_failure_threshold,
            on_trip=lambda error: log(logging.ERROR, "store_unavailable", store=name, cause=describe_error(error)),
            on_close=lambda: log(logging.INFO, "store_recovered", store=name),
        )
        self._limits = limits
        self._ledger = ledger
        self._redactor = redactor
        self._has_private_marker = False
        self._may_lack_root = not self.is_remote
        if volume := calls.get_volume(adapter):
            volume.histories.add(self)

    def supports_method(self, method: str) -> bool:
        return calls.supports_method(self.adapter, method)

    # Writes

    async def save(self, artifact: Artifact, *, is_trial: bool = False) -> Stored:
        """A trial is sent even while the circuit is open. Use it where nobody waits for the result."""
        timeout = self._limits.save_timeout + artifact.size / self._limits.min_save_bytes_per_second
        stored = await self._write(partial(calls.save, self.adapter, artifact), timeout, is_trial=is_trial)
        self.breaker.record_success()
        self.last_saved_key = stored.key
        return stored

    async def write_metadata(self, name: str, data: bytes, options_from: Artifact | None = None) -> None:
        if self.metadata:
            await self._write_metadata(partial(self.metadata.write, name, data, options_from))

    async def ensure_markers(
        self, names: list[str], options_from: Artifact | None = None, *, max_age: float = math.inf
    ) -> None:
        """Write the empty files that are missing or older than `max_age`.

        Each retry lists them first, because R2 and GCS reject concurrent writes to one name, of which one succeeds.
        """

        async def write_missing(metadata: MetadataFiles) -> None:
            modified_at = {}
            with suppress(StorageRejected):  # A store may allow writes and no listing.
                modified_at = await metadata.list_modification_times()
            missing = [name for name in names if name not in modified_at]
            expired = [name for name in names if name in modified_at and time.time() - modified_at[name] > max_age]
            for name in missing + expired:  # In this order, because an immutable store rejects a rewrite.
                await metadata.write(name, b"", options_from)

        if self.metadata:
            await self._write_metadata(partial(write_missing, self.metadata))

    async def ensure_private_marker(self, options_from: Artifact) -> None:
        if not self._has_private_marker:
            await self.ensure_markers([PRIVATE_MARKER], options_from)
            self._has_private_marker = True

    async def _write_metadata(self, write: Callable[[], Awaitable[None]]) -> None:
        """A store that rejects metadata may still accept artifacts, so only an outage raises."""
        try:
            await self._write(write, self._limits.store_call_timeout)
        except StorageUnavailable:
            raise
        except AdapterError as error:
            log_limited(logging.WARNING, "note_refused", store=self.name, cause=describe_error(error))

    async def delete(self, storage_key: str) -> None:
        await self._call(partial(calls.delete, self.adapter, storage_key))

    async def delete_metadata(self, name: str) -> None:
        if self.metadata:
            await self._call(partial(self.metadata.delete, name))

    async def abort_uploads(self, storage_key: str, size: int) -> None:
        await self._call(partial(calls.abort_uploads, self.adapter, storage_key, size))

    # Reads

    async def get_size(self, storage_key: str) -> int:
        size: int = await self._call(partial(calls.call_method, self.adapter, "size", storage_key))
        return size

    async def has_file(self, storage_key: str) -> bool:
        try:
            await self.get_size(storage_key)
        except FileNotFoundError:
            return False
        return True

    async def read(self, storage_key: str, start: int, end: int) -> Chunks:
        for range_start, range_end in calls.split_range(start, end):
            yield await self._call(partial(calls.read, self.adapter, storage_key, range_start, range_end))

    async def read_prefix(self, storage_key: str, max_bytes: int) -> FilePrefix:
        return await self._call(partial(calls.read_prefix, self.adapter, storage_key, max_bytes))

    async def read_whole(self, storage_key: str) -> bytes:
        size, first_chunk = await self.read_prefix(storage_key, calls.MAX_READ_BYTES)
        other_chunks = [chunk async for chunk in self.read(storage_key, len(first_chunk), size)]
        return b"".join([first_chunk, *other_chunks])

    async def read_description(self, file: StoredFile) -> str | None:
        return await self._call(partial(calls.read_description, self.adapter, file))

    async def read_metadata(self, name: str) -> bytes:
        if self.metadata is None:
            raise FileNotFoundError(name)
        return await self._call(partial(self.metadata.read, name))

    async def list_metadata(self, *prefixes: str) -> dict[str, float]:
        """Map the names that have one of the prefixes to their modification times."""
        if self.metadata is None:
            return {}
        modified_at = await self._call(self.metadata.list_modification_times, self._limits.metadata_listing_timeout)
        return {name: modified for name, modified in modified_at.items() if name.startswith(prefixes)}

    async def list_files(self, prefix: str = "") -> AsyncIterator[StoredFile]:
        """A listing is not retried, because it cannot resume."""
        async with aclosing(calls.list_files(self.adapter, prefix)) as files:
            while file := await self._call_with_timeout(anext(files, None), self._limits.store_call_timeout):
                yield file

    async def sign_url(self, storage_key: str, lifetime: int, media_type: str, disposition: str) -> str | None:
        """It is not retried, because the receiver can serve the file instead."""
        signing = calls.sign_url(self.adapter, storage_key, lifetime, media_type, disposition)
        return await self._call_with_timeout(signing, self._limits.signed_url_timeout)

    # Health

    async def check(self) -> None:
        await self._call(partial(calls.call_method, self.adapter, "check"))

    async def create_root(self) -> None:
        """Call before looking for a file that may never have been saved, or `size` reports an unmounted volume."""
        if self._may_lack_root:
            await self.check()
            self._may_lack_root = False

    async def find_recorded_key(self) -> str | None:
        """Implements `VolumeHistory`."""
        if self.last_saved_key or self._ledger is None:
            return self.last_saved_key
        query = Query(status="stored", store=self.name)
        records = await self._ledger.find(query)
        return next((record.storage_key for record in records if query.matches(record)), None)

    def record_failed_check(self, error: Exception) -> None:
        self.breaker.record_failure(error, duration=math.inf if isinstance(error, TimeoutError) else 0)

    async def aclose(self) -> None:
        await self.breaker.aclose()
        if self.supports_method("aclose"):
            await self._call_with_timeout(calls.call_method(self.adapter, "aclose"), self._limits.store_call_timeout)

    async def _write(self, write: Callable[[], Awaitable[T]], max_duration: float, *, is_trial: bool = False) -> T:
        if self.breaker.cause is not None and not is_trial:
            await self._require_responsive()
        try:
            return await self._call_with_retry(write, max_duration, self._limits.save_retry_budget, is_write=True)
        except StorageUnavailable as error:
            if self.breaker.cause is None:
                self.breaker.record_failure(error, duration=0)
            raise

    async def _call(self, operation: Callable[[], Awaitable[T]], max_duration: float | None = None) -> T:
        await self._require_responsive()
        max_duration = max_duration or self._limits.store_call_timeout
        return await self._call_with_retry(operation, max_duration, self._limits.store_call_retry_budget)

    async def _require_responsive(self) -> None:
        if self.breaker.cause is not None and not await self.breaker.wait_for_response(self._limits.store_probe_wait):
            raise StorageUnavailable(self.breaker.cause or "the store does not respond")

    async def _call_with_retry(
        self, operation: Callable[[], Awaitable[T]], max_duration: float, budget: float, *, is_write: bool = False
    ) -> T:
        """Repeat a call after transient errors for `budget` seconds, unless the store has failed before."""
        has_failed_before = self.breaker.cause is not None
        slow_threshold = self._limits.store_slow_failure_threshold
        backoff = Backoff(budget)
        while True:
            started_at = time.monotonic()
            try:
                return await self._call_with_timeout(operation(), max_duration)
            except StorageUnavailable as error:
                duration = time.monotonic() - started_at
                if is_write:
                    self.last_write_error_at = time.monotonic()
                # After a timeout, a probe distinguishes one dead connection from a frozen store.
                if duration > slow_threshold and not await self.breaker.probe(slow_threshold):
                    self.breaker.record_failure(error, duration=duration)
                    raise
                if has_failed_before or not await backoff.wait():
                    raise

    async def _probe(self) -> None:
        if not self.supports_method("check"):
            raise StorageUnavailable("only a save can test this adapter")
        # A cancelled check may still write its file later, and nothing cleans up a bucket. So read first.
        if self.metadata and self.is_remote:
            with suppress(FileNotFoundError, StorageRejected):
                await calls.call_method(self.adapter, "size", f"{HIDDEN_DIRECTORY}/probe")
            self.breaker.record_response()
        await calls.call_method(self.adapter, "check")

    async def _call_with_timeout(self, call: Awaitable[T], duration: float) -> T:
        try:
            with Timeout(duration) as timeout:
                return await call
        except TimeoutError:
            if timeout.is_expired:
                raise StorageUnavailable(f"the adapter did not return in {duration:.0f} s") from None
            raise
        except AdapterError as error:
            if self._redactor:
                error.args = (self._redactor.redact(str(error)),)
            raise
