"""Calls adapter methods and enforces their contract, for both the receiver and `AdapterContract`."""

import hashlib
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Coroutine, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeGuard

from novo_adapters._support import MIB
from novo_adapters._support.threads import DaemonThreadPool, PinnedThread
from novo_adapters.artifact import Artifact, Content
from novo_adapters.backends.base import FilePrefix
from novo_adapters.backends.budget import StoreBudget
from novo_adapters.backends.local import LocalBackendFactory
from novo_adapters.backends.local.volume import Volume
from novo_adapters.base import StorageAdapter, Stored, StoredFile
from novo_adapters.errors import AdapterError
from novo_adapters.fsspec_adapter import FsspecAdapter
from novo_adapters.verify import Chunks

MAX_READ_BYTES = 4 * MIB
LISTING_BATCH_SIZE = 100

_threads: dict[int, DaemonThreadPool] = {}  # Keyed by `id`, because an adapter may be unhashable.


def supports_method(adapter: StorageAdapter, method: str) -> bool:
    return getattr(type(adapter), method) is not getattr(StorageAdapter, method)


def call_method(adapter: StorageAdapter, method: str, *args: Any) -> Coroutine[Any, Any, Any]:
    """Call the adapter's `method`. A synchronous method runs in the adapter's own thread pool."""
    return _get_thread_pool(adapter).call(getattr(adapter, method), *args)


def set_budget(adapter: StorageAdapter, budget: StoreBudget) -> None:
    """Count the adapter's threads against `budget`, and also the connections of an `FsspecAdapter`."""
    _get_thread_pool(adapter).budget = budget.threads
    if isinstance(adapter, FsspecAdapter):
        adapter._set_budget(budget)


async def save(adapter: StorageAdapter, artifact: Artifact) -> Stored:
    """Call `save` once, and raise unless it read all of the verified content."""
    content = artifact._content
    name = type(adapter).__name__
    await content.reset()
    try:
        try:
            stored = await call_method(adapter, "save", artifact)
        except Exception:
            if content.error is None:
                raise
        # A content error takes precedence, even if the adapter wrapped or suppressed it.
        if content.error is not None:
            raise content.error
        if not isinstance(stored, Stored) or not isinstance(stored.key, str) or not stored.key:
            raise AdapterError(f"{name}.save must return Stored(key=...) with a non-empty str as the key")
        if not content.is_complete and artifact.size == 0:
            await artifact.read()
        if not content.is_complete:
            raise AdapterError(
                f"{name}.save returned before it had read the whole artifact: use `await artifact.read()`, "
                "`async for chunk in artifact.stream()` or, in a synchronous function, `with artifact.open() as file`"
            )
        return stored
    finally:
        await content.reset()


def can_plan(adapter: StorageAdapter) -> TypeGuard[FsspecAdapter]:
    """Return whether the result of `save` can be computed without I/O. An overridden `save` may return anything."""
    return isinstance(adapter, FsspecAdapter) and type(adapter).save is FsspecAdapter.save


def plan_save(adapter: StorageAdapter, artifact: Artifact) -> Stored | None:
    """Return the result that `save` will have, or None if it cannot be computed in advance."""
    return adapter._plan_save(artifact) if can_plan(adapter) else None


def get_address(adapter: StorageAdapter) -> tuple[str, dict[str, Any]] | None:
    """Return the location, without credentials, and the storage options of an `FsspecAdapter`.

    The location is not normalised. To compare directories, use `get_local_directory`.
    """
    return (adapter._location, adapter._storage_options) if isinstance(adapter, FsspecAdapter) else None


def get_local_directory(adapter: StorageAdapter) -> Path | None:
    return adapter._directory if isinstance(adapter, FsspecAdapter) else None


def get_volume(adapter: StorageAdapter) -> Volume | None:
    """Return the volume of an adapter that stores files in a local directory."""
    if isinstance(adapter, FsspecAdapter) and isinstance(adapter._backend_factory, LocalBackendFactory):
        return adapter._backend_factory.volume
    return None


def with_key(artifact: Artifact, key: str | None) -> Artifact:
    """Return a copy of `artifact` that is saved under `key`, which was already issued."""
    return replace(artifact, _key=key)


