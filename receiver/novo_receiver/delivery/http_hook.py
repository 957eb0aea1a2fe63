"""`before_save` over HTTP: the request, the response, and the retries between them."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from novo_adapters import Artifact, Ref
from novo_adapters._support import KIB
from novo_adapters._support.unique import generate_unique_id
from novo_receiver.client.webhook import WebhookClient, WebhookError, WebhookResponse
from novo_receiver.errors import DeliveryError, Refused
from novo_receiver.ledger.state import MAX_MESSAGE_LENGTH
from novo_receiver.limits import Limits
from novo_receiver.protocol.links import DEFAULT_STORE
from novo_receiver.protocol.placement import DEFAULT_PLACEMENT, Placement

BEFORE_SAVE_TYPE = "delivery.before_save"
PING_TYPE = "doctor.ping"
MAX_RESPONSE_BYTES = 256 * KIB


class BeforeSaveData(msgspec.Struct, kw_only=True):
    """The artifact that is about to be saved."""

    artifact_id: str
    kind: Literal["tool_result", "export"]
    name: str
    media_type: str
    size: int
    sha256: str
    run_id: str
    thread_id: str | None
    agent_id: str | None
    tool_name: str | None
    tool_call_id: str | None
    step_number: int | None


class BeforeSaveRef(msgspec.Struct, forbid_unknown_fields=True):
    """The reference with which the agent cites the file. The receiver supplies defaults for omitted fields."""

    kind: str | None = None
    id: str | None = None
    url: str | None = None
    block: str | None = None


class BeforeSaveResponse(msgspec.Struct, forbid_unknown_fields=True):
    """Null means omitted. `refusal` discards the file, and can be combined only with `labels`."""

    labels: dict[str, str] | None = None
    store: str | None = None
    url: str | None = None
    ref: BeforeSaveRef | None = None
    metadata: dict[str, Any] | None = None
    refusal: str | None = None


# A backend that ignores `type` can process the ping like any other request.
_PING_DATA = BeforeSaveData(
    artifact_id="doctor_ping",
    kind="export",
    name="doctor.txt",
    media_type="text/plain",
    size=0,
    sha256="0" * 64,
    run_id="doctor_ping",
    thread_id=None,
    agent_id=None,
    tool_name=None,
    tool_call_id=None,
    step_number=None,
)
_decode_json = msgspec.json.Decoder(BeforeSaveResponse).decode


class HttpHook:
    def __init__(self, url: str, secrets: Sequence[str], limits: Limits) -> None:
        self._limits = limits
        self._webhook = WebhookClient(
            url, secrets, limits, url_setting="before_save_url", max_body_bytes=MAX_RESPONSE_BYTES
        )

    async def __call__(self, artifact: Artifact) -> Placement:
        """Return the backend's placement. Raise `Refused` for a refusal, and `DeliveryError` for anything else."""
        response = await self._post_with_retries(_build_payload(BEFORE_SAVE_TYPE, _describe_artifact(artifact)))
        return parse_response(response)

    async def ping(self) -> int:
        """Send one request that describes no delivery, and return its status. Raise `WebhookError` if it has none."""
        timeout = self._limits.http_hook_timeout
        try:
            async with asyncio.timeout(timeout):
                response = await self._webhook.post(_generate_message_id(), _build_payload(PING_TYPE, _PING_DATA))
        except TimeoutError:
            raise WebhookError(f"no response in {timeout:g} s") from None
        return response.status

    async def aclose(self) -> None:
        await self._webhook.aclose()

    async def _post_with_retries(self, payload: object) -> WebhookResponse:
        """Retry what a restarting backend causes: a failed connection, a 5xx or a truncated body."""
        limits = self._limits
        message_id = _generate_message_id()
        delay = limits.http_hook_min_retry_delay
        last_failure = "no response"
        try:
            async with asyncio.timeout(limits.http_hook_timeout):
                while True:
                    try:
                        return await self._post_once(message_id, payload)
                    except WebhookError as error:
                        if error.is_permanent:
                            raise _build_error(f"failed: {error}") from None
                        last_failure = str(error)
                    await asyncio.sleep(delay)
                    delay = min(2 * delay, limits.http_hook_max_retry_delay)
        except TimeoutError:
            raise _build_error(f"did not succeed in {limits.http_hook_timeout:g} s: {last_failure}") from None

    async def _post_once(self, message_id: str, payload: object) -> WebhookResponse:
        response = await self._webhook.post(message_id, payload, requires_body=True)
        if response.status >= 500:
            raise WebhookError(f"HTTP {response.status}")
        return response


def parse_response(response: WebhookResponse) -> Placement:
    if response.status == 204:
        return DEFAULT_PLACEMENT
    if response.status != 200:
        raise _build_error(f"responded with HTTP {response.status}, and only 200 and 204 are valid")
    if response.body is None:
        raise _build_error(f"responded with a body over {MAX_RESPONSE_BYTES // KIB} KiB")
    fields = _decode_body(response.body)
    if fields.refusal is not None:
        _validate_refusal(fields)
        raise Refused(fields.refusal[:MAX_MESSAGE_LENGTH], fields.labels)
    return Placement(
        store=DEFAULT_STORE if fields.store is None else fields.store,
        labels=fields.labels or {},
        url=fields.url,
        ref=None if fields.ref is None else Ref(**msgspec.structs.asdict(fields.ref)),
        metadata=fields.metadata,
    )


def _decode_body(body: bytes) -> BeforeSaveResponse:
    try:
        return _decode_json(body)
    except msgspec.ValidationError as error:  # Its message names the field, and quotes no value.
        raise _build_error(f"responded with an invalid body: {str(error)[:MAX_MESSAGE_LENGTH]}") from None
    except (ValueError, RecursionError):
        raise _build_error("responded with a body that is not JSON. For the defaults, send 204 or {}") from None


def _validate_refusal(fields: BeforeSaveResponse) -> None:
    """A refusal discards the file, so an ambiguous one is an error."""
    if not fields.refusal:
        raise _build_error("responded with an empty `refusal`. Give a reason, or omit the field")
    for name in ("store", "url", "ref", "metadata"):
        if getattr(fields, name) is not None:
            raise _build_error(f"responded with both `refusal` and `{name}`. A refusal takes only `labels`")


def _describe_artifact(artifact: Artifact) -> BeforeSaveData:
    origin = artifact.origin
    return BeforeSaveData(
        artifact_id=artifact.id,
        kind=artifact.kind,
        name=artifact.name,
        media_type=artifact.media_type,
        size=artifact.size,
        sha256=artifact.sha256,
        run_id=origin.run_id,
        thread_id=origin.thread_id,
        agent_id=origin.agent_id,
        tool_name=origin.tool_name,
        tool_call_id=origin.tool_call_id,
        step_number=origin.step_number,
    )


def _build_payload(request_type: str, data: BeforeSaveData) -> dict[str, object]:
    return {"type": request_type, "timestamp": datetime.now(UTC), "data": data}


def _generate_message_id() -> str:
    """Unique for each call, so that a backend which drops repeated ids still responds to a later attempt."""
    return f"msg_{generate_unique_id()}"


def _build_error(problem: str) -> DeliveryError:
    return DeliveryError("internal_error", f"NOVO_RECEIVER_BEFORE_SAVE_URL {problem}")
