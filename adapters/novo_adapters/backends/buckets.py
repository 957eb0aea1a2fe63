"""The base of the S3, GCS and Azure backends. An object is visible only after its upload is committed."""

import asyncio
import base64
import hashlib
import math
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from novo_adapters._support import KIB, MIB
from novo_adapters._support.backoff import Backoff
from novo_adapters._support.redact import describe_error
from novo_adapters._support.threads import run_in_thread
from novo_adapters.backends.base import (
    HELD_DIRECTORY,
    HELD_SIDECAR_SUFFIX,
    HIDDEN_DIRECTORY,
    Backend,
    FilePrefix,
    Upload,
)
from novo_adapters.backends.budget import RequestLimiter, StoreBudget
from novo_adapters.backends.staging import list_removable_directories
from novo_adapters.backends.streaming import StreamingBody
from novo_adapters.backends.timeouts import best_effort, idle_timeout, record_progress
from novo_adapters.base import StoredFile
from novo_adapters.errors import AdapterError, StorageRejected, StorageUnavailable
from novo_adapters.limits import AdapterLimits
from novo_adapters.verify import CHUNK_BYTES

# The SDKs report no progress for a response, but have their own read timeouts. This rate only bounds the waits that
# those miss, such as the wait for a pooled connection.
MIN_READ_BYTES_PER_SECOND = 16 * KIB

# Request Timeout, Conflict, Too Many Requests and Client Closed Request.
TRANSIENT_CLIENT_STATUSES = (408, 409, 429, 499)
RANGE_NOT_SATISFIABLE = 416

MAX_PARTS = 10_000

SendPart = Callable[[int, int, bytes], Coroutine[Any, Any, Any]]
"""Takes a part's index, offset and bytes, and returns the value that `MultipartUpload.commit` needs."""

# Azure allows no hyphen in a name, and a proxy may drop a header that has an underscore.
DESCRIPTION_NAME = "novodescription"
ENTRY_OVERHEAD_BYTES = len("x-amz-meta-")  # Some stores count the header prefix against the limit.


class NoSuchObject(FileNotFoundError):
    """The bucket exists, but has no object with this key."""


class Page(NamedTuple):
    """One page of a listing. An empty page is not necessarily the last."""

    files: list[StoredFile]
    """Each key is the full object name, including the prefix."""
    next_token: str | None


def require_new_page_token(token: object, previous_token: object) -> None:
    """Raise if a listing does not advance, as when a server or a proxy ignores the token."""
    if token == previous_token:
        raise StorageRejected("the bucket returned the same page token twice, so its listing would never end")


class RangeResponse(NamedTuple):
    """The response to a range request."""

    data: bytes
    content_range: str | None
    """The header, such as `bytes 0-99/4096`."""


class MultipartUpload(ABC):
    """A multipart upload that has been initiated."""

    @abstractmethod
    async def send(self, index: int, offset: int, data: bytes) -> Any:
        """Upload one part, and return the value that `commit` needs for it. Idempotent."""

    @abstractmethod
    async def commit(self, part_results: list[Any]) -> None:
        """Publish the object. Idempotent, even after a commit whose response was lost."""

    @abstractmethod
    async def abort(self) -> None: ...


