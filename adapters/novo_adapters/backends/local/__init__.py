"""The backend for a local or mounted disk. It uses system calls directly, because fsspec has no fsync."""

import asyncio
import io
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from novo_adapters._support import MIB
from novo_adapters._support.batch import Batcher
from novo_adapters._support.threads import PipelinedExecutor
from novo_adapters.backends.base import Backend, FilePrefix, Upload
from novo_adapters.backends.budget import StoreBudget
from novo_adapters.backends.exclusions import is_excluded_directory
from novo_adapters.backends.local.files import StagedFile, delete_files, read_description
from novo_adapters.backends.local.read_batch import ReadBatcher
from novo_adapters.backends.local.volume import Volume
from novo_adapters.backends.staging import Sweeper
from novo_adapters.backends.timeouts import StoreThreadPool, record_progress
from novo_adapters.base import StoredFile
from novo_adapters.limits import AdapterLimits
from novo_adapters.verify import CHUNK_BYTES

T = TypeVar("T")
B = TypeVar("B", bound=Backend)

SMALL_FILE_BYTES = CHUNK_BYTES  # It arrives as one chunk, so writing it in steps would overlap nothing.
# A large file is synced incrementally to keep the disk queue short, because small files' syncs share that queue.
SYNC_STEP_BYTES = 4 * MIB
BATCH_SIZE = 32  # A larger batch leaves the event loop idle while the disk works.
DELETE_BATCH_SIZE = 256

SmallFile = tuple[Upload, bytes]


@dataclass(frozen=True)
class LocalBackendFactory(Generic[B]):
    """Creates a backend for each event loop. All of them share `volume`, whose state must survive `aclose`."""

    backend_type: Callable[[Volume, AdapterLimits], B]
    volume: Volume
    limits: AdapterLimits

    def __call__(self) -> B:
        return self.backend_type(self.volume, self.limits)


