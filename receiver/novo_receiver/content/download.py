"""Downloads a `url` export as one stream, across dropped connections and expired URLs."""

import asyncio
import logging
import re
import zlib
from collections.abc import AsyncIterator
from contextlib import aclosing

import httpx

from novo_adapters._support import MIB
from novo_adapters._support.backoff import Backoff
from novo_adapters.verify import Chunks
from novo_receiver.client import NovoClient, NovoError
from novo_receiver.client.http import TRANSIENT_STATUSES, describe_certificate_error, parse_retry_after
from novo_receiver.content.egress import EgressPolicy
from novo_receiver.content.errors import DownloadFailed, NoLongerRetained
from novo_receiver.content.origins import OriginProfile, OriginRegistry
from novo_receiver.content.ranges import ParallelRangeReader
from novo_receiver.limits import Limits
from novo_receiver.protocol.delivery import UrlContent
from novo_receiver.telemetry.log import log
from novo_receiver.telemetry.traces import download_span

MAX_REDIRECTS = 5
EXPIRED_STATUSES = (400, 401, 403, 404, 410)
THROTTLED_STATUSES = (429, 503)

_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,20})-")


class RequestFailed(Exception):
    """One request did not deliver all of its bytes. `status` is None for a connection error."""

    def __init__(self, cause: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.status = status
        self.retry_after = retry_after

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in TRANSIENT_STATUSES


class CertificateRejected(RequestFailed):
    @property
    def is_transient(self) -> bool:
        return False


class DownloadUrl:
    """The current URL of a download: a fresh one from Novo's API or, as the fallback, the one in the delivery."""

    def __init__(self, api: NovoClient | None, novo_artifact_id: str | None, fallback_url: str | None) -> None:
        self.current = ""
        self.renewal_count = 0
        self._api = api
        self._novo_artifact_id = novo_artifact_id
        self._fallback_url = fallback_url
        self._renewal_lock = asyncio.Lock()

    @property
    def has_spare(self) -> bool:
        """Whether `current` is from Novo's API, and the delivery's URL is another one that is still unused."""
        return bool(self._fallback_url) and self._fallback_url != self.current

    def copy(self) -> "DownloadUrl":
        """Return a copy that is renewed independently. It has no fallback URL, because that may be single-use."""
        copy = DownloadUrl(self._api, self._novo_artifact_id, fallback_url=None)
        copy.current = self.current
        return copy

    async def renew(self, observed_renewal_count: int) -> None:
        """Replace `current`. Concurrent callers with the same `observed_renewal_count` share one renewal."""
        async with self._renewal_lock:
            if self.renewal_count != observed_renewal_count:
                return
            try:
                await self._fetch_fresh_url()
            finally:
                self.renewal_count += 1  # A failed renewal is shared too.

    def use_fallback(self, cause: str) -> None:
        """Switch to the delivery's URL. Raise `DownloadFailed` if there is none or it was already used."""
        if not self._fallback_url:
            raise DownloadFailed(cause) from None
        log(logging.WARNING, "api_fallback", novo_artifact_id=self._novo_artifact_id, cause=cause)
        self.current = self._fallback_url
        self._fallback_url = None

    async def _fetch_fresh_url(self) -> None:
        cause = "the delivery has no novoArtifactId" if self._api else "NOVO_API_URL is not set"
        if self._api and self._novo_artifact_id:
            try:
                artifact = await self._api.artifacts.get(self._novo_artifact_id)
                self.current = artifact.url
                return
            except NovoError as error:
                cause = str(error)
                if error.status in (404, 410) and not self._fallback_url:
                    raise NoLongerRetained(f"Novo no longer has the file: {cause}") from None
        self.use_fallback(f"there is no fresh URL to download from: {cause}")


class Download:
    """Sends and retries the requests. `ParallelRangeReader` decides which ranges to request."""

    def __init__(
        self,
        content: UrlContent,
        size: int,
        api: NovoClient | None,
        egress_policy: EgressPolicy,
        origins: OriginRegistry,
        limits: Limits,
    ) -> None:
        self._novo_artifact_id = content.novo_artifact_id
        self.size = size
        self._api = api
        self._egress_policy = egress_policy
        self._origins = origins
        self._limits = limits
        self._url = DownloadUrl(api, content.novo_artifact_id, content.url)
        self._parsed_urls: dict[str, httpx.URL] = {}  # Parsing is slow, and every range has the same URL.
        self._is_resumable = True
        self._range_url: DownloadUrl | None = None
        self.supports_ranges = False
        self.origin = OriginProfile(limits)

    @property
    def has_spare_url(self) -> bool:
        return self._url.has_spare

    async def stream(self, position: int = 0) -> Chunks:
        """Yield the file from `position` to its end."""
        with download_span(position):
            while not self._url.current:
                await self._url.renew(self._url.renewal_count)
            self.origin = self._origins.get_profile(self._url.current)
            self._range_url = None
            if self._egress_policy.allows_parallel_ranges:
                chunks = ParallelRangeReader(self, position, self._origins.range_slots, self._limits).stream()
            else:
                chunks = self.fetch_remainder(position)
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk

    def fetch_remainder(self, start: int) -> Chunks:
        return self._fetch_with_retry(self._url, start, end=None)

    def fetch_range(self, start: int, end: int) -> Chunks:
        # With their own copy, range requests cannot consume a URL that `fetch_remainder` needs.
        self._range_url = self._range_url or self._url.copy()
        return self._fetch_with_retry(self._range_url, start, end)

    async def fetch_size_and_digest(self) -> tuple[int, str]:
        """Return the size and SHA-256 digest that Novo's API reports."""
        try:
            if not self._api or not self._novo_artifact_id:
                raise NovoError("NOVO_API_URL is not set, or the delivery has no novoArtifactId")
            artifact = await self._api.artifacts.get(self._novo_artifact_id)
        except NovoError as error:
            raise DownloadFailed(f"no size and digest to check the file against: {error}") from None
        return artifact.bytes, artifact.sha256.lower()

    async def _fetch_with_retry(self, url: DownloadUrl, position: int, end: int | None) -> Chunks:
        """Yield the bytes `[position:end]`. Every chunk received resets the retry timeout."""
        is_fresh_url = False
        backoff = Backoff(self._limits.download_retry_timeout, self._limits.max_download_retry_after)
        while True:
            renewal_count = url.renewal_count
            try:
                async with aclosing(self._fetch_once(url.current, position, end)) as chunks:
                    async for chunk in chunks:
                        position += len(chunk)
                        yield chunk
                        is_fresh_url = False
                        backoff.reset()
                return
            except RequestFailed as failure:
                if position == (end or self.size) > 0:
                    return  # It failed after the last byte. The digest check decides whether the content is valid.
                if failure.status in THROTTLED_STATUSES:
                    self.origin.record_throttling()
                if failure.status in EXPIRED_STATUSES and self._api and not is_fresh_url:
                    await url.renew(renewal_count)
                    is_fresh_url = True
                elif not failure.is_transient or not await backoff.wait(failure.retry_after):
                    url.use_fallback(f"the download failed at byte {position} of {self.size}: {failure}")
                    is_fresh_url = True

    async def _fetch_once(self, url: str, position: int, end: int | None) -> Chunks:
        """Yield the bytes of one response. httpx's error messages contain the URL, so they are discarded."""
        try:
            response = await self._send_request(url, position, end)
            async with aclosing(response), aclosing(self._open_body(response, position, end)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except (httpx.InvalidURL, ValueError, OverflowError):
            raise DownloadFailed("the download URL is invalid") from None
        except httpx.HTTPError as error:
            if description := describe_certificate_error(error):
                raise CertificateRejected(description) from None
            raise RequestFailed(type(error).__name__) from None

    def _open_body(self, response: httpx.Response, position: int, end: int | None) -> Chunks:
        status = response.status_code
        if status not in (200, 206):
            raise RequestFailed(f"the server returned HTTP {status}", status, parse_retry_after(response))
        if end is None:
            self._is_resumable = self._is_resumable and not _is_compressed(response, self.size)
            self.supports_ranges = _supports_ranges(response, position, self.size)
            if not self.supports_ranges:
                self.origin.clear_speed()
        elif not _is_exact_range(response, position, end, self.size):
            raise DownloadFailed("the server did not return the requested range")
        return _iter_file_bytes(response, position, self.size, end)

    async def _send_request(self, url_text: str, position: int, end: int | None) -> httpx.Response:
        headers = {"Accept-Encoding": "identity", "User-Agent": "novo-receiver"}
        if end is not None:
            headers["Range"] = f"bytes={position}-{end - 1}"
        elif position and self._is_resumable:
            headers["Range"] = f"bytes={position}-"
        if url_text not in self._parsed_urls:
            self._parsed_urls = {url_text: httpx.URL(url_text)}
        url = self._parsed_urls[url_text]
        for _ in range(MAX_REDIRECTS + 1):
            response = await self._egress_policy.send(httpx.Request("GET", url, headers=headers))
            if not response.has_redirect_location:
                return response
            await response.aclose()
            try:
                url = url.join(response.headers["location"])
            except (httpx.InvalidURL, ValueError):
                raise RequestFailed("the server redirected to an invalid URL") from None
        raise DownloadFailed(f"the download was redirected more than {MAX_REDIRECTS} times")


def _is_compressed(response: httpx.Response, size: int) -> bool:
    """Whether the body was compressed in transit. An encoded body of exactly `size` bytes is a stored `.gz` file."""
    headers = response.headers
    if headers.get("content-encoding", "").lower() not in ("gzip", "x-gzip", "deflate"):
        return False
    total_length = headers.get("content-range", "").partition("/")[2] or headers.get("content-length")
    return str(total_length) != str(size)


def _supports_ranges(response: httpx.Response, position: int, size: int) -> bool:
    """Whether the response to a request for `[position:]` shows that the server supports range requests."""
    if response.status_code == 206:
        return _is_exact_range(response, position, size, size)
    is_advertised = response.headers.get("accept-ranges", "").lower() == "bytes"
    return is_advertised and _is_unencoded_body(response, size)


def _is_exact_range(response: httpx.Response, start: int, end: int, size: int) -> bool:
    expected = f"bytes {start}-{end - 1}/{size}"
    if response.status_code != 206 or response.headers.get("content-range") != expected:
        return False
    return _is_unencoded_body(response, end - start)


def _is_unencoded_body(response: httpx.Response, length: int) -> bool:
    headers = response.headers
    if "transfer-encoding" in headers or headers.get("content-encoding", "identity") != "identity":
        return False
    return "content-length" in headers and headers["content-length"] == str(length)


async def _iter_file_bytes(response: httpx.Response, position: int, size: int, end: int | None) -> Chunks:
    """Yield the file from `position`, even if the server ignored `Range`. `end` is set only for an exact range."""
    is_compressed = _is_compressed(response, size)
    offset = _parse_range_start(response)
    if offset > position or (is_compressed and offset):
        raise RequestFailed("the server did not return the requested range")
    chunks = _decompress(response.aiter_raw()) if is_compressed else response.aiter_raw()
    async for chunk in chunks:
        skipped_bytes = max(position - offset, 0)
        offset += len(chunk)
        if skipped_bytes < len(chunk):
            yield chunk[skipped_bytes:]
    # A short 200 with a Content-Length is a different file, which verification rejects. Others may be truncated.
    if offset < (end or size) and (response.status_code == 206 or "content-length" not in response.headers):
        raise RequestFailed("the response ended early")


def _parse_range_start(response: httpx.Response) -> int:
    match = _CONTENT_RANGE.match(response.headers.get("content-range", ""))
    return int(match[1]) if match and response.status_code == 206 else 0


async def _decompress(compressed_chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield at most 1 MiB at a time. httpx decompresses each chunk whole, and 1 MiB can expand to 1 GiB."""
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        async for data in compressed_chunks:
            while not decompressor.eof and (chunk := decompressor.decompress(data, MIB)):
                yield chunk
                data = decompressor.unconsumed_tail
            if decompressor.eof:
                return
    except zlib.error:
        raise DownloadFailed("the download's Content-Encoding cannot be decoded") from None
