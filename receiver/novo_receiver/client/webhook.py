"""Posts signed JSON, as the Standard Webhooks specification says."""

import asyncio
import base64
import hmac
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import httpx
import msgspec

from novo_adapters._support import KIB
from novo_receiver.client.http import HttpSender, describe_certificate_error, parse_retry_after
from novo_receiver.errors import SettingsError
from novo_receiver.limits import Limits
from novo_receiver.settings import decode_webhook_secret, get_variable_name

MAX_BODY_BYTES = 64 * KIB


class WebhookError(Exception):
    """Its message quotes neither the URL, which may contain a token, nor the backend's response."""

    def __init__(self, message: str, *, is_permanent: bool = False) -> None:
        super().__init__(message)
        self.is_permanent = is_permanent
        """An immediate retry would fail in the same way."""


@dataclass(frozen=True, slots=True)
class WebhookResponse:
    status: int
    retry_after: float
    """In seconds. 0 if the header is missing."""
    body: bytes | None = field(repr=False)
    """None if it exceeded `max_body_bytes`, was truncated, or did not arrive within `webhook_body_timeout`."""


class WebhookClient:
    def __init__(
        self,
        url: str,
        secrets: Sequence[str],
        limits: Limits,
        *,
        url_setting: str,
        max_body_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        """`url_setting` is the setting that the error for an invalid `url` names."""
        try:
            self._url = httpx.Request("POST", url).url
        except (httpx.InvalidURL, UnicodeError):
            raise SettingsError(f"{get_variable_name(url_setting)} has an invalid host") from None
        self._host = self._url.netloc.decode("ascii")
        self._keys = [decode_webhook_secret(secret) for secret in secrets]
        self._timeout = limits.webhook_timeout
        self._body_timeout = limits.webhook_body_timeout
        self._max_body_bytes = max_body_bytes
        self._http = HttpSender(limits)

    async def post(self, message_id: str, payload: object, *, requires_body: bool = False) -> WebhookResponse:
        """Return the response, whatever its status. Raise `WebhookError` if there is none.

        With `requires_body`, the body of a 200 is None only if it is too large, and the caller limits the total time.
        """
        request = self._build_request(message_id, msgspec.json.encode(payload))
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._http.send(request, idle_timeout=self._timeout)
        except TimeoutError:
            raise WebhookError(f"no response in {self._timeout:g} s") from None
        except httpx.HTTPError as error:
            if certificate_error := describe_certificate_error(error):
                raise WebhookError(certificate_error, is_permanent=True) from None
            raise WebhookError(type(error).__name__) from None
        body = None
        if requires_body and response.status_code == 200:
            try:
                body = await self._read_body(response)
            except httpx.HTTPError:
                raise WebhookError("the response body was truncated") from None
        else:  # A connection is reused only after its response has been read.
            with suppress(TimeoutError, httpx.HTTPError):
                async with asyncio.timeout(self._body_timeout):
                    body = await self._read_body(response)
        return WebhookResponse(response.status_code, parse_retry_after(response), body)

    async def aclose(self) -> None:
        await self._http.aclose()

    def _build_request(self, message_id: str, body: bytes) -> httpx.Request:
        sent_at = str(int(time.time()))
        signed_content = f"{message_id}.{sent_at}.".encode() + body
        headers = {
            "host": self._host,
            "content-length": str(len(body)),
            "content-type": "application/json",
            "user-agent": "novo-receiver",
            "webhook-id": message_id,
            "webhook-timestamp": sent_at,
            "webhook-signature": " ".join(_compute_signature(key, signed_content) for key in self._keys),
        }
        # With `stream`, httpx derives no headers, which halves the time to build a request.
        return httpx.Request("POST", self._url, stream=httpx.ByteStream(body), headers=headers)

    async def _read_body(self, response: httpx.Response) -> bytes | None:
        """Return None if the body exceeds `max_body_bytes`."""
        body = bytearray()
        async with aclosing(response):
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > self._max_body_bytes:
                    return None
        return bytes(body)


def _compute_signature(key: bytes, signed_content: bytes) -> str:
    digest = hmac.digest(key, signed_content, "sha256")
    return "v1," + base64.b64encode(digest).decode()
