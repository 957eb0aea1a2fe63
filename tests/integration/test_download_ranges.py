"""Range requests speed up a slow download, and no download depends on them."""

import asyncio
import gzip
import logging
import socket
import threading
import time
from contextlib import aclosing

import httpx
import pytest

from novo_receiver.content.download import Download
from novo_receiver.content.egress import EgressPolicy
from novo_receiver.content.origins import OriginRegistry
from novo_receiver.limits import Limits
from novo_receiver.protocol.delivery import UrlContent
from tests.support.downloads import DATA, create_export, reply_with_artifact
from tests.support.harness import http
from tests.support.origin import create_countdown, hang_up, parse_range, reply, serve, serve_slowly, stall_response
from tests.support.processes import wait_until

RANGE_BYTES = 10_000
MAX_RANGES = Limits().max_ranges_per_download

# The grace period outlasts every test, so that a busy machine cannot make ranges look slow.
pytestmark = pytest.mark.limits(range_bytes=RANGE_BYTES, range_grace_period=20)


class FileOrigin:
    """An origin with one behaviour for the first request, and another for ranges."""

    def __init__(self, make_origin):
        self.primary_step = serve_slowly(DATA)
        self.range_step = serve(DATA)
        self.ranges = []
        self.origin = make_origin(self._respond)
        self.url = f"{self.origin.url}/file?token=CANARY"

    def _respond(self, request):
        if range_header := request.headers["range"]:
            self.ranges.append(parse_range(range_header, len(DATA)))
            self.range_step(request)
        else:
            self.primary_step(request)

    @property
    def primary_request_count(self):
        return len(self.origin.requests) - len(self.ranges)

    @property
    def ranges_reached_the_end(self):
        return any(end == len(DATA) for _, end in self.ranges)

    def set_step_from(self, offset, step):
        """Respond with `step` to ranges that start at `offset` or later."""
        self.range_step = lambda request: (step if get_range_start(request) >= offset else serve(DATA))(request)


def get_range_start(request):
    return parse_range(request.headers["range"], len(DATA))[0]


def reply_with_wrong_range(shift=0, total=None, headers=None):
    """Return a step that sends a 206 with the requested length and the wrong bytes."""

    def step(request):
        start, end = parse_range(request.headers["range"], len(DATA))
        label = f"bytes {start + shift}-{end - 1 + shift}/{total or len(DATA)}"
        reply(206, bytes(end - start), {"Content-Range": label, **(headers or {})})(request)

    return step


@pytest.fixture
def files(make_origin):
    return FileOrigin(make_origin)


@pytest.fixture
def make_downloader(make_harness, novo):
    """Return a function that delivers a URL and asserts that DATA was stored."""

    def make(api=None, **settings):
        harness = make_harness(api_url=api and api.url, download_hosts="127.0.0.1", **settings)

        def download(url):
            verdict = harness.send(create_export(novo, url))
            assert verdict.accepted, verdict.body
            assert harness.open(verdict).content == DATA

        return download

    return make


@pytest.fixture
def download(make_downloader):
    return make_downloader()


def test_slow_download_requests_each_range_once(files, download):
    download(files.url)
    starts, ends = zip(*sorted(files.ranges), strict=True)
    assert starts[1:] == ends[:-1]
    assert (ends[-1], files.primary_request_count) == (len(DATA), 1)


@pytest.mark.parametrize(
    "headers", [{"Accept-Ranges": "none"}, {"Content-Encoding": "gzip"}], ids=["not offered", "compressed"]
)
def test_ranges_when_unsupported_by_first_response_are_not_requested(files, download, headers):
    body = gzip.compress(DATA) if "Content-Encoding" in headers else DATA
    files.primary_step = serve_slowly(body, until=create_countdown(20), headers=headers)
    download(files.url)
    assert files.ranges == []


