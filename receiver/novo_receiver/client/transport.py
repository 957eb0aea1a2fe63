"""An httpx transport that sends with aiohttp, because httpx's own connection pool slows down as it fills."""

import math
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
import httpx
import yarl

from novo_adapters._support.timers import Timeout
from novo_receiver.client.proxies import ProxyRules
from novo_receiver.limits import Limits

CONNECT_TIMEOUT_MARGIN = 0.1  # So that a connection timeout is reported as one, and not as a read timeout.

# The first match wins, so a subclass comes before its base.
HTTPX_ERRORS: dict[type[Exception], type[httpx.TransportError]] = {
    aiohttp.ClientProxyConnectionError: httpx.ProxyError,
    aiohttp.ConnectionTimeoutError: httpx.ConnectTimeout,
    TimeoutError: httpx.ReadTimeout,
    aiohttp.ClientConnectionError: httpx.ConnectError,
    aiohttp.ClientPayloadError: httpx.ReadError,
    aiohttp.NonHttpUrlClientError: httpx.UnsupportedProtocol,
    aiohttp.InvalidUrlClientError: httpx.UnsupportedProtocol,
}


class PooledTransport(httpx.AsyncBaseTransport):
    """Create it in the event loop that will use it."""

    def __init__(
        self,
        proxy_rules: ProxyRules,
        ssl_context: ssl.SSLContext,
        socket_factory: Callable[[Any], socket.socket] | None,
        limits: Limits,
    ) -> None:
        self._proxy_rules = proxy_rules
        self._default_timeout = httpx.Timeout(limits.auth_request_timeout)
        self._direct_session = _create_session(ssl_context, socket_factory, limits)
        # `socket_factory` restricts destinations, and a proxy usually has a private address.
        self._proxy_session = _create_session(ssl_context, socket_factory=None, limits=limits)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        # A request that the user's `auth` makes, to fetch a token for example, has no timeouts.
        timeouts = request.extensions.get("timeout", self._default_timeout.as_dict())
        body = await request.aread()
        proxy_url = self._proxy_rules.select_proxy(request.url)
        session = self._proxy_session if proxy_url else self._direct_session
        # Not aiohttp's `sock_read`: its timer can outlive a response, and fail the connection's next request.
        read_timeout = timeouts["read"] or math.inf
        head_timeout = max(read_timeout, (timeouts["connect"] or 0) + CONNECT_TIMEOUT_MARGIN)
        with _translate_errors(), Timeout(head_timeout):
            response = await session.request(
                request.method,
                yarl.URL(str(request.url), encoded=True),  # encoding it again would break a signed URL
                headers=request.headers.multi_items(),
                data=body or None,
                allow_redirects=False,
                proxy=proxy_url,
                timeout=aiohttp.ClientTimeout(connect=timeouts["connect"]),
            )
        stream = ResponseBody(response, read_timeout)
        return httpx.Response(response.status, headers=response.raw_headers, stream=stream)

    async def aclose(self) -> None:
        await self._direct_session.close()
        await self._proxy_session.close()


class ResponseBody(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse, read_timeout: float) -> None:
        self._response = response
        self._read_timeout = read_timeout

    async def __aiter__(self) -> AsyncIterator[bytes]:
        content = self._response.content
        with _translate_errors():
            while not content.at_eof():
                with Timeout(self._read_timeout):
                    chunk, _ = await content.readchunk()  # Every other way to read joins, and so copies, the chunks.
                if chunk:
                    yield chunk

    async def aclose(self) -> None:
        self._response.release()


def _create_session(
    ssl_context: ssl.SSLContext, socket_factory: Callable[[Any], socket.socket] | None, limits: Limits
) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        limit=0,  # with a limit, slow downloads would block the others
        socket_factory=socket_factory,
        ssl=ssl_context,
        keepalive_timeout=limits.pooled_connection_timeout,
    )
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        middlewares=[_send_once],
        # httpx chooses the headers and decodes the body.
        skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
        auto_decompress=False,
        max_field_size=64 * 1024,  # The default of 8 KB is less than some cookies and security policies.
    )


async def _send_once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """aiohttp retries a request, even a DELETE, on its own connection errors. Translating them prevents that."""
    with _translate_errors():
        return await send(request)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientHttpProxyError as error:  # Its message includes the proxy's URL.
        raise httpx.ProxyError(f"the proxy returned HTTP {error.status}") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        for aiohttp_error, httpx_error in HTTPX_ERRORS.items():
            if isinstance(error, aiohttp_error):
                raise httpx_error(str(error) or "the server stopped responding") from error
        # The remaining errors include the URL, which may contain a token.
        raise httpx.RemoteProtocolError(type(error).__name__) from None
