"""What the guarantees require of one artifact, given the operations so far.

Every exemption here is one that docs/guarantees.md, docs/deleting.md, docs/ledger.md or docs/backup.md states.
"""

from dataclasses import dataclass

from novo_receiver.ledger.record import BACKGROUND_OWNER_PREFIX
from tests.simulation.deployment import LEASE_TIMEOUT, Artifact

CHECKPOINT_TIMEOUT = 7  # One checkpoint interval and one checkpoint delay, rounded up.


@dataclass(eq=False)
class Operation:
    """An operation in progress, and what has overlapped it."""

    name: str
    started_at: float
    was_known_damaged: bool
    was_required: bool
    was_deleted: bool
    overlaps_delivery: bool = False
    overlaps_delete: bool = False
    overlaps_tampering: bool = False
    overlaps_restore: bool = False
    may_miss_rollback: bool = False
    was_held_without_row: bool = False
    has_succeeded: bool = False


@dataclass(frozen=True)
class ArtifactBackup:
    """What a backup of the ledger has of one artifact."""

    has_tombstone: bool
    may_have_tombstone: bool
    is_delete_incomplete: bool
    is_deleted: bool
    delete_count: int


class RollbackModel:
    """Whether a delete must notice that the ledger was restored.

    It need not if the restore undid only deliveries whose worker was killed before its checkpoint, or has not yet
    had `CHECKPOINT_TIMEOUT` seconds without a fault in which to record it.
    """

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.may_be_undetected = False
        self._backup_files = None
        self._stored_files = set()
        self._has_checkpoint = False
        """A checkpoint is newer than the backup."""
        self._pending_since = None
        """When a worker could begin to record a checkpoint, if one is due."""
        self._was_worker_killed = False

    def record_backup(self, records):
        self._backup_files = {(record.run_id, record.storage_key) for record in records}
        self._has_checkpoint = False
        self._pending_since = None

    def record_step(self, records):
        now = self._scheduler.clock.now
        stored_files = {(record.run_id, record.storage_key) for record in records if record.status == "stored"}
        new_files = stored_files - self._stored_files
        self._stored_files = stored_files
        if self._backup_files is not None and new_files - self._backup_files:
            self._pending_since = now
        if self._was_worker_killed:
            self._was_worker_killed = False
            self._pending_since = None
        if self._pending_since is None:
            return
        if self._scheduler.fault_modes or self._scheduler.list_paused_calls():
            self._pending_since = now
        last_fault_at = max(self._pending_since, self._scheduler.last_fault_at)
        if now - last_fault_at > CHECKPOINT_TIMEOUT:
            self.record_clean_stop()

    def record_kill(self):
        self._was_worker_killed = True

    def record_clean_stop(self):
        """Every worker has recorded the checkpoint that was due."""
        if self._pending_since is not None:
            self._pending_since = None
            self._has_checkpoint = True
            self.may_be_undetected = False

    def record_restore(self, records, *, has_unlisted_files):
        self.may_be_undetected = has_unlisted_files and not self._has_checkpoint
        self._stored_files = {(record.run_id, record.storage_key) for record in records}
        if not has_unlisted_files:
            self._pending_since = None


