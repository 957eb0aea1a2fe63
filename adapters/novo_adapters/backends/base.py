"""The interface between `FsspecAdapter` and a filesystem."""

import errno
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from novo_adapters.backends.budget import StoreBudget
from novo_adapters.base import StoredFile
from novo_adapters.limits import AdapterLimits

HIDDEN_DIRECTORY = ".novo-tmp"
METADATA_DIRECTORY = f"{HIDDEN_DIRECTORY}/notes"
HELD_DIRECTORY = "novo-held"
HELD_SIDECAR_SUFFIX = "_note"

PERMANENT_ERRNOS = (errno.ENAMETOOLONG, errno.EROFS, errno.ELOOP, errno.EXDEV, errno.EILSEQ, errno.EINVAL)
# A `TypeError` is caused by an option that the filesystem does not support.
PERMANENT_ERRORS = (PermissionError, NotADirectoryError, IsADirectoryError, NotImplementedError, TypeError)


class Upload(NamedTuple):
    key: str
    chunks: AsyncIterator[bytes]
    size: int
    media_type: str
    options: Mapping[str, Any]
    description: str = ""
    sha256: str | None = None
    """The hex digest of the whole file."""
    max_buffer_bytes: int | None = None
    """Limits the parts that are in memory together. One part is always allowed."""
    is_streaming: bool = False
    """Whether `chunks` arrive over the network, in the size that `Backend.select_streaming_chunk_bytes` chose."""

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks])


class FilePrefix(NamedTuple):
    size: int
    """The size of the whole file."""
    data: bytes


class Backend(ABC):
    """One filesystem, used from one event loop. A missing file is a `FileNotFoundError`."""

    is_durable = True
    retention_options: tuple[str, ...] = ()
    """The upload options that prevent deletion of the file."""
    is_immutable: bool | None = False
    """Whether a retention policy kept the latest check's probe file. None if it may, and no check has run yet."""

    def __init__(self, location: str, options: dict[str, Any], limits: AdapterLimits) -> None:
        self.location = location
        self.limits = limits
        self.options = {**options, "skip_instance_cache": True, "use_listings_cache": False}

    @classmethod
    def create_factory(cls, location: str, options: dict[str, Any], limits: AdapterLimits) -> Callable[[], Self]:
        return lambda: cls(location, options, limits)

    @classmethod
    def get_local_directory(cls, location: str) -> Path | None:
        """Return the local directory that `location` names, or None for a remote location."""
        return None

    @classmethod
    def requires_ascii_keys(cls, options: Mapping[str, Any]) -> bool:
        """Return whether the store with these storage options rejects a key that has a non-ASCII character."""
        return False

    @classmethod
    def is_retention_error(cls, error: Exception) -> bool:
        """Return whether a retention policy or a hold prevented deleting or replacing an existing file."""
        return False

    @classmethod
    def is_permanent(cls, error: Exception) -> bool:
        """Return whether a retry would fail with the same error. An unknown error is treated as transient."""
        if isinstance(error, PERMANENT_ERRORS):
            return True
        return isinstance(error, OSError) and error.errno in PERMANENT_ERRNOS

    @classmethod
    def may_be_upload_policy(cls, error: Exception) -> bool:
        """Return whether `error` may be a policy denial that different upload options would avoid."""
        return False

    @abstractmethod
    def set_budget(self, budget: StoreBudget) -> None:
        """Count this backend's threads and connections against `budget`. Call it before any operation."""

    def select_streaming_chunk_bytes(self, size: int) -> int | None:
        """Return a chunk size for a download of `size` bytes, if `write` gains from getting small chunks early."""
        return None

    @abstractmethod
    async def write(self, upload: Upload) -> None:
        """Publish the whole file atomically and durably, or leave the key unchanged."""

    @abstractmethod
    async def size(self, key: str) -> int: ...

    @abstractmethod
    async def read(self, key: str, start: int, end: int) -> bytes: ...

    async def read_prefix(self, key: str, limit: int) -> FilePrefix | None:
        """Return the file's size and up to `limit` leading bytes, or None if that needs more than one request."""
        return None

    @abstractmethod
    async def delete(self, key: str) -> None:
        """Delete the file and its staged files or versions, even if the file itself no longer exists."""

    async def abort_uploads(self, key: str, size: int) -> None:
        """Abort incomplete multipart uploads of a deleted file of `size` bytes, unless `delete` does so."""
        return

    async def signed_url(self, key: str, seconds: int, media_type: str, disposition: str) -> str | None:
        """See `StorageAdapter.signed_url`."""
        return None

    @abstractmethod
    def files(self, directory: str) -> AsyncIterator[StoredFile]:
        """Yield the files below `directory` recursively, with keys that are relative to the root.

        `directory` is empty or ends in a slash. A missing directory has no files. A backend that walks a tree does not
        enter an excluded directory, which may be huge or unreadable.
        """

    async def fetch_description(self, key: str) -> str | None:
        """Return a file's description, for a store whose listings omit descriptions."""
        return None

    @abstractmethod
    async def aclose(self) -> None: ...
