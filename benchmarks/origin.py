"""Novo's artifacts API and its downloads. It shares the CPU with the server under test, so it uses `sendfile`."""

import asyncio
import hashlib
import json
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from novo_adapters._support import KIB


@dataclass
class File:
    """One block, kept in memory and repeated up to `size`."""

    descriptor: int
    block_size: int
    size: int
    sha256: str = ""

    def iter_segments(self, requested: range) -> Iterator[tuple[int, int]]:
        """Yield the offset in the block and the length of each segment of `requested`."""
        position = requested.start
        while position < requested.stop:
            offset = position % self.block_size
            length = min(self.block_size - offset, requested.stop - position)
            yield offset, length
            position += length


class Origin:
    """To put the API and the downloads behind a proxy, point the proxy at `port` and set `url` to the proxy's."""

    def __init__(self, ranges: bool = True, keep_alive: bool = True) -> None:
        self.ranges = ranges
        """Whether it honours `Range`, as S3 does, or ignores it."""
        self._common_headers: dict[str, object] = {} if keep_alive else {"Connection": "close"}
        self.port = 0
        self.url = ""
        self.slow_files: set[str] = set()
        """These are sent at 10 KiB per second."""
        self.slow_downloads = 0
        self._files: dict[str, File] = {}
        self._tasks: set[asyncio.Task] = set()

    async def start(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        listener.setblocking(False)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._tasks.add(asyncio.create_task(self._accept(listener)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for file in self._files.values():
            os.close(file.descriptor)

    def add(self, block: bytes, size: int) -> tuple[str, str]:
        """Serve a file of `size` bytes that repeats `block`. Return its id and its SHA-256."""
        artifact_id = f"art_{secrets.token_hex(8)}"
        file = File(os.memfd_create(artifact_id), len(block), size)
        os.write(file.descriptor, block)
        digest = hashlib.sha256()
        for _, length in file.iter_segments(range(size)):
            digest.update(memoryview(block)[:length])
        file.sha256 = digest.hexdigest()
        self._files[artifact_id] = file
        return artifact_id, file.sha256

    def download_url(self, artifact_id: str) -> str:
        return f"{self.url}/downloads/{artifact_id}?token={secrets.token_hex(32)}"

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                task = asyncio.create_task(self._serve(connection))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(ConnectionError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                head = await _read_head(connection)
                path = head.split(" ", 2)[1]
                artifact_id = path.partition("?")[0].rpartition("/")[2]
                if path.startswith("/v1/"):
                    await self._send_metadata(connection, artifact_id)
                else:
                    await self._send_content(connection, artifact_id, head)

    async def _send_metadata(self, connection: socket.socket, artifact_id: str) -> None:
        file = self._files[artifact_id]
        url = self.download_url(artifact_id)
        body = json.dumps({"id": artifact_id, "url": url, "bytes": file.size, "sha256": file.sha256})
        await _respond(connection, "200 OK", self._common_headers | {"Content-Length": len(body)}, body)

    async def _send_content(self, connection: socket.socket, artifact_id: str, head: str) -> None:
        file = self._files[artifact_id]
        status = "200 OK"
        requested = range(file.size)
        headers = self._common_headers | {"ETag": f'"{file.sha256[:32]}"'}
        if self.ranges:
            headers["Accept-Ranges"] = "bytes"
        if self.ranges and (range_match := re.search(r"(?i)\nrange: bytes=(\d+)-(\d*)\r", head)):
            last = int(range_match[2] or file.size)
            requested = requested[int(range_match[1]) : last + 1]
            status = "206 Partial Content"
            headers["Content-Range"] = f"bytes {requested.start}-{requested.stop - 1}/{file.size}"
            if not requested:
                status = "416 Range Not Satisfiable"
                headers["Content-Range"] = f"bytes */{file.size}"
        await _respond(connection, status, headers | {"Content-Length": len(requested)})
        if artifact_id in self.slow_files:
            await self._send_slowly(connection, file, requested)
        else:
            await _send_file(connection, file, requested)

    async def _send_slowly(self, connection: socket.socket, file: File, requested: range) -> None:
        self.slow_downloads += 1
        for start in range(0, len(requested), KIB):
            await _send_file(connection, file, requested[start : start + KIB])
            await asyncio.sleep(0.1)


async def _read_head(connection: socket.socket) -> str:
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        received = await asyncio.get_running_loop().sock_recv(connection, 8 * KIB)
        if not received:
            raise ConnectionResetError
        head += received
    return head.decode()


async def _respond(connection: socket.socket, status: str, headers: dict[str, object], body: str = "") -> None:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    response = f"HTTP/1.1 {status}\r\n{lines}\r\n{body}"
    await asyncio.get_running_loop().sock_sendall(connection, response.encode())


async def _send_file(connection: socket.socket, file: File, requested: range) -> None:
    for offset, length in file.iter_segments(requested):
        end = offset + length
        while offset < end:
            try:
                offset += os.sendfile(connection.fileno(), file.descriptor, offset, end - offset)
            except BlockingIOError:
                await _wait_until_writable(connection)


async def _wait_until_writable(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    writable = asyncio.Event()
    loop.add_writer(connection, writable.set)
    try:
        await writable.wait()
    finally:
        loop.remove_writer(connection)
