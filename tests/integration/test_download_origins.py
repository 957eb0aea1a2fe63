"""A known origin gets range requests at once, and a download survives every way in which that knowledge is wrong."""

import asyncio
import itertools
import threading
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from novo_receiver.content import origins
from novo_receiver.content.download import Download
from novo_receiver.content.egress import EgressPolicy
from novo_receiver.content.origins import ConnectionSpeed, OriginRegistry
from novo_receiver.limits import Limits
from novo_receiver.protocol.delivery import UrlContent
from tests.support.downloads import DATA
from tests.support.origin import create_countdown, hang_up, parse_range, reply, serve, serve_slowly, stall_response

RANGE_COUNT = 6
# A busy machine must not make ranges look slow, or a loopback connection look fast.
LIMITS = Limits(
    min_range_bytes=len(DATA) // RANGE_COUNT,
    range_grace_period=20,
    rate_measurement_period=0,
    fast_download_bytes_per_second=10**15,
    download_retry_timeout=0,
)
KNOWN_SPEED = ConnectionSpeed(latency=0, bytes_per_second=10_000)


class Downloader:
    """Downloads `DATA` from one origin, through an API that returns a new URL for each call."""

    def __init__(self, make_origin):
        self.primary_step = serve(DATA)
        self.range_step = serve(DATA)
        self.server = make_origin(self._respond)
        self.single_use_paths = set()
        self._used_paths = set()
        self._lock = threading.Lock()
        self._url_numbers = itertools.count()
        self.set_limits()

    def set_limits(self, **overrides):
        self.limits = replace(LIMITS, **overrides)
        self.registry = OriginRegistry(self.limits)
        self.profile = self.registry.get_profile(self.server.url)

    def learn_origin(self, speed=KNOWN_SPEED):
        self.profile.record_slow_connection(speed)

    def download(self, **arguments):
        """Assert that the content is `DATA`, and return the `Range` header of each request, in arrival order."""

        async def main():
            async with self.open_egress_policy() as egress_policy:
                return await self.download_with(egress_policy, **arguments)

        return asyncio.run(main())

    @asynccontextmanager
    async def open_egress_policy(self):
        async with aclosing(EgressPolicy(None, ["127.0.0.1"], None, self.limits)) as egress_policy:
            yield egress_policy

    async def download_with(self, egress_policy, *, has_api=True, api_path=None, is_single_use=False):
        paths = set()

        def create_url(path=None):
            path = path or f"/{next(self._url_numbers)}"
            paths.add(path)
            if is_single_use:
                self.single_use_paths.add(path)
            return self.server.url + path

        async def get_artifact(artifact_id):
            return SimpleNamespace(url=create_url(api_path))

        api = SimpleNamespace(artifacts=SimpleNamespace(get=get_artifact)) if has_api else None
        content = UrlContent(url=create_url(api_path), novo_artifact_id="art_1")
        download = Download(content, len(DATA), api, egress_policy, self.registry, self.limits)
        assert b"".join([chunk async for chunk in download.stream()]) == DATA
        assert self.registry.range_slots.reservation_count == 0
        return [request["headers"]["range"] for request in self.server.requests if request["path"] in paths]

    def _respond(self, request):
        with self._lock:
            is_consumed = request.path in self.single_use_paths and request.path in self._used_paths
            self._used_paths.add(request.path)
        if is_consumed:
            reply(403)(request)
        elif request.headers.get("range", "-").endswith("-"):
            self.primary_step(request)
        else:
            self.range_step(request)


