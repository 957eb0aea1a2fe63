"""Sends outgoing HTTP requests: API calls, downloads and webhooks."""

import logging
import os
import socket
import ssl
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import httpx

from novo_adapters._support.loops import LoopLocal
from novo_receiver.client.proxies import ProxyRules
from novo_receiver.errors import SettingsError
from novo_receiver.limits import Limits
from novo_receiver.telemetry import sentry
from novo_receiver.telemetry.traces import uninstrumented

# A retry may succeed after these statuses. 520 to 524 are Cloudflare's.
TRANSIENT_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524})

SocketFactory = Callable[[Any], socket.socket]

_is_sending = ContextVar("is_sending", default=False)


class HttpSender:
    """Sends through `client` or, if that is None, through a connection pool for each event loop."""

    def __init__(
        self, limits: Limits, client: httpx.AsyncClient | None = None, socket_factory: SocketFactory | None = None
    ) -> None:
        self._limits = limits
        self._custom_client = client
        self._proxy_rules = None if client else load_network_settings()
        self._transport = LoopLocal(lambda: _create_transport(limits, self._proxy_rules, socket_factory))
        for name in ("httpx", "httpcore.http11", "httpcore.http2"):
            logging.getLogger(name).addFilter(_filter_receiver_requests)

    def is_direct(self, url: httpx.URL) -> bool:
        """Whether the socket for `url` is created by `socket_factory`."""
        return self._proxy_rules is not None and self._proxy_rules.select_proxy(url) is None

    async def send(
        self, request: httpx.Request, *, idle_timeout: float, auth: httpx.Auth | None = None
    ) -> httpx.Response:
        """Return a streaming response. The request fails after `idle_timeout` seconds without progress.

        Redirects are not followed. The client's default headers, cookies and auth are not sent.
        """
        connect_timeout = min(idle_timeout, self._limits.http_connect_timeout)
        request.extensions["timeout"] = httpx.Timeout(idle_timeout, connect=connect_timeout, pool=None).as_dict()
        # Tracing libraries record whole URLs, and Novo's URLs contain tokens.
        with uninstrumented(), sentry.unobserved():
            if self._custom_client or auth or request.url.userinfo:
                return await self._send_with_client(request, auth)
            # A client would add only cookie parsing and logging, which take as long as the request itself.
            response = await self._transport.get().handle_async_request(request)
            response.request = request
            return response

    async def aclose(self) -> None:
        if transport := self._transport.pop():
            await transport.aclose()

    async def _send_with_client(self, request: httpx.Request, auth: httpx.Auth | None) -> httpx.Response:
        client = self._custom_client or httpx.AsyncClient(transport=self._transport.get(), trust_env=False)
        token = _is_sending.set(True)
        try:
            return await client.send(request, stream=True, auth=auth, follow_redirects=False)
        finally:
            _is_sending.reset(token)


def create_http_client(limits: Limits) -> httpx.AsyncClient:
    """Return a client for the running event loop that follows the proxy and CA variables."""
    return httpx.AsyncClient(transport=_create_transport(limits), trust_env=False)


def _create_transport(
    limits: Limits, proxy_rules: ProxyRules | None = None, socket_factory: SocketFactory | None = None
) -> httpx.AsyncBaseTransport:
    from novo_receiver.client.transport import PooledTransport  # aiohttp is slow to import

    return PooledTransport(proxy_rules or ProxyRules(), load_ssl_context(), socket_factory, limits)


def load_network_settings() -> ProxyRules:
    """Raise `SettingsError` if a proxy or CA variable cannot work."""
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):  # The default CAs are loaded on first use.
        load_ssl_context()
    return ProxyRules()


def load_ssl_context() -> ssl.SSLContext:
    return _create_ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _create_ssl_context(ca_file: str | None, ca_directories: str | None) -> ssl.SSLContext:
    """Cached, because loading the CAs blocks the event loop. httpx reads both variables, and prefers the file."""
    if ca_directories and not ca_file and not any(map(os.path.isdir, ca_directories.split(os.pathsep))):
        raise SettingsError(f"SSL_CERT_DIR: {ca_directories!r} is not a directory. Correct it or unset it")
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        if error.filename and error.filename == os.environ.get("SSLKEYLOGFILE"):
            raise SettingsError(f"SSLKEYLOGFILE: cannot write {error.filename!r}: {error.strerror}") from None
        if not ca_file:
            raise
        cause = "it is not a PEM bundle of certificates" if isinstance(error, ssl.SSLError) else error.strerror
        raise SettingsError(f"SSL_CERT_FILE: cannot load {ca_file!r}: {cause}. Correct it or unset it") from None


def parse_retry_after(response: httpx.Response) -> float:
    """Return `Retry-After` in seconds, or 0 if it is missing or is not a number."""
    value = response.headers.get("retry-after", "")
    if value.isascii() and value.isdigit():
        return float(value)
    return 0


def describe_certificate_error(error: BaseException) -> str | None:
    """Return a message without the URL if certificate verification caused `error`, and otherwise None."""
    cause: BaseException | None = error
    while cause is not None:
        # aiohttp's wrapper has this class too, but no `verify_message`.
        if isinstance(cause, ssl.SSLCertVerificationError) and hasattr(cause, "verify_message"):
            reason = cause.verify_message.rstrip(".")
            return f"the server's TLS certificate was refused: {reason}. To trust a private CA, set SSL_CERT_FILE"
        cause = cause.__cause__ or cause.__context__
    return None


def _filter_receiver_requests(record: logging.LogRecord) -> bool:
    """httpx logs whole URLs, and Novo's URLs contain tokens. The application's other requests are still logged."""
    return not _is_sending.get()
