"""Checks whether a delivery's file can be read now, which its record cannot show."""

import asyncio
from contextlib import aclosing
from typing import Literal, NamedTuple

from novo_receiver.ledger import Record
from novo_receiver.limits import Limits
from novo_receiver.storage.reader import OpenFile
from novo_receiver.web.actions import Actions
from novo_receiver.web.errors import log_failure


class FileProblem(NamedTuple):
    kind: Literal["missing", "changed", "unreachable"]
    message: str


class FileCheck(NamedTuple):
    problem: FileProblem | None = None
    prefix: bytes = b""
    unreadable_reason: str | None = None
    """Why the file cannot be read although it has no known problem: its store has no `read` method, for example."""


async def check_file(record: Record, actions: Actions, limits: Limits, prefix_size: int) -> FileCheck:
    """Check the file's existence and size, not its digest, and read its first `prefix_size` bytes."""
    location = "the fallback store" if record.held else "its store"
    try:
        async with asyncio.timeout(limits.preview_timeout):
            prefix = await _read_checked_prefix(record, actions, prefix_size)
    except TimeoutError:
        return FileCheck(FileProblem("unreachable", f"{location} did not respond in {limits.preview_timeout} s"))
    except FileNotFoundError:
        return FileCheck(FileProblem("missing", f"the delivery's file is not in {location}"))
    except Exception as error:
        failure = log_failure(error, "console_failed")
        if failure.code == "file_not_found":
            return FileCheck(FileProblem("missing", failure.message))
        if failure.status >= 500:
            return FileCheck(FileProblem("unreachable", failure.message))
        return FileCheck(unreadable_reason=failure.message)
    if prefix is None:
        message = f"the file in {location} does not have the recorded {record.size:,} bytes"
        return FileCheck(FileProblem("changed", message))
    return FileCheck(prefix=prefix)


async def _read_checked_prefix(record: Record, actions: Actions, prefix_size: int) -> bytes | None:
    """Return None if the file does not have the recorded size."""
    file = await actions.open_file(record, prefix_size)
    if file.size != record.size:
        return None
    if file.store is None:  # Opening a held copy does not contact the fallback store, so read its last byte.
        start = max(record.size - 1, 0)
        suffix = await _read_range(file, start, record.size)
        if start + len(suffix) != record.size:
            return None
    end = min(prefix_size, file.size)
    if len(file.first) >= end:
        return file.first[:end]
    return await _read_range(file, 0, end)


async def _read_range(file: OpenFile, start: int, end: int) -> bytes:
    async with aclosing(file.read(start, end)) as chunks:
        return b"".join([chunk async for chunk in chunks])
