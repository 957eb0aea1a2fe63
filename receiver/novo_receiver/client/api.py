"""A client for every documented method of Novo's result handler and artifact APIs."""

import json
from collections.abc import Generator, Mapping
from types import EllipsisType
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from novo_adapters._support.backoff import Backoff
from novo_adapters._support.redact import redact
from novo_receiver.client.http import TRANSIENT_STATUSES, HttpSender, describe_certificate_error, parse_retry_after
from novo_receiver.client.models import (
    ERROR_TYPES_BY_CODE,
    DeletedHandler,
    HandlerPage,
    Model,
    NovoArtifact,
    NovoError,
    ResultHandler,
)
from novo_receiver.environment import read_variable
from novo_receiver.errors import SettingsError
from novo_receiver.limits import Limits
from novo_receiver.settings import normalize_base_url

ARTIFACTS_PATH = "/v1/artifacts"
HANDLERS_PATH = "/v1/result-handlers"
MAX_CODE_LENGTH = 100
MAX_DETAIL_LENGTH = 300

M = TypeVar("M", bound=Model)


class NovoClient:
    """Novo's API. The URL and the key default to `NOVO_API_URL` and `NOVO_API_KEY`.

    `auth` replaces the key's `Authorization: Bearer` header. Failures raise `NovoError`.
    """

    def __init__(
        self,
        api_url: str | None = None,
        api_key: str | None = None,
        *,
        auth: httpx.Auth | None = None,
        http_client: httpx.AsyncClient | None = None,
        _limits: Limits | None = None,
    ) -> None:
        url = _resolve_api_url(api_url)
        auth = auth or _create_bearer_auth(api_key)
        self._session = Session(url, auth, http_client, _limits or Limits())
        self.result_handlers = ResultHandlers(self._session)
        self.artifacts = Artifacts(self._session)

    async def aclose(self) -> None:
        await self._session.sender.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class Artifacts:
    def __init__(self, session: "Session") -> None:
        self._session = session

    async def get(self, artifact_id: str) -> NovoArtifact:
        """Return the artifact with this `art_…` id, including a freshly signed URL."""
        return await self._session.request(NovoArtifact, "GET", _build_path(ARTIFACTS_PATH, artifact_id))


class ResultHandlers:
    """An argument that is `...` is not sent. `None` is sent as null."""

    def __init__(self, session: "Session") -> None:
        self._session = session

    async def register(
        self,
        *,
        name: str,
        url: str,
        secret: str,
        kind: str = "artifact",
        request_timeout_ms: int | EllipsisType | None = ...,
        metadata: Mapping[str, Any] | EllipsisType = ...,
    ) -> ResultHandler:
        body = _drop_omitted(
            kind=kind,
            name=name,
            url=url,
            secret=secret,
            requestTimeoutMs=request_timeout_ms,
            metadata=metadata,
        )
        return await self._session.request(ResultHandler, "POST", HANDLERS_PATH, body)

    async def list(self) -> HandlerPage:
        return await self._session.request(HandlerPage, "GET", HANDLERS_PATH)

    async def get(self, handler_id: str) -> ResultHandler:
        return await self._session.request(ResultHandler, "GET", _build_path(HANDLERS_PATH, handler_id))

    async def update(
        self,
        handler_id: str,
        *,
        name: str | EllipsisType = ...,
        url: str | EllipsisType = ...,
        request_timeout_ms: int | EllipsisType | None = ...,
        metadata: Mapping[str, Any] | EllipsisType = ...,
    ) -> ResultHandler:
        body = _drop_omitted(name=name, url=url, requestTimeoutMs=request_timeout_ms, metadata=metadata)
        return await self._session.request(ResultHandler, "PATCH", _build_path(HANDLERS_PATH, handler_id), body)

    async def delete(self, handler_id: str) -> DeletedHandler:
        return await self._session.request(DeletedHandler, "DELETE", _build_path(HANDLERS_PATH, handler_id))

    async def rotate_secret(self, handler_id: str, *, secret: str) -> ResultHandler:
        path = f"{_build_path(HANDLERS_PATH, handler_id)}/rotate-secret"
        return await self._session.request(ResultHandler, "POST", path, {"secret": secret})


def _drop_omitted(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not ...}


def _build_path(collection: str, item_id: str) -> str:
    # An empty id, "." or ".." would turn the path into that of another route.
    if not item_id.strip("."):
        raise NovoError(f"{item_id!r} is not an id")
    return f"{collection}/{quote(item_id, safe='')}"


def _resolve_api_url(api_url: str | None) -> str:
    url = api_url or read_variable("NOVO_API_URL")
    if not url:
        raise SettingsError("NOVO_API_URL is not set. It has no default: a guessed host would be sent your key")
    try:
        return normalize_base_url(url)
    except ValueError as error:
        raise SettingsError(f"NOVO_API_URL: {error}") from None


