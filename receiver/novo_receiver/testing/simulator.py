"""Builds, signs and sends deliveries as Novo does, and validates the responses."""

import hashlib
import json
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

import httpx
import pybase64

from novo_adapters.names import guess_media_type
from novo_receiver.client.http import load_network_settings, load_ssl_context
from novo_receiver.errors import ReceiverError
from novo_receiver.protocol.answer import find_contract_violation
from novo_receiver.protocol.signature import SignatureScheme
from novo_receiver.testing.api import RetainedArtifact, SimulatedApi, generate_id
from novo_receiver.testing.server import LiveServer

Kind = Literal["text", "base64", "url"]

DEFAULT_REQUEST_TIMEOUT_MS = 300_000


@dataclass(slots=True)
class Delivery:
    """One logical artifact. Send it twice for a redelivery; change `fields` to make it invalid."""

    fields: dict[str, Any] = field(repr=False)
    request_id: str = field(default_factory=lambda: generate_id("req"))

    @property
    def body(self) -> bytes:
        """Serialise as JavaScript does: compact UTF-8, with unpaired surrogates escaped."""
        return json.dumps(self.fields, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def _compute_size_and_digest(source: bytes | Path) -> tuple[int, str]:
    if isinstance(source, bytes):
        return len(source), hashlib.sha256(source).hexdigest()
    with source.open("rb") as file:
        return source.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest()


def _encode_inline_content(source: bytes | Path, kind: Kind) -> str | dict[str, Any]:
    data = source if isinstance(source, bytes) else source.read_bytes()
    if kind == "base64":
        return {"kind": "base64", "base64": pybase64.b64encode_as_string(data)}
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise ReceiverError(f"byte {error.start} is not UTF-8, so this is not text. Send it as base64") from None


@dataclass(frozen=True, slots=True)
class Verdict:
    """Whether Novo would accept a response."""

    status: int | None
    """None if there was no response."""
    body: bytes
    problem: str | None
    """Why the export would fail. None if it would succeed."""

    @classmethod
    def from_response(cls, status: int, body: bytes, *, is_tool_result: bool) -> Self:
        if not 200 <= status < 300:
            return cls(status, body, f"the handler responded with {status}")
        try:
            problem = find_contract_violation(json.loads(body), len(body), requires_id=is_tool_result)
        except ValueError:
            problem = "the answer is not JSON"
        return cls(status, body, problem and f"result_handler_response_invalid: {problem}")

    @property
    def accepted(self) -> bool:
        return self.problem is None

    @property
    def answer(self) -> Any:
        """The body as JSON: `artifactId`, `url` and `ref`, or `error`. None if it is not JSON."""
        try:
            return json.loads(self.body)
        except ValueError:
            return None


class Simulator:
    """Signs and sends deliveries, serves the API at `url`, and validates responses. Use it in a `with` block."""

    def __init__(
        self,
        *,
        secret: str | None = None,
        api_key: str | None = None,
        scheme: SignatureScheme | str | None = None,
        server: LiveServer | None = None,
    ) -> None:
        self.secret = secret or f"rh_secret_{secrets.token_hex(16)}"
        self.api_key = api_key or f"simulator_{secrets.token_hex(16)}"
        self._scheme = SignatureScheme.of(scheme)
        self._server = server or LiveServer()
        self.url = self._server.url
        self._api = SimulatedApi(self.url, self.api_key)
        self._proxy_rules = load_network_settings()
        self._run_id = generate_id("run")

    def __enter__(self) -> Self:
        self._server.start(self._api)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.close()

    @property
    def settings(self) -> dict[str, Any]:
        """The `Receiver` arguments for this simulator: `Receiver(**novo.settings, storage=…)`."""
        return {"secret": self.secret, "api_url": self.url, "api_key": self.api_key}

    @property
    def downloads(self) -> int:
        """The number of downloads started. Range requests are not counted."""
        return self._api.downloads

    def delivery(
        self,
        content: str | bytes | Path,
        /,
        *,
        kind: Kind | None = None,
        filename: str | None = None,
        media_type: str | None = None,
        **fields: Any,
    ) -> Delivery:
        """By default a `str` goes as text, `bytes` as base64 and a `Path` by URL.

        `fields` replace the body's own, in Novo's spelling: `agentId="agent_acme"`.
        """
        kind = kind or _get_default_kind(content)
        filename = filename or (content.name if isinstance(content, Path) else None)
        media_type = media_type or (guess_media_type(filename) if filename else None)
        media_type = media_type or ("text/plain" if kind == "text" else "application/octet-stream")
        source = content.encode() if isinstance(content, str) else content
        size, sha256 = _compute_size_and_digest(source)
        if kind == "url":
            artifact_id = generate_id("art")
            self._api.artifacts[artifact_id] = RetainedArtifact(source, media_type, size, sha256, time.time())
            content_field: Any = {
                "kind": "url",
                "url": self._api.create_signed_url(artifact_id),
                "novoArtifactId": artifact_id,
            }
        else:
            content_field = _encode_inline_content(source, kind)
        if kind != "text":
            content_field |= {"mimeType": media_type, **({"filename": filename} if filename else {})}
        default_fields = {
            "runId": self._run_id,
            "threadId": "thread_simulated",
            "agentId": "agent_simulated",
            "toolName": "mcp__docs__search" if kind == "text" else "workspace_export_artifact",
            "toolCallId": generate_id("tc"),
            "stepNumber": 1,
            "mediaType": media_type,
            "bytes": size,
            "sha256": sha256,
            "content": content_field,
        }
        return Delivery(default_fields | fields)

    def send(self, delivery: Delivery, to: str, *, secret: str | None = None) -> Verdict:
        """POST to a URL, or to a registered handler's id with that handler's secret and timeout. Never retries."""
        handler = {"url": to} if "://" in to else self._api.handlers.get(to)
        if handler is None:
            raise ReceiverError(f"{to!r} is neither a URL nor a handler that is registered with this simulator")
        body = delivery.body
        headers = self.headers(delivery, body, secret=secret or handler.get("secret"), handler_id=handler.get("id"))
        timeout = float(handler.get("requestTimeoutMs") or DEFAULT_REQUEST_TIMEOUT_MS) / 1000
        try:
            proxy_url = self._proxy_rules.select_proxy(httpx.URL(handler["url"]))
            with httpx.Client(proxy=proxy_url, verify=load_ssl_context(), trust_env=False) as client:
                response = client.post(handler["url"], content=body, headers=headers, timeout=timeout)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            return Verdict(None, b"", f"no answer from the handler ({type(error).__name__})")
        is_tool_result = isinstance(delivery.fields.get("content"), str)
        return Verdict.from_response(response.status_code, response.content, is_tool_result=is_tool_result)

    def headers(
        self, delivery: Delivery, body: bytes, *, secret: str | None = None, handler_id: str | None = None
    ) -> dict[str, str]:
        """Novo's headers, freshly signed, for sending `body` with a client of your own."""
        now = int(time.time())
        signature = self._scheme.sign(body, secret or self.secret, timestamp=now, request_id=delivery.request_id)
        return {
            "Content-Type": "application/json",
            "Novo-Signature": signature,
            "Novo-Timestamp": str(now),
            "Novo-Request-Id": delivery.request_id,
            "Novo-Org-Id": "org_simulated",
            "Novo-Agent-Id": _quote_header_value(delivery.fields.get("agentId")),
            "Novo-Run-Id": _quote_header_value(delivery.fields.get("runId")),
            "Novo-Result-Handler-Id": handler_id or "rh_simulated",
            "Novo-Result-Kind": "artifact",
        }

    def expire(self, delivery: Delivery) -> None:
        """End the retention of a `url` delivery's file."""
        del self._api.artifacts[delivery.fields["content"]["novoArtifactId"]]


def _get_default_kind(content: str | bytes | Path) -> Kind:
    if isinstance(content, str):
        return "text"
    if isinstance(content, bytes):
        return "base64"
    return "url"


def _quote_header_value(value: object) -> str:
    return quote(str(value)[:200], errors="replace")