class BucketBackend(Backend):
    """Uses no fsspec file object, because garbage collection of one would publish its partial content.

    A subclass sends each large body as a `ProgressBody`, so that a slow upload does not reach the idle timeout. It
    raises `NoSuchObject` for a missing file.
    """

    version_permissions: str
    """The permissions that deleting old versions requires, in the provider's terms."""
    directory_permissions = ""
    """The same, for the directories of a hierarchical namespace."""

    def __init__(self, location: str, options: dict[str, Any], limits: AdapterLimits) -> None:
        super().__init__(location, options, limits)
        self._request_limiter: RequestLimiter | None = None
        self._is_hierarchical: bool | None = None
        self.part_bytes = limits.part_bytes
        self.max_concurrent_parts = limits.max_concurrent_parts
        self.bucket, _, prefix = location.partition("://")[2].partition("/")
        self._prefix = prefix.strip("/")
        if self._prefix:
            self._prefix += "/"

    def set_budget(self, budget: StoreBudget) -> None:
        self._request_limiter = RequestLimiter(budget)

    def get_object_name(self, key: str) -> str:
        return self._prefix + key

    @abstractmethod
    async def put(self, upload: Upload, data: bytes) -> None:
        """Store a whole object in one request."""

    async def put_streaming(self, upload: Upload, body: StreamingBody) -> None:
        """Like `put`, for a backend that overrides `select_streaming_chunk_bytes`."""
        raise NotImplementedError

    @abstractmethod
    async def begin(self, upload: Upload) -> MultipartUpload: ...

    @abstractmethod
    async def get_object_size(self, key: str) -> int: ...

    @abstractmethod
    async def read_object(self, key: str, start: int, end: int) -> RangeResponse: ...

    @abstractmethod
    async def delete_object(self, key: str) -> bool:
        """Delete the object, and return whether the bucket may have retained old versions."""

    @abstractmethod
    async def list_old_versions(self, key: str) -> list[str]:
        """Return the version ids of a deleted object, in deletion order."""

    @abstractmethod
    async def delete_version(self, key: str, version: str) -> None: ...

    async def abort_multiparts(self, key: str) -> None:
        """Abort all incomplete uploads of `key`, if the bucket can list them and a delete does not abort them."""

    async def detect_hierarchical_namespace(self) -> bool:
        """Return whether directories are resources of their own, which outlive their objects."""
        return False

    async def delete_directory(self, directory: str) -> bool:
        """Delete a directory of a hierarchical namespace if it is empty. Return whether it is absent now."""
        raise NotImplementedError

    @abstractmethod
    async def list_objects(self, prefix: str, token: str | None) -> Page: ...

    @staticmethod
    @abstractmethod
    def get_status(error: Exception) -> int | None:
        """Return the HTTP status, or None if `error` is not a response from the bucket."""

    def check_readable(self, options: Mapping[str, Any]) -> None:
        """Raise if `read` could not open a file that is uploaded with these options."""

    @classmethod
    def is_permanent(cls, error: Exception) -> bool:
        status = cls.get_status(error)
        if status is None:
            return isinstance(error, TypeError) or _is_untrusted_certificate(error)
        if status >= 500:
            return status == 501  # Not Implemented
        return status not in TRANSIENT_CLIENT_STATUSES

    @classmethod
    def may_be_upload_policy(cls, error: Exception) -> bool:
        return cls.get_status(error) == 403

    async def write(self, upload: Upload) -> None:
        self.check_readable(upload.options)
        try:
            if upload.is_streaming:
                await self._write_streaming(upload)
            elif upload.size <= self.limits.max_single_request_bytes:
                await self._write_whole(upload, await upload.read())
            else:
                await self._write_in_parts(upload)
        except Exception as error:
            # A save is repeated after a lost response or a crash, and an immutable bucket rejects the second write.
            if not self.is_retention_error(error) or not await self._has_identical_object(upload):
                raise
            async for _ in upload.chunks:  # A save succeeds only after all of its content is read and verified.
                pass

    async def size(self, key: str) -> int:
        async with self.guard_request():
            return await self.get_object_size(key)

    async def read(self, key: str, start: int, end: int) -> bytes:
        response = await self._read_range(key, start, end)
        return response.data

    async def read_prefix(self, key: str, limit: int) -> FilePrefix | None:
        try:
            response = await self._read_range(key, 0, limit)
        except Exception as error:
            if self.get_status(error) == RANGE_NOT_SATISFIABLE:  # An empty file has no first byte.
                return None
            raise
        size = (response.content_range or "").rpartition("/")[2]
        if not size.isdecimal():
            return None
        return FilePrefix(int(size), response.data)

    async def delete(self, key: str) -> None:
        may_have_versions = True  # An earlier delete may have removed the object but not its versions.
        with suppress(NoSuchObject):
            async with self.guard_request():
                may_have_versions = await self.delete_object(key)
        if may_have_versions:
            await self._delete_old_versions(key)
        await self._delete_empty_directories(key)

    async def abort_uploads(self, key: str, size: int) -> None:
        if size > self.limits.max_single_request_bytes:
            async with self.guard_request():
                await self.abort_multiparts(key)

    async def files(self, directory: str) -> AsyncIterator[StoredFile]:
        token = None
        while True:
            async with self._limit_request(self.limits.idle_timeout):
                page = await self.list_objects(self.get_object_name(directory), token)
            for file in page.files:
                if not file.key.endswith("/"):  # Provider consoles create such objects as directory placeholders.
                    yield replace(file, key=file.key.removeprefix(self._prefix))
            if not page.next_token:
                return
            require_new_page_token(page.next_token, token)
            token = page.next_token

    async def _has_identical_object(self, upload: Upload) -> bool:
        if upload.sha256 is None or await self.size(upload.key) != upload.size:
            return False
        digest = hashlib.sha256()
        for start in range(0, upload.size, CHUNK_BYTES):
            end = min(start + CHUNK_BYTES, upload.size)
            chunk = await self.read(upload.key, start, end)
            await run_in_thread(digest.update, chunk)
        return digest.hexdigest() == upload.sha256

    async def _read_range(self, key: str, start: int, end: int) -> RangeResponse:
        async with self.guard_request(extra_seconds=(end - start) / MIN_READ_BYTES_PER_SECOND):
            return await self.read_object(key, start, end)

    async def _delete_old_versions(self, key: str) -> None:
        try:
            async with self.guard_request():
                for version in await self.list_old_versions(key):
                    record_progress()
                    with suppress(NoSuchObject):
                        await self.delete_version(key, version)
        except Exception as error:
            if self._is_transient(error):
                raise
            if _is_internal_key(key):
                return  # Otherwise the bucket would fail `check`, and could not be a fallback store.
            raise StorageRejected(
                f"old versions of {key!r} remain in the bucket {self.bucket}. Removing them needs "
                f"{self.version_permissions}, and no lock on them ({describe_error(error)})"
            ) from None

    async def _delete_empty_directories(self, key: str) -> None:
        """A directory's name may be that of a run or a tenant."""
        directories = list_removable_directories("", key)
        if directories and self._is_hierarchical is None:
            async with self.guard_request():
                self._is_hierarchical = await self.detect_hierarchical_namespace()
        if not self._is_hierarchical:
            return
        for directory in directories:
            try:
                async with self.guard_request():
                    if not await self.delete_directory(directory):
                        return
            except Exception as error:
                if self._is_transient(error):
                    raise
                raise StorageRejected(
                    f"the directory {directory!r} remains in the bucket {self.bucket}. Removing it needs "
                    f"{self.directory_permissions} ({describe_error(error)})"
                ) from None

    async def _write_whole(self, upload: Upload, data: bytes) -> None:
        async with self._limit_request(self.limits.idle_timeout):
            await self.put(upload, data)

    async def _write_streaming(self, upload: Upload) -> None:
        """Send one request while the content arrives. If that is not possible, send it afterwards."""
        wait_timeout = min(self.limits.streaming_wait_timeout, self.limits.idle_timeout / 2)
        async with StreamingBody(upload, wait_timeout) as body:
            try:
                async with self._limit_request(self.limits.idle_timeout):
                    await self.put_streaming(upload, body)
                return
            except Exception:
                data = await body.read_all()  # An error of the content takes precedence.
                if not body.is_abandoned:
                    raise
        await self._write_whole(upload, data)

    async def _write_in_parts(self, upload: Upload) -> None:
        async def begin() -> MultipartUpload:
            async with self._limit_request(self.limits.idle_timeout):
                return await self.begin(upload)

        async def send(index: int, offset: int, data: bytes) -> Any:
            return await self._call_with_retry(partial(multipart.send, index, offset, data))

        # Shielded: an upload that was begun for a cancelled caller must still be aborted.
        begin_task = asyncio.ensure_future(begin())
        try:
            multipart = await asyncio.shield(begin_task)
            part_results = await send_parts(upload, send, self.part_bytes, self.max_concurrent_parts)
            await self._call_with_retry(partial(multipart.commit, part_results), self.limits.commit_timeout)
        except BaseException:
            # If this fails, the bucket's lifecycle rule deletes the parts.
            async with best_effort(self.limits.cleanup_timeout):
                multipart = await begin_task
                await multipart.abort()
            raise

    async def _call_with_retry(self, step: Callable[[], Awaitable[Any]], extra_seconds: float = 0) -> Any:
        """Retry one part or the commit, so that a transient error does not restart the whole upload."""
        backoff = Backoff(self.limits.part_retry_timeout)
        timeout = self.limits.idle_timeout + extra_seconds
        while True:
            started = time.monotonic()
            try:
                async with self._limit_request(timeout):
                    return await step()
            except Exception as error:
                if not self._is_transient(error) or not await backoff.wait():
                    raise
            if time.monotonic() - started >= self.limits.idle_timeout:
                # If only that connection stalled, a new one makes progress immediately, so use a shorter timeout.
                timeout = self.limits.part_retry_timeout

    def _is_transient(self, error: Exception) -> bool:
        if isinstance(error, AdapterError):
            return isinstance(error, StorageUnavailable)
        return not self.is_permanent(error)

    @asynccontextmanager
    async def _limit_request(self, seconds: float) -> AsyncIterator[None]:
        """Wait until the budget allows a request, and only then start its idle timeout."""
        slot = self._request_limiter.acquire() if self._request_limiter else nullcontext()
        async with slot, idle_timeout(seconds):
            yield

    @asynccontextmanager
    async def guard_request(self, extra_seconds: float = 0) -> AsyncIterator[None]:
        """Apply the idle timeout, and let only `NoSuchObject` propagate as a `FileNotFoundError`."""
        try:
            async with self._limit_request(self.limits.idle_timeout + extra_seconds):
                yield
        except NoSuchObject:
            raise
        except FileNotFoundError as error:
            # An SDK raises this for a local file, such as a token. It must not be reported as a missing object.
            raise StorageUnavailable(
                f"a local file that the bucket's SDK requires does not exist ({describe_error(error)})"
            ) from None


