"""`/artifacts/…`: serves the file of a signed link, or redirects to a URL that its store has signed."""

import base64
import hashlib
import logging
import re
import time
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from novo_adapters import AdapterError
from novo_adapters._support.redact import describe_error
from novo_receiver.content.budget import Reservation
from novo_receiver.delivery.errors import to_delivery_error
from novo_receiver.delivery.hooks import HookRunner
from novo_receiver.errors import DeliveryError
from novo_receiver.limits import Limits
from novo_receiver.protocol.links import Link, LinkSigner
from novo_receiver.settings import Settings
from novo_receiver.storage.links import LinkResolver
from novo_receiver.storage.reader import OpenFile
from novo_receiver.telemetry.log import log_limited
from novo_receiver.telemetry.redaction import redact_signature
from novo_receiver.telemetry.report import get_error_fields
from novo_receiver.web.errors import render_error
from novo_receiver.web.headers import get_essence
from novo_receiver.web.serving import FileServer, build_content_disposition

# A wildcard origin excludes cookies, so a page can read only a link that it already has.
_CORS_HEADERS = [(b"access-control-allow-origin", b"*"), (b"access-control-expose-headers", b"*")]
_PREFLIGHT_HEADERS = {
    "Allow": "GET, HEAD, OPTIONS",
    "Access-Control-Allow-Methods": "GET, HEAD",
    "Access-Control-Allow-Headers": "*",
    "Access-Control-Max-Age": "86400",
}