@pytest.mark.parametrize("reason", ["small", "fast", "busy"])
def test_ranges_when_not_beneficial_are_not_requested(files, make_downloader, monkeypatch, reason):
    overrides = {
        "small": {"range_bytes": len(DATA), "min_range_bytes": len(DATA) // 2},
        "fast": {"fast_download_bytes_per_second": 1},
        "busy": {},
    }
    if reason == "busy":
        monkeypatch.setattr("time.process_time", time.monotonic)
    download = make_downloader(limits=overrides[reason])
    files.primary_step = serve_slowly(DATA, until=create_countdown(20))
    download(files.url)
    assert files.ranges == []


BAD_RESPONSES = {
    "ignored": serve(DATA, ranges=False),
    "another range": reply_with_wrong_range(shift=-1),
    "a wrong total": reply_with_wrong_range(total=len(DATA) + 1),
    "compressed": reply_with_wrong_range(headers={"Content-Encoding": "br"}),
    "400": reply(400),
    "403": reply(403),
    "416": reply(416),
    "429": reply(429),
    "429, for an hour": reply(429, headers={"Retry-After": 3600}),
    "503": reply(503),
    "cut": hang_up,
}


@pytest.mark.parametrize("range_step", BAD_RESPONSES)
@pytest.mark.limits(download_retry_timeout=0)
def test_ranges_on_bad_response_fall_back_to_primary_connection(files, download, events, caplog, range_step):
    caplog.set_level(logging.DEBUG)
    files.primary_step = serve_slowly(DATA, until=lambda: events("ranges_abandoned"))
    files.set_step_from(100_000, BAD_RESPONSES[range_step])
    download(files.url)
    assert (files.primary_request_count, len(events("ranges_abandoned"))) == (1, 1)
    assert "CANARY" not in caplog.text


@pytest.mark.parametrize(
    "range_step",
    [reply(403), reply(429, headers={"Retry-After": 30}), stall_response],
    ids=["the URL works once", "throttled", "one connection at a time"],
)
def test_ranges_that_never_succeed_are_not_awaited_or_repeated(files, download, events, range_step):
    is_countdown_over = create_countdown(60)  # Enough for the primary connection to pass a range.
    files.primary_step = serve_slowly(DATA, until=lambda: files.ranges and is_countdown_over())
    files.range_step = range_step
    download(files.url)
    assert 0 < len(files.ranges) <= MAX_RANGES
    assert (files.primary_request_count, events("ranges_abandoned")) == (1, [])


@pytest.mark.parametrize("limit", ["range_grace_period", "range_wait_timeout"])
def test_range_when_stalled_is_abandoned(files, make_downloader, events, limit):
    download = make_downloader(limits={limit: 0.05})
    files.primary_step = serve_slowly(DATA, until=lambda: events("ranges_abandoned"))
    files.set_step_from(50_000, stall_response)
    download(files.url)
    assert "too slow" in events("ranges_abandoned")[0]["cause"]
    assert len(set(files.ranges)) == len(files.ranges)  # No range was retried after a read timeout.


def test_range_on_transient_fault_resumes(files, download, events):
    faults = [serve(DATA, cut_after=4000), reply(500), hang_up]
    files.set_step_from(len(DATA) - RANGE_BYTES * 2, lambda request: (faults.pop() if faults else serve(DATA))(request))
    download(files.url)
    assert (faults, events("ranges_abandoned")) == ([], [])
    starts = {start for start, _ in files.ranges}
    assert any(start + 4000 in starts for start in starts)


def test_ranges_on_url_expiry_share_one_renewal(files, make_downloader, make_origin, events):
    def list_expired_requests():
        return [request for request in files.origin.requests if request["path"] == "/old" and is_late(request)]

    def is_late(request):
        return parse_range(request["headers"]["range"] or "0-", len(DATA))[0] >= 100_000

    def renew(request):
        wait_until(lambda: len(list_expired_requests()) >= 5)
        reply_with_artifact(f"{files.origin.url}/new")(request)

    api = make_origin(reply_with_artifact(f"{files.origin.url}/old"), renew)
    files.set_step_from(100_000, lambda request: (reply(403) if request.path == "/old" else serve(DATA))(request))
    make_downloader(api)(files.url)
    assert (len(api.requests), events("ranges_abandoned")) == (2, [])


def test_ranges_never_use_delivery_url(files, make_downloader, make_origin):
    fallback_origin = make_origin(serve(DATA))
    api = make_origin(reply_with_artifact(files.url), reply(404))
    is_countdown_over = create_countdown(10)

    def abort_after_range_failure():
        if len(api.requests) > 1 and is_countdown_over():
            raise ConnectionAbortedError

    def primary_step(request):
        request.close_connection = True
        serve_slowly(DATA, until=abort_after_range_failure)(request)

    files.primary_step = primary_step
    files.range_step = reply(403)
    make_downloader(api)(fallback_origin.url)
    assert [request["headers"]["range"][-1] for request in fallback_origin.requests] == ["-"]


def test_download_after_throttling_makes_one_request(files, download):
    files.primary_step = serve_slowly(DATA, until=lambda: len(files.ranges) > MAX_RANGES)
    files.range_step = reply(429)
    download(files.url)

    files.primary_step = serve_slowly(DATA, until=create_countdown(20))
    download(f"{files.origin.url}/next")
    assert [request["path"] for request in files.origin.requests].count("/next") == 1


@pytest.mark.limits(range_wait_timeout=0.3)
def test_download_when_throttled_requests_fewer_ranges(files, download, events):
    faults = [reply(503)]

    def range_step(request):
        if get_range_start(request) >= 200_000:
            stall_response(request)
        else:
            (faults.pop() if faults else serve(DATA))(request)

    files.primary_step = serve_slowly(DATA, until=lambda: events("ranges_abandoned"))
    files.range_step = range_step
    download(files.url)
    assert sum(start >= 200_000 for start, _ in files.ranges) <= Limits().max_ranges_while_throttled


def test_simulator_with_range_header_serves_range(novo):
    url = novo.delivery(DATA, kind="url").fields["content"]["url"]
    downloads = novo.downloads
    assert http.get(url).headers["accept-ranges"] == "bytes"
    part = http.get(url, headers={"Range": "bytes=5-9"})
    assert (part.status_code, part.headers["content-range"], part.content) == (206, "bytes 5-9/300000", DATA[5:10])
    assert http.get(url, headers={"Range": "bytes=300000-"}).status_code == 416
    assert novo.downloads == downloads + 1


@pytest.mark.limits(max_parallel_downloads=1)
def test_download_over_parallel_limit_uses_one_connection(files, make_origin, download, pool):
    finish = threading.Event()
    files.primary_step = serve_slowly(DATA, until=lambda: files.ranges and finish.wait(30))
    files.range_step = stall_response
    first_download = pool.submit(download, files.url)
    wait_until(lambda: len(files.ranges) == MAX_RANGES)

    other = FileOrigin(make_origin)
    other.primary_step = serve_slowly(DATA, until=create_countdown(20))
    download(other.url)
    assert (other.ranges, len(files.ranges)) == ([], MAX_RANGES)

    finish.set()
    first_download.result()
    other.primary_step = serve_slowly(DATA)
    download(other.url)
    assert other.ranges_reached_the_end


def test_range_redirected_to_private_address_is_blocked(files, make_origin, download, events):
    allowed = make_origin(serve(DATA))
    unlisted = make_origin(serve(DATA))

    def redirect(request):
        target = allowed.url if get_range_start(request) < 100_000 else f"https://localhost:{unlisted.port}"
        reply(307, headers={"Location": target})(request)

    files.primary_step = serve_slowly(DATA, until=lambda: events("ranges_abandoned"))
    files.range_step = redirect
    download(files.url)
    assert "is not public" in events("ranges_abandoned")[0]["cause"]
    assert allowed.requests
    assert unlisted.connections == 0


def test_download_with_custom_client_uses_one_connection(files, make_downloader):
    files.primary_step = serve_slowly(DATA, until=create_countdown(20))
    make_downloader(http_client=httpx.AsyncClient(limits=httpx.Limits(max_connections=2)))(files.url)
    assert files.ranges == []


def test_range_on_unexpected_error_does_not_fail_download(files, download, events, monkeypatch):
    send = EgressPolicy.send

    async def fail_late(self, request):
        if parse_range(request.headers.get("range", "0-"), len(DATA))[0] >= 100_000:
            raise RuntimeError(request.url)
        return await send(self, request)

    monkeypatch.setattr(EgressPolicy, "send", fail_late)
    files.primary_step = serve_slowly(DATA, until=lambda: events("ranges_abandoned"))
    download(files.url)
    assert events("ranges_abandoned")[0]["cause"] == "RuntimeError"


def read_directly(url, reader, limits):
    """Pass the download stream to `reader`, in an event loop with no other tasks."""

    async def main():
        async with aclosing(EgressPolicy(None, ["127.0.0.1"], None, limits)) as egress_policy:
            content = UrlContent(url=url, novo_artifact_id=None)
            download = Download(content, len(DATA), None, egress_policy, OriginRegistry(limits), limits)
            async with aclosing(download.stream()) as chunks:
                await reader(chunks)

    asyncio.run(main())


def test_download_when_cancelled_leaves_no_task_or_connection(files, limits):
    open_requests = set()

    def wait_for_disconnect(request):
        open_requests.add(request)
        request.rfile.read(1)
        open_requests.remove(request)

    async def read_all(chunks):
        async for _ in chunks:
            pass

    async def reader(chunks):
        reading = asyncio.create_task(read_all(chunks))
        await asyncio.to_thread(wait_until, lambda: len(open_requests) == MAX_RANGES)
        reading.cancel()
        await asyncio.wait([reading])
        assert asyncio.all_tasks() == {asyncio.current_task()}
        await asyncio.to_thread(wait_until, lambda: not open_requests)

    files.set_step_from(50_000, wait_for_disconnect)
    read_directly(files.url, reader, limits)


@pytest.mark.limits(download_keep_alive_interval=0)
def test_primary_connection_while_reading_ranges_is_kept_alive(files, download, monkeypatch):
    responses = []
    send = EgressPolicy.send

    async def record_response(self, request):
        responses.append(await send(self, request))
        return responses[-1]

    monkeypatch.setattr(EgressPolicy, "send", record_response)
    files.primary_step = serve_slowly(DATA, until=lambda: len(files.ranges) > MAX_RANGES)
    download(files.url)
    assert files.ranges_reached_the_end
    assert responses[0].num_bytes_downloaded >= len(DATA) - RANGE_BYTES


@pytest.mark.limits(download_keep_alive_interval=0)
def test_ranges_after_primary_connection_loss_complete_download(files, download):

    def disconnect_after_ranges_overtake(request):
        def disconnect_if_due():
            if len(files.ranges) > MAX_RANGES:
                request.connection.shutdown(socket.SHUT_RDWR)

        serve_slowly(DATA, until=disconnect_if_due)(request)

    def reject_resume(request):
        is_resuming = request.headers["range"].endswith("-")
        (reply(403) if is_resuming else serve(DATA))(request)

    files.primary_step = disconnect_after_ranges_overtake
    files.range_step = reject_resume
    download(files.url)
    assert any(request["headers"].get("range", "").endswith("-") for request in files.origin.requests)
