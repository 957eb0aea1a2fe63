"""One delivery's page, and its actions."""

import time

from starlette.responses import Response

from novo_adapters import AdapterError
from novo_receiver.background.events import EventDispatcher
from novo_receiver.errors import DeliveryError, ReceiverError
from novo_receiver.ledger import DeliveryState, Record, state
from novo_receiver.settings import Settings
from novo_receiver.web.actions import Actions
from novo_receiver.web.console.file_check import FileCheck, check_file
from novo_receiver.web.console.flash import FlashValue, redirect_with_flash
from novo_receiver.web.console.previews import build_preview, get_preview_size, has_file
from novo_receiver.web.console.rendering import ConsoleRequest, build_url, render
from novo_receiver.web.console.summaries import summarize_response
from novo_receiver.web.errors import log_failure
from novo_receiver.web.serving import FileServer

LINK_LIFETIMES = {"1 hour": 60 * 60, "1 day": 24 * 60 * 60, "7 days": 7 * 24 * 60 * 60}


class DeliveryPages:
    def __init__(self, settings: Settings, actions: Actions, events: EventDispatcher) -> None:
        self._actions = actions
        self._events = events
        self._can_create_links = settings.public_url is not None
        self._server = FileServer(settings.limits, allow_scripts=False)  # Regardless of `link_scripts`.
        self._limits = settings.limits

    async def show(self, console_request: ConsoleRequest) -> Response:
        try:
            record = await self._get_record(console_request)
        except DeliveryError as error:
            if error.code != "delivery_not_found":
                raise
            return render(console_request, "delivery_not_found.html", error.status, failure=error)
        file_check = FileCheck()
        if has_file(record):
            file_check = await check_file(record, self._actions, self._limits, get_preview_size(record))
        return render(
            console_request,
            "delivery.html",
            record=record,
            novo_response=summarize_response(record),
            file_problem=file_check.problem,
            preview=build_preview(record, file_check),
            can_retry=_can_retry(record),
            events=await self._events.list_by_key(record.key),
            events_enabled=bool(self._events.senders),
            lifetimes=list(LINK_LIFETIMES) if self._can_create_links else [],
        )

    async def serve_file(self, console_request: ConsoleRequest) -> Response:
        record = await self._get_record(console_request)
        download = "download" in console_request.query
        response = await self._actions.serve_file(self._server, console_request.request, record, download=download)
        # The session cookie authorises this file, so no other origin may embed it.
        response.headers.append("Content-Security-Policy", "frame-ancestors 'self'")
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
        return response

    async def create_link(self, console_request: ConsoleRequest) -> Response:
        """The link is passed in the flash cookie. In a URL, it would be logged."""
        record = await self._get_record(console_request)
        seconds = LINK_LIFETIMES.get(console_request.form.get("lifetime", ""))
        if seconds is None:
            raise DeliveryError("invalid_request", f"a link lasts one of: {', '.join(LINK_LIFETIMES)}")
        try:
            link = await self._actions.deliveries.link(record, expires_in=seconds)
        except (ReceiverError, AdapterError) as error:
            return _redirect_with_failure(console_request, record, "No link was made", error)
        return _redirect_to_delivery(console_request, record, link_url=link.url, link_expires_at=link.expires_at)

    async def retry(self, console_request: ConsoleRequest) -> Response:
        record = await self._get_record(console_request)
        if state.from_record(record).state is DeliveryState.DELETING:  # The form predates the delete.
            refusal = ReceiverError("a delete of this delivery has begun")
            return _redirect_with_failure(console_request, record, "No retry was made", refusal)
        try:
            await self._actions.deliveries.retry(record)
        except (ReceiverError, AdapterError) as error:
            return _redirect_with_failure(console_request, record, "The retry failed", error)
        return _redirect_to_delivery(console_request, record, is_retried=True)

    async def resend_events(self, console_request: ConsoleRequest) -> Response:
        record = await self._get_record(console_request)
        events = await self._events.list_by_key(record.key)
        selection = [(progress.event.target, progress.event.change) for progress in events if progress.can_resend]
        resent_count = await self._events.resend(selection)
        return _redirect_to_delivery(console_request, record, resent_count=resent_count, at=time.time())

    async def _get_record(self, console_request: ConsoleRequest) -> Record:
        return await self._actions.get_record_by_key(console_request.query.get("key", ""))


def _redirect_to_delivery(console_request: ConsoleRequest, record: Record, **result: FlashValue) -> Response:
    return redirect_with_flash(console_request, build_url("delivery", key=record.key), **result)


def _redirect_with_failure(console_request: ConsoleRequest, record: Record, heading: str, error: Exception) -> Response:
    failure = log_failure(error, "console_failed")
    return _redirect_to_delivery(console_request, record, failure_heading=heading, failure_message=failure.message)


def _can_retry(record: Record) -> bool:
    entry = state.from_record(record)
    if entry.state is DeliveryState.DELETING:  # A retry would complete the delete, contrary to the button's label.
        return False
    return entry.is_lease_expired or (record.status in ("held", "failed") and entry.has_retry_source)
