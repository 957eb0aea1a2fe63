"""`Artifact`, the input of an adapter, and its verified content."""

import asyncio
import io
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal

from novo_adapters._support.temporary import TemporaryFile
from novo_adapters._support.threads import PipelinedExecutor
from novo_adapters.errors import AdapterError, StorageUnavailable
from novo_adapters.verify import CHUNK_BYTES, Chunks, verify_chunks


@dataclass(frozen=True, slots=True, kw_only=True)
class Origin:
    """The source of an artifact. Every field is from the signed body, unsanitised."""

    run_id: str
    thread_id: str | None = None
    agent_id: str | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    step_number: int | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The undocumented keys of Novo's `content` object.

    They share 256 KiB equally, and a value that exceeds its share, or 64 KiB, is None. Above 1,000 keys or 1 MiB,
    only the keys that name the file are kept.
    """


class Content:
    """The source of an artifact's bytes, and the outcome of reading them since the last `reset`."""

    def __init__(
        self,
        source: Callable[[], Chunks],
        chunk_bytes: int = CHUNK_BYTES,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.loop = loop or asyncio.get_running_loop()
        self.is_complete = False
        self.was_fully_read = False  # Unlike `is_complete`, this is not cleared by `reset`.
        self.error: Exception | None = None
        self.is_closed = False
        self.chunk_count = 0  # It only grows, so it shows whether any reader is making progress.
        self.is_waiting_for_source = False
        self.max_buffer_bytes: int | None = None  # The memory reserved for the current save, under a memory limit.
        self.prefer_disk = False  # Whether temporary files avoid a tmpfs.
        self.is_download = False
        self._source = source
        self._chunk_bytes = chunk_bytes
        self._streams: list[Chunks] = []

    def stream(self, size: int, sha256: str, chunk_bytes: int | None = None) -> Chunks:
        self._require_open()
        stream = self._read_verified(size, sha256, chunk_bytes or self._chunk_bytes)
        self._streams.append(stream)
        return stream

    def is_loop_current(self) -> bool:
        try:
            return asyncio.get_running_loop() is self.loop
        except RuntimeError:
            return False

    async def reset(self) -> None:
        """Close abandoned streams, and clear `is_complete` and `error`."""
        while self._streams:
            stream = self._streams.pop()
            if not getattr(stream, "ag_running", False):
                await stream.aclose()
        self.is_complete = False
        self.error = None

    async def _read_verified(self, size: int, sha256: str, chunk_bytes: int) -> Chunks:
        self._require_open()
        byte_count = 0
        self.is_waiting_for_source = True
        try:
            async with aclosing(verify_chunks(self._source(), size, sha256, chunk_bytes)) as chunks:
                async for chunk in chunks:
                    self._require_open()
                    byte_count += len(chunk)
                    if byte_count == size:
                        self.is_complete = True
                        self.was_fully_read = True
                        self.error = None
                    self.chunk_count += 1
                    if chunk:
                        self.is_waiting_for_source = False
                        yield chunk
                        self.is_waiting_for_source = True
        except Exception as error:
            self._require_open()  # If the content was closed during the read, report that instead of `error`.
            self.error = error
            raise
        finally:
            self.is_waiting_for_source = False

    def _require_open(self) -> None:
        if self.is_closed:
            raise AdapterError(
                "the artifact can no longer be read, because its delivery has ended. Read it before "
                "your hook returns, or read the stored file with `receiver.deliveries.stream`"
            ) from None


class TemporaryCopy:
    """The verified bytes in a temporary file. Use `with` in a synchronous function, or `async with`."""

    def __init__(self, chunks: AsyncIterator[bytes], content: Content) -> None:
        self._chunks = chunks
        self._content = content

    async def __aenter__(self) -> BinaryIO:
        try:
            self._file = TemporaryFile(prefer_disk=self._content.prefer_disk)
            try:
                async with PipelinedExecutor() as writer:
                    async for chunk in self._chunks:
                        await writer.submit(self._file.append, chunk)
                self._file.file.seek(0)
            except BaseException:
                self._file.close()
                raise
        except OSError as error:
            raise StorageUnavailable(f"no temporary directory is writable: {error.strerror}") from error
        return self._file.file

    async def __aexit__(self, *exc_info: object) -> None:
        self._file.close()

    def __enter__(self) -> BinaryIO:
        if self._content.is_loop_current():
            raise AdapterError("in an `async def`, write `async with artifact.open()`")
        return asyncio.run_coroutine_threadsafe(self.__aenter__(), self._content.loop).result()

    def __exit__(self, *exc_info: object) -> None:
        self._file.close()


@dataclass(frozen=True, slots=True, kw_only=True)
class Artifact:
    """One file from Novo.

    `stream`, `read` and `open` each start at byte 0 and may be called repeatedly. If verification fails, they raise
    before returning the last chunk; let that error propagate. After the response to the delivery has been sent,
    they raise `AdapterError`.
    """

    id: str
    """The same for every delivery of this artifact, on every replica. ASCII letters, digits and `_`."""
    kind: Literal["tool_result", "export"]
    """An oversized tool result, or a file that the agent created."""
    filename: str
    """Safe as one segment of a path, and never empty. Not unique."""
    name: str = ""
    """The original name, for display: one line of visible text. It is not safe in a path."""
    media_type: str
    """Safe as the value of a header."""
    size: int
    sha256: str
    """Lower-case hex."""
    origin: Origin
    labels: Mapping[str, str] = field(default_factory=dict)
    """The labels that the receiver's `before_save` hook returned."""
    description: str = field(default="", repr=False)
    """The metadata that `ledger rebuild` needs. Store it with the file, and return it from `files`.

    It is opaque: at most 1,500 ASCII letters, digits, `.`, `-`, `_` and `=`. It is empty if there is none.
    """
    _content: Content = field(repr=False, compare=False)
    _key: str | None = field(default=None, repr=False, compare=False)
    """The key of a link that was already issued. `FsspecAdapter` uses it instead of calling `key`."""

    def __post_init__(self) -> None:
        if not self.name:
            object.__setattr__(self, "name", self.filename)

    def stream(self) -> AsyncIterator[bytes]:
        """Yield the content in chunks of a few MiB. The last chunk is yielded only after verification."""
        return self._stream()

    def _stream(self, chunk_bytes: int | None = None) -> AsyncIterator[bytes]:
        if not self._content.is_loop_current():
            raise AdapterError(
                "`stream` and `read` are async. In a synchronous function, write `with artifact.open() as file`"
            )
        return self._content.stream(self.size, self.sha256, chunk_bytes)

    def read(self) -> Coroutine[Any, Any, bytes]:
        """Return the whole content in memory. An export can be gigabytes; `stream` and `open` support any size."""
        return _join_chunks(self.stream())

    def open(self) -> TemporaryCopy:
        """Return a context manager for a seekable temporary file. Use `with` in synchronous code, or `async with`."""
        return TemporaryCopy(self._content.stream(self.size, self.sha256), self._content)


async def _join_chunks(chunks: AsyncIterator[bytes]) -> bytes:
    buffer = io.BytesIO()  # Joining a list of chunks would double the peak memory.
    async for chunk in chunks:
        buffer.write(chunk)
    return buffer.getvalue()
