"""What a failed attempt leads to. `decide_failure_action` chooses, and `FailureHandler` carries that out."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from novo_adapters import AdapterError, ContentMismatch, StorageUnavailable, calls
from novo_receiver.content import NoLongerRetained
from novo_receiver.delivery.attempt import Attempt
from novo_receiver.delivery.errors import to_delivery_error
from novo_receiver.delivery.holder import ContentHolder
from novo_receiver.delivery.responses import ResponseBuilder, choose_response
from novo_receiver.delivery.schedule import apply_failure
from novo_receiver.errors import DeliveryError, Refused
from novo_receiver.ledger import DeliveryState, LedgerEntry, Record, state
from novo_receiver.ledger.state import RecordedResponse
from novo_receiver.limits import Limits
from novo_receiver.protocol.delivery import RetainedContent, UrlContent
from novo_receiver.reconciliation.journal import Journal
from novo_receiver.storage.fallback_config import FallbackConfig
from novo_receiver.storage.registry import StoreRegistry
from novo_receiver.telemetry.log import log

MAX_MISMATCHED_DOWNLOADS = 3
STORE_ERROR_CODES = ("storage_unavailable", "overloaded")


class FailureAction(NamedTuple):
    hold: bool = False
    """Copy the content to the fallback store."""
    acknowledge: bool = False
    """If the copy succeeds, respond to Novo with 200 instead of the error."""
    discard: bool = False
    """Remove the saved file and the held copy."""
    retry: bool = False
    """Schedule another attempt."""


def decide_failure_action(error: DeliveryError, attempt: Attempt, fallback: FallbackConfig | None) -> FailureAction:
    """It has no side effects."""
    entry = attempt.lease.entry
    if isinstance(error, Refused) and entry.response is None:  # After a 200, it is too late to refuse.
        return FailureAction(discard=True)
    is_permanent = error.status < 500 or isinstance(error, NoLongerRetained)
    if is_permanent:
        return FailureAction(retry=entry.is_held)

    retry = entry.is_held or _can_retry_without_holding(error, attempt)
    has_content = error.code != "download_failed"
    is_content_durable = isinstance(attempt.delivery.content, RetainedContent)
    if fallback is None or not has_content or is_content_durable:
        return FailureAction(retry=retry)

    only_store_failed = error.code in STORE_ERROR_CODES and not attempt.is_saved
    can_serve_link = fallback.is_persistent and attempt.planned is not None
    # A link reads its store first, so a held copy cannot stand in for a damaged file.
    is_repair = entry.state is DeliveryState.REPAIRING
    if only_store_failed and can_serve_link and not attempt.is_retry and not is_repair:
        return FailureAction(hold=True, acknowledge=True, retry=retry)
    return FailureAction(hold=not attempt.can_fetch_again, retry=retry)


def _can_retry_without_holding(error: DeliveryError, attempt: Attempt) -> bool:
    content = attempt.delivery.content
    entry = attempt.lease.entry
    if attempt.is_retry and isinstance(content, UrlContent) and not attempt.can_fetch_again:
        return entry.retry_at is not None  # A command without the API's settings must not end the retries.
    if isinstance(error.__cause__, ContentMismatch):
        return attempt.can_fetch_again and entry.failure_count + 1 < MAX_MISMATCHED_DOWNLOADS
    return attempt.can_fetch_again or attempt.is_saved or isinstance(content, RetainedContent)


@dataclass(kw_only=True)
class FailureHandler:
    responses: ResponseBuilder
    stores: StoreRegistry
    holder: ContentHolder | None
    journal: Journal
    limits: Limits
    requires_app: bool

    async def handle(self, attempt: Attempt, error: DeliveryError) -> Record:
        """End the attempt. Return its record if Novo gets a 200 all the same, and otherwise raise."""
        _record_what_was_not_saved(attempt)
        action = self._decide(error, attempt)
        response = None
        try:
            if action.hold and self.holder:
                is_store_failure = error.code in STORE_ERROR_CODES
                await self.holder.hold(attempt, pin_location=action.acknowledge, is_store_failure=is_store_failure)
            if action.acknowledge and _is_planned_link_served(attempt):
                assert attempt.store is not None and attempt.planned is not None
                response = await self.responses.build(attempt, attempt.store, attempt.planned)
            else:
                action = action._replace(acknowledge=False)
            if attempt.held_tiers and attempt.lease.may_have_missed_delete:
                await _require_held_copy(attempt)
        except Exception as later_error:  # The content is bad, `after_save` raised, or the copy is gone.
            error = to_delivery_error(later_error, attempt.delivery)
            action = self._decide(error, attempt)._replace(acknowledge=False)

        if action.acknowledge:
            return await self._acknowledge(attempt, error, response)
        _record_refusal_labels(attempt, error)
        is_discarded = False
        if action.discard:
            try:
                await self._discard(attempt)
                is_discarded = all(location.key is not None for location in attempt.lease.entry.locations)
            except Exception as discard_error:
                if attempt.is_saved or attempt.lease.entry.is_held:  # A refusal would imply that nothing was kept.
                    error = to_delivery_error(discard_error)
        await self._fail(attempt, error, is_discarded=is_discarded)
        raise error from error.__cause__

    def _decide(self, error: DeliveryError, attempt: Attempt) -> FailureAction:
        return decide_failure_action(error, attempt, self.holder.fallback.config if self.holder else None)

    async def _acknowledge(self, attempt: Attempt, error: DeliveryError, response: RecordedResponse | None) -> Record:
        entry = apply_failure(attempt.lease.entry, error, self.limits, retry=True, response=response)
        entry = attempt.add_export_outcome(entry)
        row = await attempt.lease.finish(entry)
        attempt.report.record_held(error)
        if row is not None and row.answer is None:  # A custom ledger keeps the row of a newer owner.
            row = None
        return choose_response(row, entry)

    async def _fail(self, attempt: Attempt, error: DeliveryError, *, is_discarded: bool) -> None:
        entry = previous_entry = attempt.lease.entry
        retry = self._decide(error, attempt).retry  # Decided again, now that a copy may have been held or removed.
        if retry:
            entry = state.set_retry_source(entry, attempt.delivery, requires_app=self.requires_app)
        entry = apply_failure(entry, error, self.limits, retry=retry)
        if is_discarded and not entry.labels:  # No delete by label would find this row.
            entry = state.erase_name(entry)
        entry = attempt.add_export_outcome(entry)
        attempt.report.record = state.to_record(entry)
        row = await attempt.lease.finish(entry)
        if row is None and retry and not entry.is_held:  # Without a sidecar, a restart would forget the retry.
            is_journaled = await self.journal.append_anywhere(entry, attempt.artifact)
            if is_journaled:
                attempt.lease.defer_to_journal()
        if row is None and entry.is_name_erased and attempt.is_saved and attempt.store:
            with suppress(AdapterError):  # Overwrite the journal entry from before the save, which has the name.
                await self.journal.append(entry, attempt.artifact, attempt.store)
        if is_stuck(entry, self.limits) and not is_stuck(previous_entry, self.limits):
            log(logging.ERROR, "delivery_stuck", artifact_id=entry.artifact_id, code=error.code, cause=error.message)

    async def _discard(self, attempt: Attempt) -> None:
        """Remove the held copy, and every file whose key is known."""
        lease = attempt.lease
        if self.holder:
            await self.holder.unwatch(attempt)
        may_be_held = lease.entry.is_held or attempt.early_copy is not None
        if not lease.entry.files and not may_be_held:
            return
        if not await lease.renew():
            raise AdapterError("a hook refused a delivery that another attempt has taken over")
        if may_be_held and self.holder:
            await self.holder.fallback.remove(lease.entry.info.fingerprint)
            lease.entry = state.unpin_location(state.drop_held_copy(lease.entry))
        await self.stores.delete_files(lease.entry)


def is_stuck(entry: LedgerEntry, limits: Limits) -> bool:
    """Return whether a held delivery keeps failing for a reason other than its store."""
    own_failure_count = sum(error.count for error in entry.errors if error.code not in STORE_ERROR_CODES)
    return entry.is_held and own_failure_count >= limits.stuck_failure_count


async def _require_held_copy(attempt: Attempt) -> None:
    """The lease is renewed first, so that no further delete can run before the row is complete."""
    lease = attempt.lease
    await lease.renew()
    if await attempt.held_tiers[-1].get_size(attempt.artifact.id) is None:
        lease.entry = state.unpin_location(state.drop_held_copy(lease.entry))
        raise StorageUnavailable("the copy that was just held is missing")


def _is_planned_link_served(attempt: Attempt) -> bool:
    """False if the content is not held, or if an earlier attempt's sidecar has pinned another location."""
    entry = attempt.lease.entry
    if attempt.store is None or attempt.planned is None or not (entry.is_held and entry.is_location_pinned):
        return False
    return entry.target == (attempt.store.name, attempt.planned.key)


def _record_refusal_labels(attempt: Attempt, error: DeliveryError) -> None:
    if isinstance(error, Refused):
        lease = attempt.lease
        earlier_labels = lease.entry.labels or {}
        lease.entry = state.set_labels(lease.entry, earlier_labels | error.labels)


def _record_what_was_not_saved(attempt: Attempt) -> None:
    """Record what is certain, so that a later delete need not report that something may remain."""
    lease = attempt.lease
    # No adapter may publish part of a file, so one that never got the last byte has saved nothing.
    if attempt.unkeyed_location and not attempt.is_saved and not calls.was_fully_read(attempt.artifact):
        lease.entry = state.remove_location(lease.entry, attempt.unkeyed_location)
