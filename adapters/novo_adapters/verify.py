"""Verification of an artifact's size and SHA-256 while it is streamed."""

import hashlib
from collections.abc import AsyncGenerator

from novo_adapters._support import KIB, MIB
from novo_adapters._support.threads import PipelinedExecutor, run_in_thread
from novo_adapters.errors import ContentMismatch

CHUNK_BYTES = 2 * MIB
HASH_INLINE_BYTES = 512 * KIB  # Below this size, a thread switch costs more than the hashing.

Chunks = AsyncGenerator[bytes, None]


async def verify_chunks(source: Chunks, size: int, sha256: str, chunk_bytes: int = CHUNK_BYTES) -> Chunks:
    """Yield `source` in chunks of at least `chunk_bytes`, withholding the last until size and digest match."""
    digest = hashlib.sha256()
    buffered: list[bytes] = []
    received_bytes = 0
    yielded_bytes = 0
    hasher = PipelinedExecutor()
    try:
        async for piece in source:
            received_bytes += len(piece)
            if received_bytes > size:
                raise ContentMismatch(f"the content is longer than the declared {size} bytes")
            buffered.append(piece)
            if received_bytes - yielded_bytes >= chunk_bytes and received_bytes < size:
                chunk = b"".join(buffered)
                buffered = []
                yielded_bytes = received_bytes
                if len(chunk) > HASH_INLINE_BYTES or hasher.is_busy:
                    await hasher.submit(digest.update, chunk)
                else:
                    digest.update(chunk)
                yield chunk
    finally:
        await source.aclose()
    if yielded_bytes:
        await hasher.drain()
    if received_bytes < size:
        raise ContentMismatch(f"the content has {received_bytes} bytes, not the declared {size}")
    last_chunk = b"".join(buffered)
    if len(last_chunk) > HASH_INLINE_BYTES:
        await run_in_thread(digest.update, last_chunk)
    else:
        digest.update(last_chunk)
    if digest.hexdigest() != sha256:
        raise ContentMismatch(f"the content's SHA-256 is {digest.hexdigest()}, not the declared {sha256}")
    yield last_chunk