def compute_content_md5(data: bytes) -> str:
    """Return the value of the `Content-MD5` header for `data`. It is CPU-bound, so call it in a thread."""
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return base64.b64encode(digest).decode()


def _is_internal_key(key: str) -> bool:
    """Return whether `key` is a probe, a metadata file or a sidecar, and not an artifact."""
    is_sidecar = key.startswith(f"{HELD_DIRECTORY}/") and key.endswith(HELD_SIDECAR_SUFFIX)
    return is_sidecar or key.startswith(f"{HIDDEN_DIRECTORY}/")


def _is_untrusted_certificate(error: Exception) -> bool:
    # Some SDKs wrap the HTTP client's error in one of their own.
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in (error, error.__context__))


async def send_parts(upload: Upload, send: SendPart, part_bytes: int, max_concurrent_parts: int) -> list[Any]:
    smallest_part_mib = math.ceil(upload.size / MAX_PARTS / MIB)
    part_size = max(part_bytes, smallest_part_mib * MIB)
    max_buffered_parts = max_concurrent_parts + 1  # The next part is read while the others are sent.
    if upload.max_buffer_bytes is not None:
        max_buffered_parts = (upload.max_buffer_bytes - CHUNK_BYTES) // part_size
    tasks: list[asyncio.Task[Any]] = []
    pending: set[asyncio.Task[Any]] = set()
    try:
        async for part in _split_into_parts(upload.chunks, part_size):
            if len(pending) >= max_concurrent_parts:
                pending = await _wait_for_any_part(pending)
            index = len(tasks)
            offset = index * part_size
            tasks.append(asyncio.create_task(send(index, offset, part)))
            pending.add(tasks[-1])
            del part  # Otherwise it would stay in memory until the next part has been read.
            if len(pending) >= max_buffered_parts:
                pending = await _wait_for_any_part(pending)
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _wait_for_any_part(pending: set[asyncio.Task[Any]]) -> set[asyncio.Task[Any]]:
    """Return the tasks that are still pending, or raise the error of a failed part."""
    finished, still_pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.gather(*finished)
    return still_pending


