"""Renders templates and static assets as responses, with the security headers."""

import hashlib
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from novo_adapters._support.redact import describe_error
from novo_receiver.admin.attention import Attention
from novo_receiver.admin.filter_definitions import format_label
from novo_receiver.admin.views import format_iso_time
from novo_receiver.ledger.base import is_waiting
from novo_receiver.limits import Limits
from novo_receiver.web.auth import Role
from novo_receiver.web.console import previews, summaries

PACKAGE = "novo_receiver.web.console"
ASSET_TYPES = {"/console.css": "text/css", "/console.js": "text/javascript", "/icon.svg": "image/svg+xml"}
ASSETS = {name: files(PACKAGE).joinpath(f"static{name}").read_bytes() for name in ASSET_TYPES}

# Stored files share this origin, so 'self' would allow a stored script or style sheet. Only the nonce does.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src 'self'; media-src 'self'; "
    "frame-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Robots-Tag": "noindex, nofollow",
}


@dataclass
class ConsoleRequest:
    request: Request
    role: Role | None
    """None unless the user is signed in."""
    form_token: str = field(repr=False)
    """The CSRF token that every form of this session must submit."""
    limits: Limits = field(repr=False)
    cookies: dict[str, str] = field(repr=False)
    flash: dict[str, Any] = field(default_factory=dict, repr=False)
    """The result of the POST that redirected here. See flash.py."""
    attention: Attention | None = None
    query: dict[str, Any] = field(default_factory=dict)
    form: dict[str, str] = field(default_factory=dict, repr=False)


def derive_form_token(session: str) -> str:
    return hashlib.sha256(f"form {session}".encode()).hexdigest()


def render(console_request: ConsoleRequest, template: str, status: int = 200, /, **context: Any) -> Response:
    nonce = secrets.token_urlsafe(16)
    html = _templates.get_template(template).render(
        nonce=nonce,
        role=console_request.role,
        attention=console_request.attention,
        form_token=console_request.form_token,
        flash=console_request.flash,
        root=_get_root_url(console_request.request.path_params["page"]),
        **context,
    )
    headers = {**HEADERS, "Content-Security-Policy": CONTENT_SECURITY_POLICY.format(nonce=nonce)}
    return Response(html.encode(errors="replace"), status, headers, "text/html")  # Names may have unpaired surrogates.


def redirect(target: str) -> Response:
    return RedirectResponse(target, 303, HEADERS)


def set_cookie(console_request: ConsoleRequest, response: Response, name: str, value: str, max_age: int) -> None:
    is_https = _is_https(console_request.request)
    # With no `path`, the cookie is scoped to the request's directory: `/console`, under any prefix.
    response.set_cookie(name, value, max_age, path=None, secure=is_https, httponly=True, samesite="lax")


def _is_https(request: Request) -> bool:
    """Prefer the scheme in `Origin`, since TLS usually terminates at a proxy."""
    origin_scheme, separator, _ = request.headers.get("origin", "").partition("://")
    if separator:
        return origin_scheme == "https"
    if request.headers.get("origin") == "null" and "sec-fetch-site" in request.headers:
        return True  # Browsers send `Sec-Fetch-Site` only to origins that may set a `Secure` cookie.
    forwarded_scheme = request.headers.get("x-forwarded-proto", "").partition(",")[0].strip()
    return "https" in (forwarded_scheme, request.scope["scheme"])


def serve_asset(name: str) -> Response:
    """Asset URLs include a digest, so the response can be cached indefinitely."""
    headers = {**HEADERS, "Cache-Control": "public, max-age=31536000, immutable"}
    return Response(ASSETS[name], headers=headers, media_type=ASSET_TYPES[name])


def build_url(page: str, **parameters: object) -> str:
    """Return a relative URL, omitting empty parameters."""
    non_empty = {name: value for name, value in parameters.items() if value}
    query = urlencode(non_empty, doseq=True, errors="replace")
    return f"./{page}?{query}" if query else f"./{page}"


def _get_root_url(page: str) -> str:
    """Return the relative URL of the console's root. It differs from `./` only on a 404 page."""
    if not page.startswith("/"):
        return "./console/"
    return "./" + "../" * page.count("/", 1)


def _format_time(seconds: float) -> str:
    timestamp = datetime.fromtimestamp(seconds, UTC)
    if timestamp.year == datetime.now(UTC).year:
        return f"{timestamp.day} {timestamp:%b, %H:%M:%S}"
    return f"{timestamp.day} {timestamp:%b %Y, %H:%M:%S}"


def _to_sentence(message: str) -> str:
    """Capitalise and punctuate `message`, which is written to follow a colon."""
    return message[:1].upper() + message[1:].removesuffix(".") + "."


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(PACKAGE), autoescape=True, auto_reload=False, trim_blocks=True, lstrip_blocks=True
)
_templates.filters |= {
    "describe_error": describe_error,
    "encode_selection": summaries.encode_selection,
    "format_duration": summaries.format_duration,
    "format_time": _format_time,
    "iso_time": format_iso_time,
    "to_sentence": _to_sentence,
}
_templates.globals |= {
    "asset_version": hashlib.sha256(b"".join(ASSETS.values())).hexdigest()[:12],
    "build_url": build_url,
    "format_label": format_label,
    "get_advice": summaries.get_advice,
    "get_display_state": summaries.get_display_state,
    "get_export_error": summaries.get_export_error,
    "get_preview_kind": previews.get_preview_kind,
    "has_file": previews.has_file,
    "is_waiting": is_waiting,
}
