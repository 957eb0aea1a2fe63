"""A request body that is sent while its content is still being downloaded."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from typing import NoReturn, Self

from novo_adapters._support import KIB
from novo_adapters.backends.base import Upload
from novo_adapters.backends.timeouts import record_progress

STREAMING_CHUNK_BYTES = 128 * KIB


class StreamingBody:
    """Buffers all of an upload, so that the download never waits for the bucket and the body can be sent again.

    `Upload.chunks` withholds its last chunk until the digest matches, so a request with wrong content never completes.
    """

    def __init__(self, upload: Upload, wait_timeout: float) -> None:
        self.size = upload.size
        self.sha256 = upload.sha256
        self.expects_continue = False
        self.is_abandoned = False
        """Whether the failed request should be repeated with the whole content."""
        self._upload = upload
        self._remaining_wait_seconds = wait_timeout
        self._pieces: list[memoryview] = []
        self._next_index = 0
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._buffering = asyncio.create_task(self._buffer_chunks())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._buffering.cancel()
        await asyncio.gather(self._buffering, return_exceptions=True)

    def __len__(self) -> int:
        return self.size

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        self.seek(0)
        while piece := await self.read():
            yield piece

    def seek(self, offset: int) -> None:
        assert offset == 0, "an SDK seeks only to repeat its request"
        self._next_index = 0

    async def read(self, size: int = -1) -> memoryview:
        """Return the next piece, whatever `size` is: S3 rejects a chunk under 8 KiB unless it is the last."""
        while self._next_index == len(self._pieces) and not self._buffering.done():
            await self._wait_for_change()
        record_progress()
        if self._next_index < len(self._pieces):
            self._next_index += 1
            return self._pieces[self._next_index - 1]
        if self._buffering.cancelled() or self._buffering.exception():
            self.abandon("the content could not be read")
        return memoryview(b"")

    async def read_all(self) -> bytes:
        """Wait for the whole content, and hand it over. Raise the content's error, if there is one."""
        await self._buffering
        data = b"".join(self._pieces)
        self._pieces.clear()
        return data

    def abandon(self, cause: str) -> NoReturn:
        """Fail the request. An SDK may wrap the error, so callers check `is_abandoned`."""
        self.is_abandoned = True
        raise ConnectionAbortedError(f"the streaming upload was abandoned: {cause}")

    async def _wait_for_change(self) -> None:
        """The total wait is limited, because the request occupies a slot, and a bucket closes an idle connection."""
        self._changed.clear()
        started_at = time.monotonic()
        try:
            async with asyncio.timeout(self._remaining_wait_seconds):
                await self._changed.wait()
        except TimeoutError:
            self.abandon("the content arrives too slowly")
        self._remaining_wait_seconds -= time.monotonic() - started_at

    async def _buffer_chunks(self) -> None:
        try:
            async for chunk in self._upload.chunks:
                # Each piece that is sent counts as progress, so a large chunk is split into equal pieces.
                piece_count = max(len(chunk) // STREAMING_CHUNK_BYTES, 1)
                piece_bytes = math.ceil(len(chunk) / piece_count)
                view = memoryview(chunk)
                self._pieces += [view[start : start + piece_bytes] for start in range(0, len(view), piece_bytes)]
                self._changed.set()
        finally:
            self._changed.set()
