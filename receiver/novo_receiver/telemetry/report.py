"""One log line, one trace and one set of measurements for each delivery."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Literal

from novo_receiver.errors import DeliveryError
from novo_receiver.protocol.delivery import Delivery, truncate_text
from novo_receiver.telemetry import sentry
from novo_receiver.telemetry.log import format_traceback, log, log_fields, log_limited
from novo_receiver.telemetry.traces import DeliveryTrace, has_provider

if TYPE_CHECKING:
    from novo_receiver.ledger import Record
    from novo_receiver.telemetry.metrics import Metrics

Outcome = Literal["stored", "replayed", "unrecorded", "held", "rejected", "failed", "probe"]


class Report:
    """Collects a delivery's outcome and step durations, and emits them at `end`, or when the `with` block exits."""

    def __init__(self, request_id: str, metrics: "Metrics | None") -> None:
        self.delivery: Delivery | None = None
        self.outcome: Outcome = "replayed"
        self.record: Record | None = None
        self.is_retry = False
        """True if no request from Novo is waiting for this attempt."""
        self.has_waited = False
        """True if this request is a duplicate that arrived while another attempt was running."""
        self.is_client_disconnected: Callable[[], bool] = lambda: False
        self._hold_cause: DeliveryError | None = None
        self.request_id = request_id
        self._metrics = metrics
        self._step_durations: dict[str, float] = {}
        self._started_at = time.perf_counter()
        self._step_started_at = self._started_at
        self._trace: DeliveryTrace | None = None

    @property
    def step_count(self) -> int:
        return len(self._step_durations)

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._started_at

    @property
    def duration_ms(self) -> int:
        return math.ceil(self.elapsed_seconds * 1000)

    def record_step(self, step: str) -> None:
        now = time.perf_counter()
        self._step_durations[step] = now - self._step_started_at
        self._step_started_at = now
        if self._trace:
            self._trace.record_step(step)

    def observing(self) -> AbstractContextManager[None]:
        """Return the context for the user's code: its spans become children of the delivery's span.

        It is separate from `begin` and `end`, which may be called in different tasks.
        """
        if self._trace:
            return _trace_and_redact(self._trace)
        return sentry.redacted()

    def record_held(self, failure: DeliveryError) -> None:
        self.outcome = "held"
        self._hold_cause = failure

    def __enter__(self) -> "Report":
        self.begin()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    def begin(self) -> None:
        if has_provider():
            self._trace = DeliveryTrace()
        if self._metrics:
            self._metrics.in_flight.inc()

    def end(self, error: BaseException | None) -> None:
        if self._metrics:
            self._metrics.in_flight.dec()
        if self.is_retry:
            self._end_retry(error)
        else:
            self._end_delivery(error)
        if self._trace:
            self._trace.end(self._build_fields(), error or self._hold_cause, is_retry=self.is_retry)

    def _end_retry(self, error: BaseException | None) -> None:
        if isinstance(error, asyncio.CancelledError):
            self.outcome = "failed"
            return  # The worker is shutting down, and another worker will retry.
        fields = self._build_fields()
        if error is not None:
            self.outcome = "failed"
            fields |= get_error_fields(error)
            fields["outcome"] = self.outcome
        del fields["status"]
        if self.record:
            fields["export_failed"] = self.record.export_failed
        if self._metrics:
            self._metrics.count_retry(self.delivery, self.outcome)
        if error is None:
            log(logging.INFO, "retry", **fields)
        else:  # During an outage, retries fail in bulk.
            log_limited(logging.WARNING, "retry", **fields)

    def _end_delivery(self, error: BaseException | None) -> None:
        if isinstance(error, asyncio.CancelledError):
            error = DeliveryError("body_incomplete", "the request was cancelled before its delivery had begun")
        if error is not None:
            is_rejected = isinstance(error, DeliveryError) and error.status < 500
            self.outcome = "rejected" if is_rejected else "failed"
        if self._metrics:
            self._metrics.count(self.delivery, self.outcome, self._step_durations, self.elapsed_seconds)
        level = _LEVELS[self.outcome]
        fields = self._build_fields()
        is_disconnected = self.is_client_disconnected()
        fields["duration_ms"] = self.duration_ms
        fields["export_failed"] = error is not None or is_disconnected
        if is_disconnected:
            fields["disconnected"] = True
            level = max(level, logging.WARNING)
            if self._metrics:
                self._metrics.client_disconnects.inc()
        if error is None:
            log_fields(level, "delivery", fields)
        elif self.delivery or "receive" in self._step_durations:
            log(level, "delivery", **fields | get_error_fields(error))
        else:  # The request is unauthenticated, so rate-limit its log line.
            log_limited(level, "delivery", **fields | get_error_fields(error))

    def _build_fields(self) -> dict[str, object]:
        fields: dict[str, object] = {"outcome": self.outcome, "request_id": truncate_text(self.request_id)}
        if delivery := self.delivery:
            fields["artifact_id"] = delivery.artifact_id
            origin = delivery.origin
            fields["run_id"] = origin.run_id
            if origin.thread_id is not None:
                fields["thread_id"] = origin.thread_id
            if origin.agent_id is not None:
                fields["agent_id"] = origin.agent_id
            fields["handler_id"] = delivery.handler_id
            fields["kind"] = delivery.content.kind
            fields["bytes"] = delivery.size
        if record := self.record:
            fields["artifact_id"] = record.artifact_id
            if record.storage_key is not None:
                fields["key"] = record.storage_key
            if record.status != "stored" and record.held:
                fields["held"] = True
        fields["ms"] = round(self.elapsed_seconds * 1000, 1)
        fields["status"] = 200
        if self._hold_cause:
            fields["cause"] = self._hold_cause.message
        return fields


@contextmanager
def _trace_and_redact(trace: DeliveryTrace) -> Iterator[None]:
    with trace.as_parent(), sentry.redacted():
        yield


def get_error_fields(error: BaseException) -> dict[str, object]:
    if not isinstance(error, DeliveryError):
        return {"status": 500, "traceback": format_traceback(error)}
    cause = error.__cause__ if error.status == 500 else None
    return {
        "status": error.status,
        "code": error.code,
        "message": error.message,
        "traceback": cause and format_traceback(cause),
    }


_LEVELS: dict[Outcome, int] = {
    "stored": logging.INFO,
    "replayed": logging.INFO,
    "probe": logging.INFO,
    "unrecorded": logging.WARNING,
    "held": logging.WARNING,
    "rejected": logging.WARNING,
    "failed": logging.ERROR,
}
