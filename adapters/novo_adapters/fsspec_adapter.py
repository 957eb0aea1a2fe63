"""The adapter for directories, buckets and every other fsspec URL."""

import os
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from novo_adapters._support.loops import LoopLocal
from novo_adapters._support.redact import describe_error, redact
from novo_adapters.artifact import Artifact
from novo_adapters.backends import resolve_backend
from novo_adapters.backends.base import Backend, FilePrefix, Upload
from novo_adapters.backends.budget import StoreBudget
from novo_adapters.backends.check import check_store
from novo_adapters.backends.exclusions import is_excluded_path
from novo_adapters.backends.locations import normalize_location
from novo_adapters.base import StorageAdapter, Stored, StoredFile
from novo_adapters.errors import AdapterError, StorageRejected, StorageUnavailable
from novo_adapters.limits import DEFAULT_LIMITS, AdapterLimits
from novo_adapters.names import escape_non_ascii, safe_segment, split_extension

_UNSAFE_SEGMENTS = frozenset({"", ".", ".."})
_SAFE_CHARACTERS = re.compile(r"[^\x00-\x1f\x7f\\]*")


class FsspecAdapter(StorageAdapter):
    """Stores artifacts under a directory or an fsspec URL. `storage_options` are passed to the filesystem.

    Subclasses may override `key`, `url` and `options`. These run on the event loop, so they must not block. They
    must be pure functions of the artifact (no clock, no random value), so that all replicas return the same
    response.
    """

    def __init__(
        self, location: str | os.PathLike[str], /, *, _limits: AdapterLimits = DEFAULT_LIMITS, **storage_options: Any
    ) -> None:
        # A password may contain any character, so messages omit everything up to the last @.
        without_credentials = re.sub("://.*@", "://", os.fspath(location))
        self._location = redact(without_credentials)
        self._storage_options = storage_options
        backend_type, backend_factory = resolve_backend(location, storage_options, _limits)
        self._directory = backend_type.get_local_directory(normalize_location(location))
        self._backend_factory = backend_factory
        self._is_permanent = backend_type.is_permanent
        self._requires_ascii_keys = backend_type.requires_ascii_keys(storage_options)
        self._backend: LoopLocal[Backend] = LoopLocal(backend_factory)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._location!r})"

    def key(self, artifact: Artifact) -> str:
        """Return the file's path relative to the root. It must contain `artifact.id`, which makes it unique.

        `artifact.filename` is already sanitised. Pass any other text through `safe_segment`.
        """
        stem, extension = split_extension(artifact.filename)
        return f"{safe_segment(artifact.origin.run_id)}/{stem}.{artifact.id}{extension}"

    def url(self, artifact: Artifact, key: str) -> str | None:
        """Return a permanent URL for the file, such as a CDN's, or None to use the receiver's signed link."""
        return None

    def options(self, artifact: Artifact) -> Mapping[str, Any]:
        """Return arguments for the upload request, such as tags or a KMS key. A local directory ignores them."""
        return {}

    async def save(self, artifact: Artifact) -> Stored:
        stored = self._plan_save(artifact)
        with self._translate_errors():
            backend = self._backend.get()
        chunk_bytes = backend.select_streaming_chunk_bytes(artifact.size) if artifact._content.is_download else None
        upload = Upload(
            key=stored.key,
            chunks=artifact._stream(chunk_bytes),
            size=artifact.size,
            media_type=artifact.media_type,
            options=self.options(artifact),
            description=artifact.description,
            sha256=artifact.sha256,
            max_buffer_bytes=artifact._content.max_buffer_bytes,
            is_streaming=chunk_bytes is not None,
        )
        with self._translate_errors():
            await backend.write(upload)
        return stored

    async def size(self, key: str) -> int:
        with self._translate_errors(FileNotFoundError):
            return await self._backend.get().size(_validate_key(key))

    async def read(self, key: str, start: int, end: int) -> bytes:
        with self._translate_errors(FileNotFoundError):
            return await self._backend.get().read(_validate_key(key), start, end)

    async def delete(self, key: str) -> None:
        with self._translate_errors(FileNotFoundError):
            await self._backend.get().delete(_validate_key(key))

    async def signed_url(self, key: str, seconds: int, media_type: str, disposition: str) -> str | None:
        if type(self).read is not FsspecAdapter.read:
            return None  # An overridden `read` may transform the stored bytes, for example by decrypting them.
        if type(self).url is not FsspecAdapter.url:
            return None  # A signed URL contains the key, which would reveal the permanent URL.
        with self._translate_errors():
            return await self._backend.get().signed_url(_validate_key(key), seconds, media_type, disposition)

    def files(self) -> AsyncIterator[StoredFile]:
        return self._list_files("")

    async def check(self) -> None:
        """Write, read and delete a probe file, with the upload options that `save` would use."""
        with self._translate_errors():
            backend = self._backend.get()
            if not backend.is_durable:
                raise AdapterError(f"{self._location} cannot keep files durably: use a directory or a bucket")
            await check_store(backend, self.options)

    async def aclose(self) -> None:
        if backend := self._backend.pop():
            await backend.aclose()

    def _set_budget(self, budget: StoreBudget) -> None:
        """Applies to the backends that are created from now on."""
        backend_factory = self._backend_factory  # Not `self`: a reference cycle would delay closing an SFTP connection.

        def create_backend() -> Backend:
            backend = backend_factory()
            backend.set_budget(budget)
            return backend

        self._backend.factory = create_backend

    def _plan_save(self, artifact: Artifact) -> Stored:
        """Compute the result of `save` without accessing the store."""
        key = artifact._key or self.key(artifact)
        if self._requires_ascii_keys:
            key = escape_non_ascii(key)
        if artifact.id not in key:
            raise AdapterError(f"the key {key!r} must contain artifact.id, or files could overwrite each other")
        return Stored(key=_validate_key(key), url=self.url(artifact, key))

    async def _read_prefix(self, key: str, limit: int) -> FilePrefix | None:
        for name in ("size", "read"):
            if getattr(getattr(self, name), "__func__", None) is not getattr(FsspecAdapter, name):
                return None  # An override may transform the stored bytes, so it must not be bypassed.
        with self._translate_errors(FileNotFoundError):
            return await self._backend.get().read_prefix(_validate_key(key), limit)

    async def _list_files(self, directory: str) -> AsyncIterator[StoredFile]:
        with self._translate_errors():
            async for file in self._backend.get().files(directory):
                if not is_excluded_path(file.key.removeprefix(directory)):
                    yield file

    async def _abort_uploads(self, key: str, size: int) -> None:
        with self._translate_errors():
            await self._backend.get().abort_uploads(_validate_key(key), size)

    async def _fetch_description(self, key: str) -> str | None:
        with self._translate_errors(FileNotFoundError):
            return await self._backend.get().fetch_description(_validate_key(key))

    @contextmanager
    def _translate_errors(self, *expected: type[Exception]) -> Iterator[None]:
        """Convert errors other than `expected` to `StorageRejected` or `StorageUnavailable`."""
        try:
            yield
        except Exception as error:
            if isinstance(error, (AdapterError, *expected)):
                raise
            message = f"{self._location}: {describe_error(error)}"
            if self._is_permanent(error):
                raise StorageRejected(message) from None
            raise StorageUnavailable(message) from None


def _validate_key(key: str) -> str:
    if not _UNSAFE_SEGMENTS.isdisjoint(key.split("/")) or not _SAFE_CHARACTERS.fullmatch(key):
        raise AdapterError(f"the key {key!r} must be a relative path with no empty, '.' or '..' segment")
    return key