def with_bytes(artifact: Artifact, data: bytes) -> Artifact:
    """Return a copy of `artifact` whose content is `data`."""

    async def source() -> Chunks:
        yield data

    return replace(artifact, size=len(data), sha256=hashlib.sha256(data).hexdigest(), _content=Content(source))


def close_artifact(artifact: Artifact) -> None:
    """Make every later read raise. Call this before the artifact's content is freed."""
    artifact._content.is_closed = True


def was_fully_read(artifact: Artifact) -> bool:
    """Return whether any reader has received the last byte. Until then, no store can contain the file."""
    return artifact._content.was_fully_read


def split_range(start: int, end: int) -> Iterator[tuple[int, int]]:
    """Split `[start:end]` into ranges of at most `MAX_READ_BYTES`, the maximum for an adapter's `read`."""
    for offset in range(start, end, MAX_READ_BYTES):
        yield offset, min(offset + MAX_READ_BYTES, end)


async def read(adapter: StorageAdapter, key: str, start: int, end: int) -> bytes:
    chunk: bytes = await call_method(adapter, "read", key, start, end)
    if len(chunk) != end - start:
        raise AdapterError(f"{type(adapter).__name__}.read returned {len(chunk)} bytes for [{start}:{end}]")
    return chunk


async def read_prefix(adapter: StorageAdapter, key: str, limit: int) -> FilePrefix:
    """Return the file's size, and up to `limit` leading bytes if they need no additional request."""
    if limit and isinstance(adapter, FsspecAdapter) and (start := await adapter._read_prefix(key, limit)):
        return start
    return FilePrefix(await call_method(adapter, "size", key), b"")


async def sign_url(adapter: StorageAdapter, key: str, seconds: int, media_type: str, disposition: str) -> str | None:
    if not supports_method(adapter, "signed_url"):
        return None
    url = await call_method(adapter, "signed_url", key, seconds, media_type, disposition)
    if url is None or (isinstance(url, str) and url.startswith(("http://", "https://"))):
        return url
    raise AdapterError(f"{type(adapter).__name__}.signed_url must return an http(s) URL as a str, or None")


async def delete(adapter: StorageAdapter, key: str) -> None:
    if not supports_method(adapter, "delete"):
        raise AdapterError(f"{type(adapter).__name__} has no delete method")
    with suppress(FileNotFoundError):
        await call_method(adapter, "delete", key)


async def abort_uploads(adapter: StorageAdapter, key: str, size: int) -> None:
    """Abort the incomplete uploads of a deleted file. A custom adapter does this in its `delete`."""
    if isinstance(adapter, FsspecAdapter):
        await adapter._abort_uploads(key, size)


async def list_files(adapter: StorageAdapter, prefix: str = "") -> AsyncGenerator[StoredFile, None]:
    """Yield the adapter's files. `prefix` applies only to `FsspecAdapter`, and names an internal directory."""
    if prefix and isinstance(adapter, FsspecAdapter):
        async for file in adapter._list_files(prefix):
            yield file
        return

    # A synchronous generator may hold a thread-bound connection, so one thread creates, consumes and closes it.
    with closing(PinnedThread(_get_thread_pool(adapter))) as thread:
        listing: Any = await thread.call(adapter.files)
        if isinstance(listing, AsyncIterable):
            thread.close()
            async for file in listing:
                yield file
            return
        iterator = await thread.start(iter, listing)
        try:
            while page := await thread.start(lambda: list(islice(iterator, LISTING_BATCH_SIZE))):
                for file in page:
                    yield file
        finally:
            if isinstance(iterator, Generator):
                thread.start(iterator.close)  # Not awaited, because the thread may be blocked.


async def read_description(adapter: StorageAdapter, file: StoredFile) -> str | None:
    """Return a listed file's description. If that needs a request, a deleted file raises `FileNotFoundError`."""
    if file.description is None and isinstance(adapter, FsspecAdapter):
        return await adapter._fetch_description(file.key)
    return file.description or None


def _get_thread_pool(adapter: StorageAdapter) -> DaemonThreadPool:
    if id(adapter) not in _threads:
        _threads[id(adapter)] = DaemonThreadPool("adapter")
        weakref.finalize(adapter, _threads.pop, id(adapter))
    return _threads[id(adapter)]
