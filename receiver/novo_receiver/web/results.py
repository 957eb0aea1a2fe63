"""`POST /novo/results`: reads and verifies the body, parses it, and delivers it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from novo_adapters._support.loops import TaskSet
from novo_adapters._support.timers import Timer
from novo_receiver.admin.rejections import Rejections
from novo_receiver.content.parsing import parse_body
from novo_receiver.content.request_body import BodyReceiver, VerifiedBody
from novo_receiver.delivery.errors import to_delivery_error
from novo_receiver.delivery.processor import DeliveryProcessor
from novo_receiver.errors import DeliveryError
from novo_receiver.protocol.delivery import PROBE_BODY, PROBE_RESPONSE, Delivery
from novo_receiver.protocol.signature import SignatureCheck
from novo_receiver.settings import Settings
from novo_receiver.telemetry.report import Report
from novo_receiver.web.errors import render_error

Headers = dict[bytes, bytes]
Outcome = str | DeliveryError
"""The JSON body of a 200, or the error to respond with."""

# The error codes that may be sent while the client is still sending its body.
EARLY_ERROR_CODES = {"signature_missing", "signature_malformed", "signature_stale", "body_too_large", "overloaded"}
# Every other failure of a verified delivery is recorded in its row.
UNRECORDED_ERROR_CODES = {"request_id_reused", "delivery_deleted"}

DISCONNECTED_SCOPE_KEY = "novo_receiver.disconnected"
"""The server of `serve` sets it in a request's scope, so that even a fast delivery detects a disconnect."""


class DisconnectWatcher:
    """Detects a disconnect during its `with` block. Enter it only after the whole body has been read.

    ASGI reports a disconnect only to a pending `receive`, which needs a task. That task starts after `delay` seconds,
    so a fast delivery has none.
    """

    def __init__(self, scope: Scope, receive: Receive, delay: float) -> None:
        self._scope = scope
        self._receive = receive
        self._timer = Timer(delay)
        self._is_disconnected = False
        self._task: asyncio.Task[None] | None = None

    def is_disconnected(self) -> bool:
        return self._is_disconnected or DISCONNECTED_SCOPE_KEY in self._scope

    def __enter__(self) -> None:
        self._timer.start(self._start_task)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._timer.stop()
        if self._task:
            self._task.cancel()
        if isinstance(error, asyncio.CancelledError):  # The delivery continues, but its response will not be sent.
            self._is_disconnected = True

    def _start_task(self) -> None:
        self._task = asyncio.create_task(self._wait_for_disconnect())

    async def _wait_for_disconnect(self) -> None:
        with suppress(Exception):  # A middleware's `receive` may raise if it is called after the body.
            message = await self._receive()
            self._is_disconnected = message["type"] == "http.disconnect"


class OpenRequest:
    """A request's report and body. They may outlive the request's task, so no `with` block can own them."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.body: VerifiedBody | None = None
        report.begin()

    def close(self, error: BaseException | None = None) -> None:
        if self.body is not None:
            self.body.release()
        self.report.end(error)


class ResultsEndpoint:
    def __init__(
        self,
        settings: Settings,
        processor: DeliveryProcessor,
        create_report: Callable[[str], Report],
        rejections: Rejections,
    ) -> None:
        self._rejections = rejections
        self._secrets = settings.signing_secrets
        self._scheme = settings.signature_scheme
        self._tolerance = settings.signature_tolerance
        self._processor = processor
        self._create_report = create_report
        self._limits = settings.limits
        self._linger_timeout = settings.limits.linger_timeout
        self._body_receiver = BodyReceiver(settings.max_body_bytes, settings.limits)
        self._delivery_tasks = TaskSet()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        try:
            outcome = await self._respond(scope, headers, receive)
        except Exception as error:
            outcome = to_delivery_error(error)
            self._rejections.record(_get_header(headers, b"novo-request-id"), outcome)
            will_close = scope["http_version"] == "1.0" or "close" in _get_header(headers, b"connection").lower()
            if will_close and outcome.code in EARLY_ERROR_CODES:
                await _send_and_linger(render_error(outcome), receive, send, self._linger_timeout)
                return
        if isinstance(outcome, DeliveryError):
            await render_error(outcome)(scope, receive, send)
        else:
            await _send_json(outcome, send)

    async def aclose(self) -> None:
        await self._delivery_tasks.wait()

    async def _respond(self, scope: Scope, headers: Headers, receive: Receive) -> Outcome:
        report = self._create_report(_get_header(headers, b"novo-request-id"))
        request = OpenRequest(report)
        try:
            delivery_or_response = await self._receive_delivery(request, headers, receive)
        except BaseException as error:
            request.close(error)
            raise
        if isinstance(delivery_or_response, str):
            request.close()
            return delivery_or_response

        watch_delay = max(0, self._limits.disconnect_watch_delay - report.elapsed_seconds)
        watcher = DisconnectWatcher(scope, receive, watch_delay)
        report.is_client_disconnected = watcher.is_disconnected
        # A separate task takes ownership of `request`, so the delivery continues if this one is cancelled.
        delivery_task = self._delivery_tasks.start(self._deliver(delivery_or_response, request))
        with watcher:
            return await asyncio.shield(delivery_task)

    async def _receive_delivery(self, request: OpenRequest, headers: Headers, receive: Receive) -> Delivery | str:
        """Return the verified delivery, or the response to a probe or to a duplicate that needs no waiting."""
        report = request.report
        request_id = report.request_id
        signature = _get_header(headers, b"novo-signature")
        check = SignatureCheck(signature, request_id, self._secrets, self._scheme, self._tolerance)
        content_length = headers.get(b"content-length", b"")
        length = int(content_length) if content_length.isdigit() else None
        request.body = VerifiedBody(self._body_receiver, receive, length, check)
        body = await request.body.receive()
        report.record_step("receive")
        if body == PROBE_BODY:
            report.outcome = "probe"
            return PROBE_RESPONSE

        handler_id = _get_header(headers, b"novo-result-handler-id")
        delivery = await parse_body(body, handler_id, request_id, self._limits)
        report.record_step("parse")
        if record := self._processor.find_recorded_response(delivery, report):
            return record.answer or ""
        return delivery

    async def _deliver(self, delivery: Delivery, request: OpenRequest) -> Outcome:
        try:
            record = await self._processor.deliver(delivery, request.report)
        except BaseException as error:
            request.close(error)
            if not isinstance(error, Exception):
                raise
            failure = to_delivery_error(error)
            if failure.code in UNRECORDED_ERROR_CODES:
                self._rejections.record(delivery.request_id, failure)
            return failure
        request.close()
        return record.answer or ""


def _get_header(headers: Headers, name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1")


async def _send_json(text: str, send: Send) -> None:
    body = text.encode()
    headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _send_and_linger(response: Response, receive: Receive, send: Send, linger_timeout: float) -> None:
    """Drain the request body. Closing with unread bytes resets the connection, and the client loses the response."""
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(linger_timeout):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