class LocalBackend(Backend):
    def __init__(self, volume: Volume, limits: AdapterLimits) -> None:
        self.limits = limits
        self._root = volume.root
        self._volume = volume
        self._threads = StoreThreadPool(limits)
        self._small_files = Batcher[SmallFile, None](self._write_small, BATCH_SIZE)
        self._deletes = Batcher[str, None](self._delete_batch, DELETE_BATCH_SIZE)
        self._small_reads = ReadBatcher(self._threads, limits.read_batch_split_delay)
        self._sweeper = Sweeper(limits)

    @classmethod
    def get_local_directory(cls, location: str) -> Path:
        # Resolved immediately, so that a later chdir does not move the store.
        path = location.partition("://")[2]
        return Path(os.path.abspath(os.path.expanduser(path)))

    @classmethod
    def create_factory(cls, location: str, options: dict[str, Any], limits: AdapterLimits) -> Callable[[], Self]:
        return LocalBackendFactory(cls, Volume(str(cls.get_local_directory(location))), limits)

    def set_budget(self, budget: StoreBudget) -> None:
        self._threads.set_budget(budget.threads)

    async def write(self, upload: Upload) -> None:
        if upload.size <= SMALL_FILE_BYTES:
            await self._small_files.submit((upload, await upload.read()))
        else:
            await self._write_large(upload)

    async def size(self, key: str) -> int:
        return await self._run_on_file(key, os.path.getsize)

    async def read(self, key: str, start: int, end: int) -> bytes:
        def read(path: str) -> bytes:
            with io.FileIO(path) as file:
                return os.pread(file.fileno(), end - start, start)

        return await self._run_on_file(key, read)

    async def read_prefix(self, key: str, limit: int) -> FilePrefix:
        if self._volume.is_fallback:
            await self._verify_first_use()
        return await self._small_reads.submit(partial(self._access_file, key, partial(_read_if_small, limit)))

    async def delete(self, key: str) -> None:
        await self._deletes.submit(key)

    async def files(self, directory: str) -> AsyncIterator[StoredFile]:
        await self._verify_first_use()
        async for file in self._threads.iterate(self._walk(directory)):
            yield file
        # On an unmounted volume, the listing is empty or truncated.
        await self._threads.start(self._volume.require_mounted_if_used)

    async def aclose(self) -> None:
        await self._small_files.aclose()
        await self._deletes.aclose()

    async def _verify_first_use(self) -> None:
        """Raise if the root has no mount marker although a history lists a file in it."""
        if self._volume.is_initialized or await self._threads.start(self._volume.detect_marker):
            return
        await self._volume.load_history(self.limits.history_timeout)
        await self._threads.start(self._volume.require_mounted_if_used)

    async def _write_small(self, files: list[SmallFile]) -> list[Exception | None]:
        return await self._run_batch(self._small_files, partial(self._write_batch, files))

    async def _delete_batch(self, keys: list[str]) -> list[Exception | None]:
        return await self._run_batch(self._deletes, partial(delete_files, self._volume, keys))

    async def _run_batch(self, queue: Batcher[Any, None], batch: Callable[[], T]) -> T:
        try:
            await self._verify_first_use()
            return await self._threads.start(batch)
        except TimeoutError as error:
            # Otherwise each queued batch would wait for its own timeout.
            queue.fail_all(error)
            raise

    async def _write_large(self, upload: Upload) -> None:
        await self._verify_first_use()
        staged_file = StagedFile(self._root, upload.key, upload.description)
        # A step that timed out may still be using the descriptor, which must stay open until the step returns.
        write_lock = threading.Lock()
        sync_lock = threading.Lock()
        writer = PipelinedExecutor(partial(self._start_with_lock, write_lock))
        syncer = PipelinedExecutor(partial(self._start_with_lock, sync_lock))

        def discard() -> None:
            with write_lock, sync_lock:
                staged_file.discard()

        try:
            async with writer, syncer:
                await writer.submit(self._prepare)
                unsynced_bytes = 0
                async for chunk in upload.chunks:
                    await writer.submit(staged_file.write, chunk)
                    if unsynced_bytes >= SYNC_STEP_BYTES:
                        await syncer.submit(staged_file.sync)
                        unsynced_bytes = 0
                    unsynced_bytes += len(chunk)
                await syncer.drain()
                await writer.submit(self._publish, [staged_file])
        except BaseException:
            await self._threads.run_cleanup(discard)
            raise
        if staged_file.error:
            raise staged_file.error

    def _start_with_lock(self, lock: threading.Lock, step: Callable[..., None], *args: object) -> asyncio.Future[None]:
        def run() -> None:
            with lock:
                step(*args)

        return self._threads.start(run)

    def _write_batch(self, files: list[SmallFile]) -> list[Exception | None]:
        self._prepare()
        staged_files = [StagedFile(self._root, upload.key, upload.description) for upload, _ in files]
        for staged_file, (_, data) in zip(staged_files, files, strict=True):
            staged_file.run_step(StagedFile.write, data)
        self._publish(staged_files)
        return [staged_file.error for staged_file in staged_files]

    def _publish(self, staged_files: list[StagedFile]) -> None:
        """Sync all files before renaming any, so that the disk can merge the writes."""
        for staged_file in staged_files:
            staged_file.run_step(StagedFile.sync_and_close)
        for staged_file in staged_files:
            staged_file.run_step(StagedFile.rename)
        self._volume.sync_parent_directories(
            [staged_file.key for staged_file in staged_files if staged_file.error is None]
        )

    def _walk(self, directory: str) -> Iterator[StoredFile]:
        try:
            entries = os.scandir(f"{self._root}/{directory}")
        except FileNotFoundError:
            return
        with entries:
            for entry in entries:
                record_progress()
                with suppress(FileNotFoundError):  # The entry was deleted concurrently.
                    if entry.is_dir(follow_symlinks=False):
                        if not is_excluded_directory(entry.name):
                            yield from self._walk(f"{directory}{entry.name}/")
                    elif entry.is_file():
                        yield _build_stored_file(directory + entry.name, entry)

    def _prepare(self) -> None:
        self._volume.prepare()
        self._sweeper.sweep_if_due(_create_filesystem, self._volume.hidden_directory)

    async def _run_on_file(self, key: str, action: Callable[[str], T]) -> T:
        if self._volume.is_fallback:
            await self._verify_first_use()
        return await self._threads.start(self._access_file, key, action)

    def _access_file(self, key: str, action: Callable[[str], T]) -> T:
        try:
            result = action(f"{self._root}/{key}")
        except FileNotFoundError:
            self._volume.verify_missing_path()
            raise
        self._volume.record_root()
        return result


def _read_if_small(limit: int, path: str) -> FilePrefix:
    """Return only the size of a file over `limit` bytes. It needs a second call anyway, which can be a large one."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        data = os.read(descriptor, size) if size <= limit else b""
    finally:
        os.close(descriptor)
    return FilePrefix(size, data)


def _build_stored_file(key: str, entry: os.DirEntry[str]) -> StoredFile:
    status = entry.stat()
    description = read_description(entry.path)
    return StoredFile(key=key, size=status.st_size, description=description, modified=status.st_mtime)


def _create_filesystem() -> Any:
    import fsspec  # Imported lazily: it is slow to import, and most commands never write.

    return fsspec.filesystem("file")


BACKEND = LocalBackend