def _create_bearer_auth(api_key: str | None) -> httpx.Auth:
    key = api_key or read_variable("NOVO_API_KEY")
    if not key:
        raise SettingsError("NOVO_API_KEY is not set. Set it to your Novo API key, or unset NOVO_API_URL")
    return BearerAuth(key.strip())


class BearerAuth(httpx.Auth):
    """Sends the key as a bearer token. That is an assumption: Novo does not document how to send it."""

    def __init__(self, key: str) -> None:
        if not (key.isascii() and key.isprintable()):
            raise SettingsError("NOVO_API_KEY contains a character that is invalid in an HTTP header. Copy it again")
        self.key = key

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        request.headers["Authorization"] = f"Bearer {self.key}"
        yield request


class Session:
    """Authenticates and retries requests, and translates their errors."""

    def __init__(self, url: str, auth: httpx.Auth, client: httpx.AsyncClient | None, limits: Limits) -> None:
        self.sender = HttpSender(limits, client)
        self._limits = limits
        self._url = url
        self._auth = auth

    async def request(self, model: type[M], method: str, path: str, body: dict[str, Any] | None = None) -> M:
        """Only a GET is retried. If the response to a change is lost, the change may still have been made."""
        is_retryable = method == "GET"
        backoff = Backoff(self._limits.api_retry_timeout)
        while True:
            try:
                response = await self._send(method, path, body)
            except httpx.HTTPError as error:
                if description := describe_certificate_error(error):
                    raise NovoError(f"Novo's API at {self._url} was not called: {description}") from None
                if is_retryable and await backoff.wait():
                    continue
                raise NovoError(f"Novo's API at {self._url} did not respond ({type(error).__name__})") from None
            if response.is_success:
                return _parse_model(model, response)
            is_transient = response.status_code in TRANSIENT_STATUSES
            if is_retryable and is_transient and await backoff.wait(parse_retry_after(response)):
                continue
            raise self._build_error(response, body or {})

    async def _send(self, method: str, path: str, body: dict[str, Any] | None) -> httpx.Response:
        idle_timeout = self._limits.api_read_timeout if method == "GET" else self._limits.api_write_timeout
        request = httpx.Request(method, self._url + path, json=body)
        auth: httpx.Auth | None = self._auth
        if type(auth) is BearerAuth:  # Its flow has one step, so it needs no client to run it.
            request = next(auth.auth_flow(request))
            auth = None
        response = await self.sender.send(request, idle_timeout=idle_timeout, auth=auth)
        try:
            await response.aread()
        finally:
            await response.aclose()
        return response

    def _build_error(self, response: httpx.Response, request_body: dict[str, Any]) -> NovoError:
        fields = _parse_error_fields(response.content)
        code = None
        if fields.get("code"):
            code = str(fields["code"])[:MAX_CODE_LENGTH]
        detail = ": ".join(str(part) for part in (code, fields.get("message")) if part)
        detail = self._redact_secrets(detail, request_body)[:MAX_DETAIL_LENGTH]
        message = f"Novo's API returned HTTP {response.status_code} {detail}".strip()
        error_type = ERROR_TYPES_BY_CODE.get(code, NovoError)
        return error_type(message, status=response.status_code, code=code)

    def _redact_secrets(self, text: str, request_body: dict[str, Any]) -> str:
        """An error from the API may echo the request."""
        handler_secret = request_body.get("secret")
        api_key = getattr(self._auth, "key", None)
        for secret in (handler_secret, api_key):
            if secret:
                text = text.replace(secret, "[hidden]")
        return redact(text)


def _parse_model(model: type[M], response: httpx.Response) -> M:
    try:
        return model.model_validate_json(response.content)
    except ValidationError as error:
        problems = _describe_validation_error(error)
    # Raised outside the `except` block, because pydantic's error includes the body, which may contain a signed URL.
    raise NovoError(f"Novo's API returned an invalid {model.__name__}: {problems}", status=response.status_code)


def _describe_validation_error(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        field = ".".join(str(part) for part in problem["loc"])
        problems.append(f"{field} {problem['msg']}".strip())
    return "; ".join(problems)


def _parse_error_fields(body: bytes) -> dict[str, Any]:
    """Novo does not document the shape of an error, so accept three.

    They are `{"code": "x"}`, `{"error": {"code": "x"}}` and `{"error": "x"}`.
    """
    try:
        parsed = json.loads(body)
    except ValueError:
        return {}
    if not isinstance(parsed, dict):
        return {}
    error = parsed.get("error", parsed)
    if isinstance(error, dict):
        return error
    return {"code": error, **parsed}
