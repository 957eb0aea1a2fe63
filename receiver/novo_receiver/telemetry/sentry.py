"""Error reports and spans, for a program that uses Sentry. The receiver never imports it, and works without it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from novo_adapters._support.redact import redact
from novo_receiver.telemetry.redaction import redact_signature

_NULL_CONTEXT = nullcontext()


def is_imported() -> bool:
    return _get_sdk() is not None


def capture(error: BaseException) -> None:
    """Report an exception that the receiver has caught. Sentry captures only unhandled exceptions by itself."""
    if sdk := _get_sdk():
        with redacted():
            sdk.capture_exception(error)


def ignore(error: BaseException) -> None:
    """Mark `error`, whose cause was already captured, as seen, so that Sentry deduplicates it in the server."""
    with muted():
        capture(error)


def redacted() -> AbstractContextManager[None]:
    """Remove local variables, URL queries and link signatures from every event sent in this block."""
    return _apply_processor(_redact_event)


def muted() -> AbstractContextManager[None]:
    """Drop every event sent in this block."""
    return _apply_processor(lambda event, hint: None)


@contextmanager
def unobserved() -> Iterator[None]:
    """Discard the breadcrumbs and spans of this block, by recording them in temporary scopes."""
    sdk = _get_sdk()
    if sdk is None:
        yield
        return
    with sdk.isolation_scope(), sdk.scope.use_scope(sdk.Scope()):
        yield


def hide_signature_in_spans() -> None:
    """Redact the current span and its segment, which holds the request's URL.

    Streamed spans bypass event processors, so `redacted` does not apply to them.
    """
    sdk = _get_sdk()
    if sdk is None:
        return
    scope = sdk.get_current_scope()
    current_span = getattr(scope, "streamed_span", None) or scope.span  # Version 2 has both kinds of span.
    # The SDK has no public accessor for a span's segment.
    for span in (current_span, getattr(current_span, "_segment", None)):
        if span is not None and hasattr(span, "get_attributes"):
            _hide_signature_in_span(span)


def _hide_signature_in_span(span: Any) -> None:
    span.name = redact_signature(span.name)
    for name, value in list(span.get_attributes().items()):
        if isinstance(value, str):
            span.set_attribute(name, redact_signature(value))
        elif isinstance(value, list):  # The values of a header, such as Referer.
            span.set_attribute(name, [redact_signature(item) if isinstance(item, str) else item for item in value])


def _get_sdk() -> Any:
    sdk = sys.modules.get("sentry_sdk")
    if hasattr(sdk, "new_scope"):  # Before version 2, it had no scopes of this kind.
        return sdk
    return None


def _apply_processor(processor: Callable[[Any, Any], Any]) -> AbstractContextManager[None]:
    if sdk := _get_sdk():
        return _open_scope(sdk, processor)
    return _NULL_CONTEXT


@contextmanager
def _open_scope(sdk: Any, processor: Callable[[Any, Any], Any]) -> Iterator[None]:
    with sdk.new_scope() as scope:
        scope.add_event_processor(processor)
        yield


def _redact_event(event: dict[str, Any], hint: object) -> Any:
    # Any frame may contain a secret: hooks receive links, and libraries receive download URLs.
    for section in ("exception", "threads"):
        for entry in event.get(section, {}).get("values", []):
            stacktrace = entry.get("stacktrace") or {}
            for frame in stacktrace.get("frames", []):
                frame.pop("vars", None)
    event.get("request", {}).pop("data", None)
    return _redact_strings(event)


def _redact_strings(value: Any) -> Any:
    if isinstance(value, str):
        return redact_signature(redact(value))
    if isinstance(value, dict):
        return {name: _redact_strings(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_strings(item) for item in value]
    return value