async def _split_into_parts(chunks: AsyncIterator[bytes], size: int) -> AsyncIterator[bytes]:
    """Regroup `chunks` into parts of `size` bytes. R2 and GCS require equal sizes for all but the last part."""
    pieces: list[memoryview] = []
    missing_bytes = size
    async for chunk in chunks:
        remaining = memoryview(chunk)
        while len(remaining) >= missing_bytes:
            pieces.append(remaining[:missing_bytes])
            yield _join_and_clear(pieces)
            remaining = remaining[missing_bytes:]
            missing_bytes = size
        pieces.append(remaining)
        missing_bytes -= len(remaining)
    if missing_bytes < size:
        yield _join_and_clear(pieces)


def _join_and_clear(pieces: list[memoryview]) -> bytes:
    """Clearing `pieces` frees their chunks while the part is sent."""
    part = b"".join(pieces)
    pieces.clear()
    return part


def with_description(options: Mapping[str, Any], option: str, description: str, limit: int) -> dict[str, Any]:
    """Add `description` to the metadata in `options[option]`, unless the result would exceed `limit` bytes."""
    metadata = {DESCRIPTION_NAME: description, **(options.get(option) or {})}
    size = sum(ENTRY_OVERHEAD_BYTES + len(f"{name}{value}".encode()) for name, value in metadata.items())
    if not description or size > limit:
        return dict(options)
    return {**options, option: metadata}


def extract_description(metadata: Mapping[str, str] | None) -> str | None:
    for name, value in (metadata or {}).items():
        if name.lower() == DESCRIPTION_NAME:  # It is sent as a header, so a server may change its case.
            return value
    return None
