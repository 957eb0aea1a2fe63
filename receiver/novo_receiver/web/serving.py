"""Builds the response for one stored file. The caller has already authorised the request."""

import hashlib
import os
import re
from urllib.parse import quote
from weakref import WeakValueDictionary

from starlette.requests import Request
from starlette.responses import Response

from novo_adapters._support import MIB
from novo_receiver.content.budget import Reservation
from novo_receiver.errors import DeliveryError
from novo_receiver.limits import Limits
from novo_receiver.protocol.links import Link
from novo_receiver.storage.reader import OpenFile
from novo_receiver.web.errors import render_error
from novo_receiver.web.headers import (
    SAMPLE_BYTES,
    build_content_type,
    evaluate_preconditions,
    get_content_security_policy,
    is_whole_file_request,
    needs_sample,
    parse_range,
)
from novo_receiver.web.streaming import ChunkedRange, ReadBudget, create_file_response, get_slice_size

FIRST_READ_BYTES = 1 * MIB
# Clients disagree on how to escape a quote or a backslash. Some decode `%20`, split at `;` or take `/` for a path.
_UNSAFE_IN_FILENAME = re.compile(r'(?:[^ -~]|["\\%;/])+')


class FileServer:
    def __init__(self, limits: Limits, *, allow_scripts: bool) -> None:
        self._limits = limits
        self._allow_scripts = allow_scripts
        self._on_cloud_run = "K_SERVICE" in os.environ
        # One budget for each store, so that readers of a stalled store cannot exhaust the others' memory.
        self._read_budgets = WeakValueDictionary[str, ReadBudget]()  # Freed with its last reader.

    def reserve_first_read(self, request: Request, store_name: str) -> Reservation:
        """Reserve memory for the bytes to read while the file is opened. The reservation's `size` is their number."""
        if request.method == "GET" and is_whole_file_request(request.scope):
            return self.reserve_read(store_name, FIRST_READ_BYTES)
        return self.reserve_read(store_name, 0)

    def reserve_read(self, store_name: str, requested_size: int) -> Reservation:
        return self._get_read_budget(store_name).reserve_for_open(requested_size)

    async def serve(self, request: Request, link: Link, file: OpenFile) -> Response:
        """Respond to a `GET` or `HEAD`. Raise the store's error if it fails before the first byte."""
        headers = self._build_headers(link)
        is_head = request.method == "HEAD"
        status = 200
        start = 0
        end = file.size
        if not is_whole_file_request(request.scope):
            if precondition_status := evaluate_preconditions(request.headers, headers["ETag"]):
                return Response(status_code=precondition_status, headers=headers)
            if not is_head and (byte_range := parse_range(request.headers, headers["ETag"], file.size)):
                start, end = byte_range
                if start >= end:
                    error = DeliveryError("range_not_satisfiable", f"the file has {file.size} bytes")
                    return render_error(error, {"Content-Range": f"bytes */{file.size}"})
                status = 206
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{file.size}"

        sample = b""
        if file.size and needs_sample(link.media_type):
            sample = await _read_sample(file, self._get_read_budget(link.store))
        headers["Content-Type"] = build_content_type(link.media_type, sample)
        headers["Content-Length"] = str(end - start)
        if is_head:
            return Response(b"", status, headers)
        if end <= len(sample):
            return Response(sample[start:end], status, headers)
        if end <= len(file.first) and end - start <= get_slice_size(self._limits):
            return Response(file.first[start:end], status, headers)

        body = ChunkedRange(file.read, start, end, self._get_read_budget(link.store), may_read_ahead=file.is_remote)
        if prefetched := file.first[start:end]:
            body.set_first_chunk(prefetched)
        response = await create_file_response(body, link.key, status, headers)
        if self._on_cloud_run and end - start > self._limits.cloud_run_max_unchunked_bytes:
            del response.headers["Content-Length"]  # The server then sends it chunked.
        return response

    def _get_read_budget(self, store_name: str) -> ReadBudget:
        read_budget = self._read_budgets.get(store_name)
        if read_budget is None:
            read_budget = ReadBudget(self._limits)
            self._read_budgets[store_name] = read_budget
        return read_budget

    def _build_headers(self, link: Link) -> dict[str, str]:
        digest = hashlib.sha256(f"{link.store}/{link.key}".encode()).hexdigest()
        return {
            "Accept-Ranges": "bytes",
            # Revalidated every time, so that a delete, a revoked key and the link hook all take effect.
            "Cache-Control": "private, no-cache",
            "Content-Disposition": build_content_disposition(link),
            "Content-Security-Policy": get_content_security_policy(link.media_type, self._allow_scripts),
            "ETag": f'"{digest[:32]}"',
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
            "X-DNS-Prefetch-Control": "off",
            "X-Robots-Tag": "noindex, nofollow",
        }


def build_content_disposition(link: Link) -> str:
    disposition = "attachment" if link.download else "inline"
    ascii_name = _UNSAFE_IN_FILENAME.sub("_", link.name)
    encoded_name = quote(link.name, safe="")
    return f"{disposition}; filename=\"{ascii_name}\"; filename*=UTF-8''{encoded_name}"


async def _read_sample(file: OpenFile, read_budget: ReadBudget) -> bytes:
    size = min(file.size, SAMPLE_BYTES)
    if len(file.first) >= size:
        return file.first[:size]
    return await ChunkedRange(file.read, 0, size, read_budget).read(size)