class ArtifactModel:
    def __init__(self, artifact: Artifact, scheduler, deployment):
        self.artifact = artifact
        self._scheduler = scheduler
        self._deployment = deployment
        self._operations = []
        self.was_sent = False
        self.has_rival = False
        """Another artifact was sent with the same request id, so a delivery may get 409."""
        self.url = None
        self.response_body = None
        """What every duplicate must get, or None if a hook may run again."""
        self.is_acknowledged = False
        """It got a 200, and no delete has started since."""
        self.is_owed = False
        """It got a 5xx or no response, and its content was verified, so it must be stored later."""
        self.is_deleted = False
        """A delete succeeded, and no delivery has started since."""
        self.is_delete_incomplete = False
        self.may_have_tombstone = False
        """A delete has started, on a ledger that keeps tombstones."""
        self.has_tombstone = False
        """Such a delete has removed the artifact, so nothing may store it again."""
        self.is_tampered = False
        """The simulation corrupted or removed a copy, and the receiver has not replaced it."""
        self.is_known_damaged = False
        self.may_have_restored_row = False
        """A restore has undone a delete's changes to the ledger, and no later delete has succeeded."""
        self._delete_count = 0
        self._has_row = False

    @property
    def is_required(self):
        return self.is_acknowledged and not self.is_tampered

    def list_copies(self):
        return [file for file in self._deployment.list_files(self.artifact) if file.is_copy]

    def list_intact_locations(self):
        return [file.location for file in self.list_copies() if file.data == self.artifact.content]

    def begin_operation(self, name):
        operation = Operation(name, self._scheduler.clock.now, self.is_known_damaged, self.is_required, self.is_deleted)
        operation.overlaps_tampering = any(file.data != self.artifact.content for file in self.list_copies())
        operation.was_held_without_row = not self._has_row and "store" not in self.list_intact_locations()
        for other in self._operations:
            _record_overlap(operation, other)
            _record_overlap(other, operation)
        self._operations.append(operation)
        if name == "deliver":
            self.was_sent = True
            self.is_deleted = False  # Without the ledger or a tombstone, a new delivery stores the artifact again.
        if name == "delete":
            self._delete_count += 1
            self.is_acknowledged = False
            self.is_owed = False
            self.is_known_damaged = False
            self.is_delete_incomplete = True
            self.may_have_tombstone = self._deployment.has_tombstones
            self.response_body = None
        return operation

    def end_operation(self, operation):
        self._operations.remove(operation)
        if operation.name == "delete" and not operation.has_succeeded and not self.is_deleted:
            self.is_delete_incomplete = True
        if operation.name == "deliver" and not self.was_ledger_available(operation.started_at):
            self.response_body = None

    def was_ledger_available(self, since):
        """A worker goes on without the ledger for a short time after a failed call."""
        return self._scheduler.last_failure_at["ledger"] < since - LEASE_TIMEOUT

    def record_tampering(self):
        self.is_tampered = True
        self.is_owed = False
        for operation in self._operations:
            operation.overlaps_tampering = True
            operation.was_known_damaged = False

    def record_ledger_loss(self):
        self.response_body = None
        self.is_known_damaged = False
        self.may_have_tombstone = False
        self.has_tombstone = False
        if self.artifact.kind == "url":
            self.is_owed = False  # Only its row says how to download it again.

    def record_late_write(self):
        if self.may_have_restored_row and not self.has_tombstone:
            self.is_deleted = False  # The tombstone that would remove the file is forgotten.

    def create_backup(self):
        is_deleting = any(operation.name == "delete" for operation in self._operations)
        return ArtifactBackup(
            has_tombstone=self.has_tombstone,
            may_have_tombstone=self.may_have_tombstone,
            is_delete_incomplete=self.is_delete_incomplete,
            is_deleted=self.is_deleted and not self.may_have_restored_row,
            delete_count=-1 if is_deleting or self.is_delete_incomplete else self._delete_count,
        )

    def record_restore(self, backup, records):
        """The rows of later deletes come back, and their tombstones are forgotten. `records` are the restored rows."""
        is_deleting = any(operation.name == "delete" for operation in self._operations)
        self.record_ledger_loss()
        self.has_tombstone = backup.has_tombstone and not self.list_copies()
        self.may_have_tombstone = backup.may_have_tombstone or is_deleting
        self.is_delete_incomplete |= backup.is_delete_incomplete
        if backup.may_have_tombstone:  # That delete applies again.
            self.is_acknowledged = False
            self.is_owed = False
        if backup.delete_count != self._delete_count and not (backup.is_deleted and backup.has_tombstone):
            self.may_have_restored_row = True
        if self.may_have_restored_row and records and not self.list_intact_locations():
            self.is_tampered = True  # As for any row whose file was removed without its knowledge.
        for operation in self._operations:
            operation.overlaps_restore = True
            operation.was_known_damaged = False

    def record_response(self, operation, response):
        status = response.status_code
        expected_statuses = {200, 500, 502, 503} | ({409} if self.has_rival else set())
        if self.may_have_tombstone or self.is_delete_incomplete or operation.overlaps_delete:
            expected_statuses.add(410)
        assert status in expected_statuses, f"unexpected status: {status} {response.text}"
        was_ledger_available = self.was_ledger_available(operation.started_at)
        if status == 200:
            self._check_link_is_stable(response)
        if operation.overlaps_delete:
            return  # The delete may take effect after this delivery.
        if operation.overlaps_restore:
            was_ledger_available = False  # It may have read either version of the ledger.
        if not was_ledger_available and (self.is_delete_incomplete or self.may_have_tombstone):
            return  # The delete takes effect when the ledger is back.
        if self.has_tombstone:
            assert status == 410, f"a redelivery of a deleted artifact got {status}"
            self.is_deleted = operation.was_deleted and not operation.overlaps_delivery
        if status == 200:
            self._record_acknowledgement(operation, response, was_ledger_available)
        elif status >= 500:
            self._record_unanswered_delivery()

    def record_interruption(self, operation):
        """The operation's worker is about to be killed, after a grace period."""
        if operation.name == "deliver" and not operation.overlaps_delete and not self.has_rival:
            self._record_unanswered_delivery()

    def _record_unanswered_delivery(self):
        """Its content must be kept, whatever is down, because a local directory is the last resort."""
        if not self.is_tampered and not self.is_delete_incomplete and not self.may_have_tombstone:
            self.is_owed = True

    def record_verification(self, operation, record, problem):
        if problem is None or operation.overlaps_delete or record.status not in ("stored", "held"):
            return
        if operation.was_held_without_row and record.status == "stored":
            return  # The record is from before a delete, and its stored file is indeed missing.
        if operation.was_required and not operation.overlaps_tampering and record.status == "stored":
            raise AssertionError(f"verify reported an intact file: {problem}")
        if self.is_tampered and not self.list_intact_locations() and not operation.overlaps_delivery:
            self.is_known_damaged = True

    def record_successful_delete(self, operation, deleted_count):
        if operation.may_miss_rollback and self.list_copies():
            return
        operation.has_succeeded = True
        self.has_tombstone |= self.may_have_tombstone and deleted_count > 0 and not operation.overlaps_restore
        if operation.overlaps_delivery:
            return  # The delivery may count as the later of the two.
        ledger_failed_at = self._scheduler.last_failure_at["ledger"]
        if any(call.submitted_at <= ledger_failed_at for call in self._scheduler.list_paused_calls()):
            return  # A stalled worker that was cut off from the ledger may still write.
        self.is_deleted = True
        self.is_delete_incomplete = False
        if not operation.overlaps_restore:
            self.is_tampered = False
            self.may_have_restored_row &= not self.has_tombstone

    def check_link_response(self, operation, response):
        status = response.status_code
        if status == 200 and not operation.overlaps_tampering:
            assert response.content == self.artifact.content, f"a link served wrong bytes: {response.content}"
        if operation.was_required and not operation.overlaps_delete and not operation.overlaps_tampering:
            assert status in (200, 503), f"the link of an acknowledged file failed: {status}"

    def check_invariants(self, records):
        """Holds after every step. `records` are this artifact's rows."""
        if self._has_row and not records and not self._deployment.has_atomic_takeover:
            self.response_body = None  # A takeover has removed the row, and has not yet written it again.
        intact_locations = self.list_intact_locations()
        is_row_restored = self.may_have_restored_row and not self._has_row and not self.is_acknowledged
        if is_row_restored and not intact_locations and any(record.status == "stored" for record in records):
            self.is_tampered = True  # A worker's backlog had the row, and the restore forgot its tombstone.
        self._has_row = bool(records)
        if "store" in intact_locations:
            self.is_tampered = False
            self.is_known_damaged = False
        if self.is_required:
            assert intact_locations, "an acknowledged file has no intact copy"
        for record in records:
            assert record.status != "working" or record.retry_at is None, "retry_at is set during an attempt"
        if self.may_have_restored_row and self.artifact.kind == "url" and records:
            self.is_deleted &= not any(_may_download(record) for record in records)
        if self.is_deleted:
            self._check_no_files()
            # An import may insert a row, find its source gone and remove the row again.
            if not self._scheduler.calls:
                self._check_no_rows([record for record in records if record.status != "working"])

    def check_convergence(self, records):
        """Holds once the faults have ended and the background work is done."""
        if self.is_deleted or self.has_tombstone:
            self._check_no_files()
            self._check_no_rows(records)
        for record in records:
            is_final = record.status in ("stored", "failed") and record.retry_at is None
            assert is_final, f"a row is still unfinished: {record.status}, {record.error_code}"

        copies = self.list_copies()
        is_stored = "store" in self.list_intact_locations()
        if self.is_required or self.is_owed:
            assert is_stored, "a verified delivery was never stored"
        for file in copies:
            if file.location == "store":
                keys = [record.storage_key for record in records if record.storage_key]
                assert any(file.path.match(key) for key in keys), "a stored file has no row"
            else:
                assert file.data != self.artifact.content, "an intact copy is still held"
        if not self.is_tampered and not self.is_delete_incomplete:
            has_stored_row = any(record.status == "stored" for record in records)
            assert is_stored or not has_stored_row, "a stored row has no file"

    def _record_acknowledgement(self, operation, response, was_ledger_available):
        if operation.was_known_damaged:
            assert self.list_intact_locations(), "200 for a file that is known to be damaged"
            self.is_tampered = False
            self.is_known_damaged = False
        if was_ledger_available:
            assert self.response_body in (None, response.content), "duplicates got different responses"
            self.response_body = response.content
        self.is_acknowledged = True
        self.is_delete_incomplete = False

    def _check_link_is_stable(self, response):
        url = response.json()["url"]
        assert self.url in (None, url), "duplicates got different links"
        self.url = url

    def _check_no_files(self):
        paths = [str(file.path) for file in self._deployment.list_files(self.artifact)]
        assert not paths, f"a deleted artifact has files: {paths}"

    def _check_no_rows(self, records):
        if self.may_have_restored_row:
            return
        assert not records, f"a deleted artifact has rows: {[record.status for record in records]}"


def _may_download(record):
    """A restored row that is unfinished or damaged gets its file from Novo again."""
    return record.status != "stored" or record.owner.startswith(BACKGROUND_OWNER_PREFIX)


def _record_overlap(operation, other):
    operation.overlaps_delivery |= other.name == "deliver"
    operation.overlaps_delete |= other.name == "delete"
