"""Takes a verified delivery to its response. `run_attempt` lists the steps."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from novo_adapters import AdapterError, StorageUnavailable, Stored, calls
from novo_adapters._support.unique import generate_unique_id
from novo_adapters.names import sanitize_media_type
from novo_receiver.content import ArtifactFactory
from novo_receiver.delivery.attempt import Attempt
from novo_receiver.delivery.deduplicator import Deduplicator, SharedFailure
from novo_receiver.delivery.errors import to_delivery_error
from novo_receiver.delivery.failures import FailureHandler
from novo_receiver.delivery.holder import ContentHolder
from novo_receiver.delivery.hooks import HookRunner
from novo_receiver.delivery.responses import ResponseBuilder, choose_response
from novo_receiver.errors import DeliveryDeleted, DeliveryError
from novo_receiver.ledger import LedgerEntry, Location, Record, state
from novo_receiver.ledger.state import RecordedResponse
from novo_receiver.protocol.delivery import Delivery, RetainedContent, UrlContent
from novo_receiver.protocol.placement import encode_response_fields
from novo_receiver.reconciliation.journal import Journal
from novo_receiver.reconciliation.markers import Markers
from novo_receiver.reconciliation.reconciler import Reconciler
from novo_receiver.reconciliation.rollback import RollbackDetector
from novo_receiver.storage.client import StoreClient
from novo_receiver.storage.reader import ArtifactReader
from novo_receiver.storage.registry import NoSuchStore, StoreRegistry
from novo_receiver.telemetry.report import Report


class CorruptHeldCopy(DeliveryError):
    """The attempt read a held copy that fails verification. Its lease is still open, for another source."""


@dataclass(kw_only=True)
class DeliveryProcessor:
    deduplicator: Deduplicator
    artifacts: ArtifactFactory
    hooks: HookRunner
    stores: StoreRegistry
    holder: ContentHolder | None
    """None if there is no fallback store."""
    reader: ArtifactReader
    responses: ResponseBuilder
    failures: FailureHandler
    journal: Journal
    markers: Markers
    reconciler: Reconciler
    rollback_detector: RollbackDetector
    requires_app: bool
    required_settings: tuple[str, ...]
    """The receiver has stores or hooks in code, which a command without `--app` lacks."""

    # A request from Novo

    def find_recorded_response(self, delivery: Delivery, report: Report) -> Record | None:
        """The fast path for a duplicate: return its record, if that needs no waiting."""
        report.delivery = delivery
        report.record = self.deduplicator.find_recorded_response(delivery)
        return report.record

    async def deliver(self, delivery: Delivery, report: Report) -> Record:
        """Store or hold the artifact once and return its record, or raise `DeliveryError`."""
        report.delivery = delivery
        with report.observing():
            record = await self.deduplicator.run_once(delivery, report, partial(self._deliver, delivery, report))
        # A proxy's retry overlaps the attempt whose connection it lost, and Novo sees only the retry's response.
        has_overlapped_attempt = report.has_waited or report.outcome != "replayed"
        if has_overlapped_attempt and record.export_failed and not report.is_client_disconnected():
            record = await self.deduplicator.correct_export_outcome(record, report)
        report.record = record
        return record

    def create_attempt(self, delivery: Delivery, report: Report, *, is_retry: bool = False) -> Attempt:
        content = delivery.content
        can_fetch_again = isinstance(content, UrlContent) and self.artifacts.can_fetch_again(content)
        return Attempt(delivery, self.artifacts.create_artifact(delivery), report, can_fetch_again, is_retry)

    async def _deliver(self, delivery: Delivery, report: Report) -> Record:
        attempt = self.create_attempt(delivery, report)
        entry = self._add_download_source(delivery, state.receive(delivery, generate_unique_id(), time.time()))
        if self.required_settings:
            entry = state.require_settings(entry, self.required_settings)
        if not self.hooks.has_before_save and self.artifacts.trusts_declared_digest:
            # The location is already known, so the first write can include it. That saves a write.
            entry = self._plan_location(attempt, state.set_labels(entry, {}), self.stores.default)
        attempt.pending_entry = entry
        if self.holder:
            self.holder.watch(attempt)
        is_content_needed = True
        is_deleted = False
        try:
            record = await self._lease_and_run(attempt, entry)
            is_content_needed = record.status != "stored"
            if report.is_client_disconnected() and record.owner == entry.owner and not record.export_failed:
                # Novo disconnected during the final write.
                record = await self.deduplicator.correct_export_outcome(record, report)
            return record
        except DeliveryError as error:
            is_deleted = isinstance(error, DeliveryDeleted)
            is_rejected = error.status < 500 and error.code != "request_id_reused"  # A 409 may have its own held row.
            is_content_needed = not is_rejected or attempt.entry.is_held
            if not isinstance(error, SharedFailure):
                await self.hooks.on_failure(attempt.artifact, error)
            raise
        finally:
            if self.holder:
                await self.holder.unwatch(attempt)
                if attempt.early_copy and not attempt.can_fetch_again and not is_content_needed:
                    self.holder.release(delivery.artifact_id)
                if attempt.early_copy and is_deleted:  # The ledger was slow to report the tombstone.
                    await self.journal.discard(delivery.artifact_id)
            calls.close_artifact(attempt.artifact)

    async def _lease_and_run(self, attempt: Attempt, entry: LedgerEntry) -> Record:
        add_download_source = partial(self._add_download_source, attempt.delivery)
        lease_or_row = await self.deduplicator.acquire_lease_or_response(entry, attempt.report, add_download_source)
        attempt.report.record_step("claim")
        if isinstance(lease_or_row, Record):  # This is a duplicate, and the row has its response.
            return lease_or_row
        attempt.lease = lease_or_row
        attempt.pending_entry = None
        has_resumed_earlier_row = attempt.lease.entry is not entry
        if has_resumed_earlier_row:  # That row may have another location.
            attempt.forget_plan()
        with attempt.lease:
            return await self.run_attempt(attempt)

    def _add_download_source(self, delivery: Delivery, entry: LedgerEntry) -> LedgerEntry:
        """Record how to repeat a download before it begins, in case this worker is killed."""
        if isinstance(delivery.content, UrlContent):
            return state.set_retry_source(entry, delivery, requires_app=self.requires_app)
        return entry

    # The steps of an attempt

    async def run_attempt(self, attempt: Attempt) -> Record:
        """Return the record of a delivery that is stored or acknowledged, or raise `DeliveryError`."""
        started_at = time.monotonic()
        try:
            return await self._run_steps(attempt)
        except DeliveryDeleted:
            await self.reconciler.undo_attempt(attempt.lease)
            raise
        finally:
            if attempt.is_recorded:
                self.rollback_detector.record_attempt(attempt.entry)
            if attempt.store and attempt.store.last_write_error_at >= started_at:
                self.reconciler.watch_for_late_write(attempt.entry)
            if attempt.exit_stack:
                attempt.exit_stack.close()

    async def _run_steps(self, attempt: Attempt) -> Record:
        try:
            self._restore_media_type(attempt)
            attempt.artifact = await self.artifacts.resolve_size_and_digest(attempt.delivery, attempt.artifact)
            store = attempt.store or await self._choose_location(attempt)
            attempt.report.record_step("prepare")
            stored = await self._save(attempt, store)
            attempt.report.record_step("save")
            response = await self.responses.build(attempt, store, stored)
            attempt.report.record_step("answer")
            if attempt.lease.may_have_missed_delete:
                await self._require_saved_file(attempt, store, stored)
        except DeliveryDeleted:
            raise
        except Exception as error:
            failure = to_delivery_error(error, attempt.delivery)
            await self._require_intact_held_copy(attempt, failure)
            return await self.failures.handle(attempt, failure)
        return await self._complete(attempt, response)

    async def _choose_location(self, attempt: Attempt) -> StoreClient:
        """Call `before_save`, unless Novo may already have a link, and add its result to the entry."""
        lease = attempt.lease
        artifact = attempt.artifact
        lease.entry = state.set_content_info(lease.entry, attempt.delivery.name, artifact.size, artifact.sha256)
        target = lease.entry.target
        if target and (lease.entry.response or lease.entry.is_location_pinned):  # Novo may have a link to it.
            attempt.artifact = calls.with_key(artifact, target.key)
            _apply_labels(attempt, lease.entry.labels or {})
            store_context = await self.stores.acquire_store(target.store)
        else:
            store_context = await self._call_before_save(attempt)
        attempt.exit_stack = ExitStack()
        store = attempt.exit_stack.enter_context(store_context)
        lease.entry = self._plan_location(attempt, lease.entry, store)
        return store

    async def _call_before_save(self, attempt: Attempt) -> AbstractContextManager[StoreClient]:
        """Validate the placement, add it to the entry, and return the store that it names."""
        lease = attempt.lease
        lease.entry = state.require_settings(lease.entry, self.required_settings)  # The row may be older than they are.
        placement = await self.hooks.before_save(attempt.artifact)
        _apply_labels(attempt, placement.labels)  # First, so that a delete by label finds a file held for a bad field.
        lease.entry = state.set_response_fields(lease.entry, encode_response_fields(placement, attempt.artifact))
        try:
            return await self.stores.acquire_store(placement.store)
        except NoSuchStore as error:  # Its message lists every store, which Novo must not get.
            message = f"before_save returned an invalid `store`: there is no store named {placement.store!r:.200}"
            raise DeliveryError("internal_error", message) from error

    def _restore_media_type(self, attempt: Attempt) -> None:
        """An earlier release may have begun the row with another type, and a layout may put the type in the key."""
        recorded_type = attempt.lease.entry.info.media_type
        if recorded_type != attempt.delivery.media_type:
            attempt.delivery = replace(attempt.delivery, media_type=sanitize_media_type(recorded_type))
            attempt.artifact = self.artifacts.create_artifact(attempt.delivery)

    def _plan_location(self, attempt: Attempt, entry: LedgerEntry, store: StoreClient) -> LedgerEntry:
        """Add the file's key to the entry if it is known before the save, and otherwise only its store."""
        attempt.store = store
        unkeyed_location = Location(store.name, None)
        try:
            attempt.planned = calls.plan_save(store.adapter, attempt.artifact)
        except Exception:  # The adapter's `key` or `url` raised. The save raises it again, and writes nothing.
            return state.remove_location(state.assign_location(entry, unkeyed_location), unkeyed_location)
        if attempt.planned:
            return state.assign_location(entry, Location(store.name, attempt.planned.key))
        if unkeyed_location not in entry.locations:
            attempt.unkeyed_location = unkeyed_location
        return state.assign_location(entry, unkeyed_location)

    async def _save(self, attempt: Attempt, store: StoreClient) -> Stored:
        lease = attempt.lease
        # No file may exist before something durable lists its location, or a delete could miss it.
        if lease.has_unsaved_changes:
            await lease.renew()
        if not lease.is_recorded:
            await self.journal.append(lease.entry, attempt.artifact, store)
        await self.markers.record_write(store, attempt.artifact)
        if attempt.early_copy and self.holder:
            await self.holder.prefer_early_copy(attempt)

        await self.responses.record_privacy(attempt, store)
        with await self.artifacts.reserve_memory(attempt.artifact, store.memory):
            stored = await store.save(attempt.artifact, is_trial=attempt.is_retry)
        attempt.is_saved = True
        if stored != attempt.planned:
            entry = state.assign_location(lease.entry, Location(store.name, stored.key))
            lease.entry = state.remove_location(entry, Location(store.name, None))

        # Read the file back if a held copy is about to be removed, or if it has replaced a damaged file.
        needs_verification = lease.entry.is_held or lease.entry.response is not None
        if needs_verification and store.supports_method("read"):
            with await store.memory.reserve_for_read_back(attempt.artifact.size):
                integrity_error = await self.reader.find_integrity_error(lease.entry)
            if integrity_error:
                raise StorageUnavailable(f"the file that was just saved is {integrity_error}")
        return stored

    async def _require_saved_file(self, attempt: Attempt, store: StoreClient, stored: Stored) -> None:
        """The lease is renewed first, so that no further delete can run before the row is complete."""
        await attempt.lease.renew()
        if store.supports_method("size") and not await store.has_file(stored.key):
            attempt.is_saved = False
            raise StorageUnavailable("the file that was just saved is missing")

    async def _complete(self, attempt: Attempt, response: RecordedResponse | None) -> Record:
        report = attempt.report
        # Before a retry, a worker may have been killed while it was holding the content.
        may_be_held = attempt.lease.entry.is_held or attempt.is_retry
        entry = attempt.add_export_outcome(state.complete(attempt.lease.entry, response))
        row = await attempt.lease.finish(entry)
        is_recorded = row is not None and (row.owner == entry.owner or state.lists_files(row, entry))
        if not is_recorded and attempt.store:
            with suppress(AdapterError):  # The row or the journal entry from before the save still lists the file.
                await self.journal.append(entry, attempt.artifact, attempt.store)
        report.record_step("record")
        report.outcome = "stored" if row else "unrecorded"
        if may_be_held and self.holder and row and row.status == "stored":
            await self.holder.fallback.release(row.fingerprint)
        return choose_response(row, entry)

    async def _require_intact_held_copy(self, attempt: Attempt, error: DeliveryError) -> None:
        """Any error but an outage may be a wrapped `ContentMismatch`, so a held copy that was read is hashed."""
        entry = attempt.lease.entry
        has_read_held_copy = entry.is_held and isinstance(attempt.delivery.content, RetainedContent)
        if has_read_held_copy and error.code != "storage_unavailable":
            with suppress(AdapterError):
                if integrity_error := await self.reader.find_held_integrity_error(entry):
                    raise CorruptHeldCopy(state.FILE_DAMAGED, f"the held copy is {integrity_error}")


def _apply_labels(attempt: Attempt, labels: Mapping[str, str]) -> None:
    if labels:
        attempt.artifact = replace(attempt.artifact, labels=labels)
    attempt.lease.entry = state.set_labels(attempt.lease.entry, labels)