_ERROR_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Robots-Tag": "noindex"}
_BROWSER_MESSAGES = {
    "link_invalid": "This link does not work. Check that you copied all of it, or ask for a new one.",
    "link_expired": "This link has expired. Ask for a new one.",
    "link_refused": "You do not have permission to open this file.",
    "file_not_found": "This file is no longer available.",
}
_BROWSER_OUTAGE_MESSAGE = "This file cannot be opened just now. Try again in a few minutes."
# Without a viewport, a phone scales the text down as if it were on a desktop page.
_ERROR_PAGE = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>The file cannot be opened</title>
<style>{style}</style>
<p>{message}</p>
</html>
"""
_ERROR_PAGE_STYLE = "p { max-width: 30em; margin: 20vh auto; padding: 0 1em; font: 18px/1.5 system-ui, sans-serif; }"
_ERROR_PAGE_STYLE_HASH = base64.b64encode(hashlib.sha256(_ERROR_PAGE_STYLE.encode()).digest()).decode()
_ERROR_PAGE_HEADERS = {
    **_ERROR_HEADERS,
    "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{_ERROR_PAGE_STYLE_HASH}'",
}


# A bucket sends no Content-Security-Policy, so none of these types may run script. With `+xml`, one could.
_PLAYABLE = re.compile(r"(?:audio|video)/(?!xml\Z)[a-z0-9.-]+")
_RASTER_IMAGE = re.compile(r"image/(?:apng|avif|bmp|gif|heic|heif|jpeg|jxl|png|tiff|webp)")
_ARCHIVE = re.compile(
    r"application/(?:x-|vnd\.)?(?:7z-compressed|bzip2|gzip|rar|rar-compressed|tar|xz|zip|zip-compressed|zstd)"
)

_REDIRECT_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Robots-Tag": "noindex, nofollow"}


class FilesEndpoint:
    def __init__(self, settings: Settings, link_signer: LinkSigner, resolver: LinkResolver, hooks: HookRunner) -> None:
        self._link_signer = link_signer
        self._resolver = resolver
        self._hooks = hooks
        self._redirector = Redirector(settings)
        self._server = FileServer(settings.limits, allow_scripts=settings.link_scripts)
        # `allow_link` may trust a cookie or an IP address, so CORS is disabled when it is set.
        self._is_cors_enabled = not hooks.has_allow_link
        self.methods = ["GET", "HEAD"]
        if self._is_cors_enabled:
            self.methods.append("OPTIONS")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        if scope["method"] == "OPTIONS":
            response = Response(status_code=204, headers=_PREFLIGHT_HEADERS)
        else:
            try:
                response = await self._serve_link(request)
            except Exception as error:
                response = _render_failure(request, to_delivery_error(error))
        if self._is_cors_enabled:
            response.raw_headers.extend(_CORS_HEADERS)
        await response(scope, receive, send)

    async def _serve_link(self, request: Request) -> Response:
        link = self._link_signer.verify(request.path_params["path"], request.scope["query_string"])
        if self._hooks.has_allow_link and link.expires_at is None:  # An expiring link was authorised when created.
            hook_result = await self._hooks.allow_link(request, link.key)
            if isinstance(hook_result, Response):
                return hook_result
            if not hook_result:
                raise DeliveryError("link_refused", "you may not open this file")
        reserve = partial(self._reserve_first_read, request, link)
        return await self._resolver.open(link, reserve, partial(self._serve_file, request))

    def _reserve_first_read(self, request: Request, link: Link, store_name: str) -> Reservation:
        if self._redirector.may_redirect(request, link):
            return self._server.reserve_read(store_name, 0)
        return self._server.reserve_first_read(request, store_name)

    async def _serve_file(self, request: Request, link: Link, file: OpenFile) -> Response:
        if redirect := await self._redirector.create_redirect(request, link, file):
            return redirect
        return await self._server.serve(request, link, file)


def _render_failure(request: Request, failure: DeliveryError) -> Response:
    """Return an HTML page to a browser, and JSON to any other client."""
    browser_message = _BROWSER_MESSAGES.get(failure.code, _BROWSER_MESSAGES["link_refused"])
    if failure.status >= 500:
        path = redact_signature(request.path_params["path"])
        log_limited(logging.ERROR, "link_failed", path=path, **get_error_fields(failure))
        # The original message can contain directories and hosts, which the client must not see.
        failure = DeliveryError(failure.code, "the file is temporarily unreadable; see the receiver's log")
        browser_message = _BROWSER_OUTAGE_MESSAGE
    if "text/html" in request.headers.get("accept", ""):
        page = _ERROR_PAGE.format(style=_ERROR_PAGE_STYLE, message=browser_message)
        return HTMLResponse(page, failure.status, _ERROR_PAGE_HEADERS)
    return render_error(failure, _ERROR_HEADERS)


class Redirector:
    def __init__(self, settings: Settings) -> None:
        self._size_threshold = settings.redirect_over
        self._limits = settings.limits
        self._requires_https = (settings.public_url or "").startswith("https://")

    def may_redirect(self, request: Request, link: Link) -> bool:
        """Return whether this request is redirected, provided that the file exceeds `redirect_over`."""
        if self._size_threshold is None or request.method != "GET":
            return False
        media_type = get_essence(link.media_type)
        if not any(pattern.fullmatch(media_type) for pattern in (_PLAYABLE, _RASTER_IMAGE, _ARCHIVE)):
            return False
        return not _must_serve_directly(request.headers, _is_inline_media(link))

    async def create_redirect(self, request: Request, link: Link, file: OpenFile) -> Response | None:
        """Return None if the receiver must serve the file. The caller has already authorised the request."""
        if self._size_threshold is None or file.size <= self._size_threshold or file.store is None:
            return None
        if not self.may_redirect(request, link):
            return None

        media_type = get_essence(link.media_type)
        ttl = _compute_signed_url_ttl(link, self._limits)
        try:
            url = await file.store.sign_url(link.key, ttl, media_type, build_content_disposition(link))
            if url is None:
                return None
            if self._requires_https and not url.startswith("https://"):
                raise AdapterError("public_url is https, but signed_url returned a URL that is not")
        except Exception as error:
            log_limited(logging.WARNING, "redirect_failed", store=link.store, cause=describe_error(error))
            return None
        return RedirectResponse(url, headers=_REDIRECT_HEADERS)


def _is_inline_media(link: Link) -> bool:
    return bool(_PLAYABLE.fullmatch(get_essence(link.media_type))) and not link.download


def _must_serve_directly(headers: Headers, is_inline_media: bool) -> bool:
    # A script can read a bucket's response only if the bucket has CORS rules.
    if "origin" in headers or headers.get("sec-fetch-mode") == "cors":
        return True
    # Over plain HTTP, browsers omit `Sec-Fetch-Mode`, so the request may come from a script.
    if "sec-fetch-mode" not in headers and headers.get("user-agent", "").startswith("Mozilla/"):
        return True
    # Some clients forward this header across a redirect, and a bucket rejects it beside a signed query.
    if "authorization" in headers:
        return True
    # A bucket does not know the receiver's ETag.
    if any(name in headers for name in ("if-match", "if-none-match", "if-range")):
        return True
    # A top-level player must keep the link as its URL, so that reloading or copying it works.
    return is_inline_media and "text/html" in headers.get("accept", "")


def _compute_signed_url_ttl(link: Link, limits: Limits) -> int:
    ttl = limits.player_signed_url_ttl if _is_inline_media(link) else limits.signed_url_ttl
    if link.expires_at is None:
        return ttl
    link_ttl = max(int(link.expires_at - time.time()), 0)
    return min(ttl, link_ttl + limits.signed_url_grace_period)
