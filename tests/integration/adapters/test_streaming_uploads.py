"""A download is sent to S3 while it arrives, and becomes visible only if its digest matches."""

import asyncio
import base64
import hashlib
import io
import random
import threading
import zlib

import pytest

from novo_adapters import FsspecAdapter, calls
from novo_adapters._support import KIB
from novo_adapters.backends.streaming import StreamingBody
from novo_adapters.errors import ContentMismatch, StorageRejected
from novo_adapters.limits import AdapterLimits
from tests.support.adapters import create_adapter_with_options, create_artifact, create_bucket_adapter, run_and_close
from tests.support.origin import create_tls_context, hang_up, reply
from tests.support.s3_responses import build_s3_error

DATA = random.Random(5).randbytes(700 * KIB)
HALF = len(DATA) // 2
LONG_TIMEOUTS = {"streaming_wait_timeout": 30, "idle_timeout": 60}


async def save_download(adapter, data=DATA, before_second_half=None):
    """Save an artifact that declares `DATA`, and whose download yields `data`."""

    async def download():
        yield data[:HALF]
        if before_second_half:
            await before_second_half()
        yield data[HALF:]

    artifact = create_artifact(DATA, chunks=download())
    artifact._content.is_download = True
    return await calls.save(adapter, artifact)


def list_bodies(bucket):
    return [request["body"] for request in bucket.requests]


@pytest.fixture
def first_piece_sent(monkeypatch):
    """An event that is set once the HTTP client has sent a piece of a streaming body, and asks for the next."""
    event = threading.Event()
    read = StreamingBody.read

    async def record_read(self, size=-1):
        if self._next_index:
            event.set()
        return await read(self, size)

    monkeypatch.setattr(StreamingBody, "read", record_read)
    return event


async def wait_for(event):
    assert await asyncio.to_thread(event.wait, 20)


def test_save_download_starts_upload_before_download_ends(make_origin, first_piece_sent):
    bucket = make_origin(reply())
    adapter = create_bucket_adapter("s3", bucket.url, **LONG_TIMEOUTS)
    run_and_close(adapter, save_download(adapter, before_second_half=lambda: wait_for(first_piece_sent)))
    assert list_bodies(bucket) == [DATA]
    assert bucket.requests[0]["headers"]["x-amz-content-sha256"] == hashlib.sha256(DATA).hexdigest()


@pytest.mark.parametrize("data", [DATA[:-1] + b"?", DATA[:-1], DATA + b"?"], ids=["wrong", "short", "long"])
def test_save_download_with_wrong_content_stores_nothing(s3, first_piece_sent, data):
    bucket = s3.create_unique_bucket()
    adapter = FsspecAdapter(f"s3://{bucket}", endpoint_url=s3.url, _limits=AdapterLimits(**LONG_TIMEOUTS))
    with pytest.raises(ContentMismatch):
        run_and_close(adapter, save_download(adapter, data, lambda: wait_for(first_piece_sent)))
    assert s3.keys(bucket) == []


def test_save_download_when_slow_repeats_request_with_whole_file(make_origin):
    aborted = threading.Event()
    bucket = make_origin(lambda request: aborted.set(), reply())
    adapter = create_bucket_adapter("s3", bucket.url, streaming_wait_timeout=1)
    run_and_close(adapter, save_download(adapter, before_second_half=lambda: wait_for(aborted)))
    partial_body, whole_body = list_bodies(bucket)
    assert len(partial_body) <= HALF
    assert whole_body == DATA


def test_save_download_on_closed_connection_resends_whole_body(make_origin):
    async def save_twice():
        await save_download(adapter)
        await save_download(adapter)

    bucket = make_origin(reply(), hang_up, reply())
    adapter = create_bucket_adapter("s3", bucket.url, **LONG_TIMEOUTS)
    run_and_close(adapter, save_twice())
    assert list_bodies(bucket) == [DATA] * 3


def test_save_download_on_bucket_error_raises_without_second_request(make_origin):
    bucket = make_origin(build_s3_error(403, "AccessDenied"))
    adapter = create_bucket_adapter("s3", bucket.url, **LONG_TIMEOUTS)
    with pytest.raises(StorageRejected, match="AccessDenied"):
        run_and_close(adapter, save_download(adapter))
    assert len(bucket.requests) == 1


def test_save_download_when_bucket_demands_md5_repeats_request(make_origin):
    error = b"<Error><Code>InvalidRequest</Code><Message>Content-MD5 is required</Message></Error>"
    bucket = make_origin(reply(400, error), reply())
    adapter = create_bucket_adapter("s3", bucket.url, **LONG_TIMEOUTS)
    run_and_close(adapter, save_download(adapter))
    assert ["Content-MD5" in request["headers"] for request in bucket.requests] == [False, True]
    assert list_bodies(bucket) == [DATA] * 2


@pytest.mark.parametrize(
    ("options", "config", "header"),
    [
        ({"ChecksumAlgorithm": "SHA256"}, {}, "x-amz-checksum-sha256"),
        ({}, {"s3": {"payload_signing_enabled": False}}, "Content-MD5"),
    ],
    ids=["checksum", "unsigned payload"],
)
def test_save_download_with_checksum_header_sends_whole_file_once(make_origin, options, config, header):
    bucket = make_origin(reply())
    adapter = create_adapter_with_options(options, "s3://bucket", endpoint_url=bucket.url, config_kwargs=config)
    run_and_close(adapter, save_download(adapter))
    assert list_bodies(bucket) == [DATA]
    assert header in bucket.requests[0]["headers"]


def read_chunks(file):
    """Return the chunks of a chunked body, and what follows the last."""
    chunks = []
    while size := int(file.readline(), 16):
        chunks.append(file.read(size))
        file.readline()
    return chunks, file.readline()


def test_save_download_with_trailing_checksum_streams_valid_chunks(make_origin, tmp_path, first_piece_sent):
    """botocore uses this encoding for AWS, over HTTPS."""
    bodies = []

    def read_body(request):
        chunks, _ = read_chunks(request.rfile)
        bodies.append(b"".join(chunks))
        reply()(request)

    bucket = make_origin(read_body, tls=create_tls_context(tmp_path))
    adapter = FsspecAdapter(
        "s3://bucket",
        endpoint_url=bucket.url,
        client_kwargs={"verify": str(tmp_path / "ca.pem")},
        config_kwargs={"request_checksum_calculation": "when_supported"},
        _limits=AdapterLimits(**LONG_TIMEOUTS),
    )
    run_and_close(adapter, save_download(adapter, before_second_half=lambda: wait_for(first_piece_sent)))
    [body] = bodies
    chunks, trailer = read_chunks(io.BytesIO(body))
    assert b"".join(chunks) == DATA
    assert min(map(len, chunks[:-1])) >= 8 * KIB
    assert trailer.strip() == b"x-amz-checksum-crc32:" + base64.b64encode(zlib.crc32(DATA).to_bytes(4, "big"))
    assert bucket.requests[0]["headers"]["x-amz-decoded-content-length"] == str(len(DATA))


def test_save_download_when_cancelled_closes_download(make_origin, first_piece_sent):
    closed = []

    async def block():
        try:
            await asyncio.Event().wait()
        finally:
            closed.append(True)

    async def cancel_save():
        saving = asyncio.create_task(save_download(adapter, before_second_half=block))
        await wait_for(first_piece_sent)
        saving.cancel()
        await asyncio.wait([saving])
        assert (saving.cancelled(), closed) == (True, [True])

    adapter = create_bucket_adapter("s3", make_origin(reply()).url, **LONG_TIMEOUTS)
    run_and_close(adapter, cancel_save())