@pytest.fixture
def clock(monkeypatch):
    """The clock of the origin profiles, which only the test advances."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(origins, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def downloader(make_origin, clock, monkeypatch):
    monkeypatch.setattr("time.process_time", lambda: 0)  # It would include the server's threads.
    return Downloader(make_origin)


def is_only_ranges(range_headers):
    return len(range_headers) == RANGE_COUNT and None not in range_headers


def test_download_from_slow_origin_starts_next_with_ranges(downloader):
    downloader.set_limits(min_range_bytes=len(DATA))  # The first download only measures.
    downloader.primary_step = serve_slowly(DATA, until=create_countdown(40))
    assert downloader.download() == [None]

    downloader.limits = LIMITS
    ranges = sorted(parse_range(header, len(DATA)) for header in downloader.download())
    assert ranges == [(start, start + 50_000) for start in range(0, len(DATA), 50_000)]


def test_download_with_ranges_buffered_in_advance_keeps_origin_slow(downloader):
    def respond_late(request):
        request.origin.closing.wait(0.2)
        serve(DATA)(request)

    # One range takes at least 0.2 s, which is slow. The reader does not wait that long for it.
    downloader.set_limits(fast_download_bytes_per_second=300_000)
    downloader.primary_step = serve_slowly(DATA)
    downloader.range_step = respond_late
    assert downloader.download()[0] is None
    assert downloader.profile.slow_speed


def test_download_from_known_origin_reuses_connections(downloader):
    barrier = threading.Barrier(RANGE_COUNT, timeout=20)  # All ranges are requested before any response.

    def respond_together(request):
        barrier.wait()
        serve(DATA)(request)

    async def download_twice():
        async with downloader.open_egress_policy() as egress_policy:
            assert is_only_ranges(await downloader.download_with(egress_policy))
            assert is_only_ranges(await downloader.download_with(egress_policy))

    downloader.learn_origin()
    downloader.range_step = respond_together
    asyncio.run(download_twice())
    assert downloader.server.connections == RANGE_COUNT


CHANGED_BEHAVIOURS = {
    "ignores ranges": serve(DATA, ranges=False),
    "rejects ranges": reply(416),
    "throttles": reply(429),
    "throttles for long": reply(429, headers={"Retry-After": 30}),
    "drops connections": hang_up,
    "stalls": stall_response,
    "trickles": serve(DATA, pause=0.01),
}


@pytest.mark.parametrize("behaviour", CHANGED_BEHAVIOURS)
def test_download_after_origin_changes_succeeds_and_stops_ranges(downloader, events, clock, behaviour):
    downloader.set_limits(range_grace_period=0.2)
    downloader.learn_origin()
    downloader.range_step = CHANGED_BEHAVIOURS[behaviour]
    downloader.download()
    assert len(events("ranges_abandoned")) == 1

    clock.now += LIMITS.range_throttle_duration
    downloader.learn_origin()
    assert downloader.download() == [None]


def test_download_with_one_range_failing_resumes_at_its_offset(downloader):
    def fail_third_range(request):
        (reply(500) if request.headers["range"].startswith("bytes=100000-") else serve(DATA))(request)

    downloader.learn_origin()
    downloader.range_step = fail_third_range
    assert "bytes=100000-" in downloader.download()


def test_download_with_connection_limit_succeeds(downloader):
    request_numbers = itertools.count()
    downloader.learn_origin()
    downloader.range_step = lambda request: (serve(DATA) if next(request_numbers) < 2 else reply(503))(request)
    downloader.download()
    assert downloader.download() == [None]


def test_download_with_ranges_slower_than_one_connection_stops_ranges(downloader, events):
    downloader.learn_origin(ConnectionSpeed(latency=0, bytes_per_second=10**12))
    assert is_only_ranges(downloader.download())
    assert events("ranges_abandoned") == []
    assert downloader.download() == [None]


def test_download_with_single_use_api_urls_renews_url(downloader):
    downloader.learn_origin()
    assert is_only_ranges(downloader.download())
    downloader.download(is_single_use=True)
    assert downloader.download(is_single_use=True) == [None]


@pytest.mark.parametrize("arguments", [{"has_api": False}, {"api_path": "/same"}], ids=["no API", "same URL"])
def test_download_with_only_one_single_use_url_requests_whole_file_first(downloader, arguments):
    downloader.learn_origin()
    downloader.primary_step = serve_slowly(DATA, until=lambda: len(downloader.server.requests) > 1)
    first_header, *range_headers = downloader.download(is_single_use=True, **arguments)
    assert first_header is None
    assert range_headers
    assert None not in range_headers


def test_download_larger_than_window_requests_whole_file_first(downloader):
    downloader.set_limits(range_bytes=10_000)
    downloader.learn_origin()
    assert downloader.download()[0] is None


def test_download_from_origin_that_became_fast_stops_ranges(downloader):
    downloader.set_limits(fast_download_bytes_per_second=1)
    downloader.learn_origin()
    assert is_only_ranges(downloader.download())
    assert downloader.download() == [None]


def test_download_without_accept_ranges_clears_speed(downloader):
    downloader.learn_origin()
    assert downloader.download(has_api=False) == [None]
    assert downloader.download() == [None]


def test_profile_speed_expires_unless_confirmed(downloader, clock):
    downloader.learn_origin()
    for _ in range(2):
        clock.now += LIMITS.origin_profile_lifetime - 1
        assert is_only_ranges(downloader.download())
    clock.now += LIMITS.origin_profile_lifetime
    assert downloader.download() == [None]


def test_profile_range_failure_expires(downloader, clock):
    downloader.profile.record_range_failure()
    clock.now += LIMITS.origin_profile_lifetime
    downloader.learn_origin()
    assert is_only_ranges(downloader.download())


def test_profile_range_failure_is_cleared_by_successful_ranges(downloader):
    downloader.set_limits(range_bytes=50_000)
    downloader.profile.record_range_failure()
    downloader.primary_step = serve_slowly(DATA)
    assert downloader.download()[0] is None
    assert is_only_ranges(downloader.download())


def test_registry_over_capacity_evicts_least_recently_used_origin():
    registry = OriginRegistry(Limits(max_origin_profiles=2))
    first = registry.get_profile("https://a.test/one?token=1")
    second = registry.get_profile("https://a.test:8443/one")
    assert registry.get_profile("https://a.test?token=2") is first
    registry.get_profile("https://b.test/")
    assert registry.get_profile("https://a.test/two") is first
    assert registry.get_profile("https://a.test:8443/one") is not second
