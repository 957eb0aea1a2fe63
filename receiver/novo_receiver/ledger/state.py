"""A delivery's states, and the pure transitions between them. No other code changes a record.

`docs/architecture.md` has the diagram. Each transition takes a `LedgerEntry` and returns a new one, or raises
`InvalidTransition`. `to_record` derives the public `status` and the stored format from an entry.
"""

import dataclasses
import re
import time
from collections.abc import Collection, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from novo_adapters import Origin
from novo_adapters._support.unique import generate_unique_id
from novo_receiver.ledger.record import (
    BACKGROUND_OWNER_PREFIX,
    NOT_RECORDED,
    Envelope,
    PastError,
    Record,
    Status,
    decode_envelope,
    encode_envelope,
)
from novo_receiver.protocol.delivery import Delivery, RetainedContent, UrlContent, contains_url

LEASE_SECONDS = 10
"""Not in `Limits`, because all workers and custom ledgers must agree on it."""

INTERRUPTED = "interrupted"
"""The code of `novo_error` for an attempt whose worker died."""

FILE_DAMAGED = "file_damaged"
"""The error code of a file that failed verification."""

MAX_ERRORS = 5
MAX_MESSAGE_LENGTH = 1000


class DeliveryState(Enum):
    RECEIVING = auto()
    """The first attempt is running."""
    RETRYING = auto()
    """A later attempt is running."""
    STORED = auto()
    HELD_ACKNOWLEDGED = auto()
    """Novo got a 200, and its link serves the copy in the fallback store."""
    HELD_UNACKNOWLEDGED = auto()
    """Novo got an error, and the fallback store has a copy."""
    SCHEDULED = auto()
    """Novo got an error. A retry will download the content again, or reuse the saved file."""
    FAILED = auto()
    """Novo got an error, and no retry is scheduled."""
    DAMAGED = auto()
    """Novo got a 200, but its link no longer serves the right bytes."""
    REPAIRING = auto()
    """An attempt is replacing a damaged file."""
    DELETING = auto()
    """A delete has begun. When it ends, the row is removed and only a tombstone remains."""


ATTEMPT_STATES = (DeliveryState.RECEIVING, DeliveryState.RETRYING, DeliveryState.REPAIRING)
UNFINISHED_STATES = frozenset(DeliveryState) - {DeliveryState.STORED}
_LEASABLE_STATES = (*ATTEMPT_STATES, DeliveryState.DELETING)


class InvalidTransition(Exception):
    """A programming error: the entry's state does not allow the transition."""


class Location(NamedTuple):
    store: str
    key: str | None
    """None if a custom adapter has not returned it yet."""


class DeliveryInfo(msgspec.Struct, frozen=True, gc=False):
    """The fields that describe a delivery, whatever its state. `Record` documents them."""

    key: str
    fingerprint: str
    handler_id: str
    request_id: str
    run_id: str
    thread_id: str | None
    agent_id: str | None
    tool_name: str | None
    content_kind: str
    filename: str
    name: str
    media_type: str
    size: int
    sha256: str
    received_at: float


class RecordedResponse(NamedTuple):
    artifact_id: str
    body: str


class LedgerEntry(msgspec.Struct, frozen=True, kw_only=True):
    """A record, decoded."""

    state: DeliveryState
    owner: str
    """The token of the operation that last wrote the row."""
    info: DeliveryInfo
    artifact_id: str
    """The id in `response`, or the fingerprint until there is one."""
    labels: dict[str, str] | None = None
    """None while unknown: `before_save` has not returned, or the row comes from release 0.1 or a rebuild."""
    response_fields: str | None = None
    """The `url`, `ref` and `metadata` that `before_save` returned, as JSON. Kept until `response` includes them."""
    target: Location | None = None
    """Where the file is, or where the latest attempt was to save it."""
    locations: tuple[Location, ...] = ()
    """Every location that has, or may have, a file. A delete removes them all."""
    is_location_pinned: bool = False
    """Novo may have a link to `target` that the fallback store serves, so no attempt may choose another."""
    is_held: bool = False
    held_in: str | None = None
    """Names the tier that has the held copy, unless every worker of this ledger can reach that tier."""
    response: str | None = None
    """The body of the 200 that Novo was given."""
    error: tuple[str, str] | None = None
    """The code and message of the failure that ended the latest operation."""
    errors: tuple[PastError, ...] = ()
    failure_count: int = 0
    retry_at: float | None = None
    origin: Origin | None = None
    """Kept while the hooks and the adapter may have to run again."""
    novo_artifact_id: str | None = None
    requires_app: bool = False
    """The receiver had stores or hooks in code, which a command without `--app` lacks."""
    required_settings: tuple[str, ...] = ()
    """The receiver's settings that decide labels or the URL, and that a command's environment may lack."""
    is_rebuilt: bool = False
    """The row was created from its file, so the outcome of the export is unknown."""
    earlier_novo_error: PastError | None = None
    """Preserves `novo_error` while background operations replace `error`."""
    is_response_undelivered: bool = False
    """Novo had disconnected before the response, or the attempt left only a held copy that it never acknowledged."""
    duration_ms: int | None = None
    """From the start of Novo's request to its response. Background operations do not change it."""
    updated_at: float = 0
    deployment_ids: tuple[str, ...] = ()
    """Who wrote the journal entry or sidecar that this was decoded from."""

    @property
    def is_leased(self) -> bool:
        if self.state is DeliveryState.DELETING:
            return self.error is None
        return self.state in ATTEMPT_STATES

    @property
    def is_lease_expired(self) -> bool:
        # In either direction: after the clock is set back, the last renewal is in the future.
        return self.is_leased and abs(time.time() - self.updated_at) > LEASE_SECONDS

    @property
    def has_live_lease(self) -> bool:
        return self.is_leased and not self.is_lease_expired

    @property
    def has_background_owner(self) -> bool:
        return self.owner.startswith(BACKGROUND_OWNER_PREFIX)

    @property
    def can_replay_response(self) -> bool:
        """Whether a duplicate may get the recorded response."""
        if self.state is DeliveryState.RETRYING:
            return self.response is not None  # Without an intact held copy, the state would be REPAIRING.
        return self.state in (DeliveryState.STORED, DeliveryState.HELD_ACKNOWLEDGED)

    @property
    def is_arriving(self) -> bool:
        """Whether its first attempt is running normally."""
        return self.state is DeliveryState.RECEIVING and not self.is_lease_expired

    @property
    def is_name_erased(self) -> bool:
        return not self.info.filename

    @property
    def has_retry_source(self) -> bool:
        """Whether a retry could find the content anywhere."""
        return self.state is not DeliveryState.FAILED or self.origin is not None

    @property
    def files(self) -> list[tuple[str, str]]:
        """The `locations` whose keys are known."""
        return [(store, key) for store, key in self.locations if key is not None]

    @property
    def status(self) -> Status:
        if self.is_leased:
            return "working"
        if self.state is DeliveryState.STORED:
            return "stored"
        if self.state is DeliveryState.HELD_ACKNOWLEDGED:
            return "held"
        return "failed"

    @property
    def novo_error(self) -> PastError | None:
        """The error that Novo got, if it got one. A retry may have stored the file since."""
        if self.has_background_owner:
            return self.earlier_novo_error
        if self.status == "failed":
            code, message = self.error or (NOT_RECORDED, "")
            return PastError(code, message, self.updated_at)
        if self.is_lease_expired and self.response is None:
            return PastError(INTERRUPTED, "the worker stopped before it had responded", self.updated_at)
        return None


def generate_background_owner() -> str:
    return BACKGROUND_OWNER_PREFIX + generate_unique_id()


# Transitions between states


def receive(delivery: Delivery, owner: str, now: float) -> LedgerEntry:
    origin = delivery.origin
    info = DeliveryInfo(
        key=delivery.key,
        fingerprint=delivery.artifact_id,
        handler_id=delivery.handler_id,
        request_id=delivery.request_id,
        run_id=origin.run_id,
        thread_id=origin.thread_id,
        agent_id=origin.agent_id,
        tool_name=origin.tool_name,
        content_kind=delivery.content.kind,
        filename=delivery.filename,
        name=delivery.name,
        media_type=delivery.media_type,
        size=delivery.size,
        sha256=delivery.sha256,
        received_at=now,
    )
    return LedgerEntry(
        state=DeliveryState.RECEIVING, owner=owner, info=info, artifact_id=delivery.artifact_id, updated_at=now
    )


def resume(entry: LedgerEntry, owner: str) -> LedgerEntry:
    """Begin another attempt, or continue a delete. The ledger refuses this while another lease is live."""
    _require_state(entry, UNFINISHED_STATES)
    leased = _change_owner(entry, owner)
    if entry.state is DeliveryState.DELETING:
        return leased
    return _enter_attempt_state(leased)


def complete(entry: LedgerEntry, response: RecordedResponse | None) -> LedgerEntry:
    """The file is in its store. `response` may be None if Novo already has one."""
    _require_state(entry, ATTEMPT_STATES)
    if response is None and entry.response is None:
        raise InvalidTransition("a stored delivery requires a response")
    return replace(
        _keep_first_response(entry, response),
        state=DeliveryState.STORED,
        is_held=False,
        held_in=None,
        is_location_pinned=False,
        failure_count=0,
        retry_at=None,
        origin=None,
        requires_app=False,
        required_settings=(),
    )


def fail(
    entry: LedgerEntry, error: PastError, retry_at: float | None, response: RecordedResponse | None = None
) -> LedgerEntry:
    """End an attempt or a delete with an error. Pass `response` if Novo gets a 200 for the held copy."""
    _require_state(entry, _LEASABLE_STATES)
    if response is not None and not (entry.is_held and entry.is_location_pinned):
        raise InvalidTransition("a response requires a held copy and a pinned location")
    message = to_storable_text(error.message[:MAX_MESSAGE_LENGTH].replace("\0", ""))
    failed = replace(
        _keep_first_response(entry, response),
        error=(error.code, message),
        errors=_append_error(entry.errors, replace(error, message=message)),
        failure_count=entry.failure_count + 1,
        retry_at=retry_at,
    )
    if entry.state is DeliveryState.DELETING:
        return failed
    return _enter_idle_state(failed)


def set_export_outcome(entry: LedgerEntry, duration_ms: int, *, is_response_undelivered: bool) -> LedgerEntry:
    """Record how a request from Novo ended. This replaces the outcome of any earlier request."""
    return replace(
        entry, duration_ms=duration_ms, is_response_undelivered=is_response_undelivered, earlier_novo_error=None
    )


def erase_name(entry: LedgerEntry) -> LedgerEntry:
    """The delivery was refused, and certainly has no file. Only a redelivery can name it again, so no retry may run."""
    _require_state(entry, {DeliveryState.FAILED})
    names = [*(key for _, key in entry.files), entry.info.name, entry.info.filename]
    alternatives = "|".join(re.escape(name) for name in names if name)
    name_pattern = re.compile(rf"(?<!\w)(?:{alternatives})(?!\w)")

    def erase_from_error(error: PastError) -> PastError:
        # A store's message may have the key in any encoding, so only a refusal's reason is kept.
        message = name_pattern.sub("…", error.message) if error.code == "refused" else ""
        return replace(error, message=message)

    errors = tuple(map(erase_from_error, entry.errors))
    return replace(
        entry,
        info=replace(entry.info, filename="", name=""),
        target=None,
        locations=(),
        response_fields=None,
        origin=None,
        novo_artifact_id=None,
        error=(errors[-1].code, errors[-1].message),
        errors=errors,
        earlier_novo_error=entry.earlier_novo_error and erase_from_error(entry.earlier_novo_error),
    )


def restore_name(entry: LedgerEntry, source: DeliveryInfo) -> LedgerEntry:
    """Undo `erase_name`, from a redelivery or from its held copy."""
    _require_state(entry, _LEASABLE_STATES)
    if not entry.is_name_erased:
        return entry
    return replace(entry, info=replace(entry.info, filename=source.filename, name=source.name))


def mark_damaged(entry: LedgerEntry, owner: str, error: PastError) -> LedgerEntry:
    """The stored file is missing or has changed."""
    _require_state(entry, {DeliveryState.STORED})
    repairing = _enter_attempt_state(_change_owner(entry, owner))
    return fail(repairing, error, retry_at=None)


def mark_repaired(entry: LedgerEntry, owner: str) -> LedgerEntry:
    """The damaged file has been restored by other means."""
    _require_state(entry, {DeliveryState.DAMAGED})
    return complete(resume(entry, owner), None)


def begin_deletion(entry: LedgerEntry, owner: str) -> LedgerEntry:
    return replace(
        _change_owner(entry, owner),
        state=DeliveryState.DELETING,
        response=None,
        response_fields=None,
        is_location_pinned=False,
    )


def hold(entry: LedgerEntry, sidecar: LedgerEntry, now: float) -> LedgerEntry:
    """The fallback store has a copy of the content, which `sidecar` describes."""
    _require_state(entry, ATTEMPT_STATES)
    held = replace(
        restore_name(entry, sidecar.info),
        is_held=True,
        held_in=sidecar.held_in,
        origin=sidecar.origin,
        requires_app=sidecar.requires_app,
        required_settings=_unite_settings(entry.required_settings, sidecar.required_settings),
        retry_at=entry.retry_at or now,  # The index of held rows covers only those with a `retry_at`.
    )
    # A link reads its store first, so a held copy cannot stand in for a damaged file.
    if sidecar.is_location_pinned and sidecar.target and entry.state is not DeliveryState.REPAIRING:
        held = replace(assign_location(held, sidecar.target), is_location_pinned=True, labels=sidecar.labels)
        held = set_response_fields(held, sidecar.response_fields)
    return held


def drop_held_copy(entry: LedgerEntry) -> LedgerEntry:
    """The held copy has been removed, or was found to be missing or corrupt."""
    _require_state(entry, _LEASABLE_STATES)
    dropped = replace(entry, is_held=False, held_in=None)
    if entry.response is None:
        return dropped
    return replace(dropped, state=DeliveryState.REPAIRING, is_location_pinned=False)


# Transitions for records that the ledger missed


def create_sidecar(entry: LedgerEntry, *, pin_location: bool) -> LedgerEntry:
    """Describe a held copy, so that it can be served and stored even if the ledger is lost."""
    _require_state(entry, ATTEMPT_STATES)
    return replace(entry, is_held=True, is_location_pinned=pin_location)


def set_held_in(sidecar: LedgerEntry, held_in: str | None) -> LedgerEntry:
    return replace(sidecar, held_in=held_in)


def recover_from_sidecar(sidecar: LedgerEntry, retry_at: float) -> LedgerEntry:
    _require_state(sidecar, ATTEMPT_STATES)
    recovered = replace(sidecar, retry_at=retry_at)
    may_be_acknowledged = sidecar.is_location_pinned or sidecar.response is not None
    if not may_be_acknowledged:
        recovered = replace(recovered, is_response_undelivered=True)
    return _enter_idle_state(recovered)


def limit_retry_time(entry: LedgerEntry, latest: float) -> LedgerEntry:
    if entry.retry_at is None or entry.retry_at <= latest:
        return entry
    return replace(entry, retry_at=latest)


def begin_import(entry: LedgerEntry) -> tuple[LedgerEntry, LedgerEntry]:
    """Return the entry to insert under a lease, and the entry to commit once its source is confirmed.

    Both have a new owner token, so that two workers which import one record cannot roll back each other's row.
    """
    owner = generate_background_owner() if entry.has_background_owner else generate_unique_id()
    committed = replace(entry, owner=owner)
    leased = replace(committed, error=None, is_held=False)
    if entry.state is not DeliveryState.DELETING:
        leased = _enter_attempt_state(leased)
    return leased, committed


def merge(current: LedgerEntry, imported: LedgerEntry, now: float) -> LedgerEntry | None:
    """Combine a row with a record of the same delivery. Return None if the record adds nothing."""
    if current.state is DeliveryState.DELETING or imported.is_rebuilt:
        return None
    if current.state is DeliveryState.STORED:
        return _merge_export_outcome(current, imported)
    is_of_current_attempt = current.is_leased and not imported.is_leased and imported.owner == current.owner
    # The sidecar of an early copy has no outcome, and must not end an attempt that is still running.
    has_outcome = imported.error is not None or imported.state is DeliveryState.STORED
    is_outcome_of_current_attempt = is_of_current_attempt and (has_outcome or current.is_lease_expired)
    is_first_response = current.response is None and imported.can_replay_response
    if is_outcome_of_current_attempt and imported.is_name_erased:  # That attempt has removed the row's files.
        return imported
    if is_outcome_of_current_attempt or is_first_response:
        return replace(imported, locations=_join_locations(current.locations, imported.locations))
    if imported.is_held and not current.is_held:
        held = hold(resume(current, generate_background_owner()), imported, now)
        return _enter_idle_state(replace(held, error=current.error, retry_at=now))
    return None


def _merge_export_outcome(stored: LedgerEntry, imported: LedgerEntry) -> LedgerEntry | None:
    """A retry took over an attempt as interrupted, but that attempt had responded during a ledger outage."""
    is_outcome_missing = stored.has_background_owner and stored.duration_ms is None
    if not is_outcome_missing or imported.response is None or imported.duration_ms is None:
        return None
    if not set(imported.files) <= set(stored.files):  # The record needs a row of its own.
        return None
    return set_export_outcome(stored, imported.duration_ms, is_response_undelivered=imported.is_response_undelivered)


def with_ledger_key(entry: LedgerEntry, key: str) -> LedgerEntry:
    """For a record whose own key belongs to another artifact, or to another copy of this one."""
    return replace(entry, info=replace(entry.info, key=key))


def reduce_to_files(entry: LedgerEntry) -> LedgerEntry:
    """For a superseded record that is kept only so that a delete finds its files."""
    if entry.state is DeliveryState.STORED or entry.is_location_pinned:  # Novo may have a link to its file.
        return entry
    return replace(entry, state=DeliveryState.FAILED, response=None, is_held=False, retry_at=None)


def rebuild(entry: LedgerEntry, response: RecordedResponse) -> LedgerEntry:
    """Complete an entry that was created from a stored file."""
    return replace(complete(entry, response), is_rebuilt=True)


# Updates during an attempt


def set_content_info(entry: LedgerEntry, name: str, size: int, sha256: str) -> LedgerEntry:
    _require_state(entry, ATTEMPT_STATES)
    return replace(entry, info=replace(entry.info, name=name, size=size, sha256=sha256))


def set_labels(entry: LedgerEntry, labels: Mapping[str, str]) -> LedgerEntry:
    """Labels are final once Novo has a response."""
    _require_state(entry, ATTEMPT_STATES)
    if entry.response is not None:
        return entry
    return replace(entry, labels={to_storable_text(name): to_storable_text(value) for name, value in labels.items()})


def set_response_fields(entry: LedgerEntry, response_fields: str | None) -> LedgerEntry:
    """They have no effect once Novo has a response."""
    _require_state(entry, ATTEMPT_STATES)
    if entry.response is not None:
        return entry
    return replace(entry, response_fields=response_fields)


def require_settings(entry: LedgerEntry, names: tuple[str, ...]) -> LedgerEntry:
    _require_state(entry, ATTEMPT_STATES)
    if names == entry.required_settings:
        return entry
    return replace(entry, required_settings=_unite_settings(entry.required_settings, names))


def _unite_settings(names: tuple[str, ...], other_names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted({*names, *other_names}))


def set_retry_source(entry: LedgerEntry, delivery: Delivery, *, requires_app: bool) -> LedgerEntry:
    """Keep what a later attempt needs from the delivery, except URLs, which may be signed."""
    _require_state(entry, ATTEMPT_STATES)
    extra = {name: value for name, value in delivery.origin.extra.items() if not contains_url(value)}
    origin = dataclasses.replace(delivery.origin, extra=extra)
    novo_artifact_id = entry.novo_artifact_id
    if isinstance(delivery.content, UrlContent):
        novo_artifact_id = delivery.content.novo_artifact_id
    return replace(entry, origin=origin, novo_artifact_id=novo_artifact_id, requires_app=requires_app)


def assign_location(entry: LedgerEntry, location: Location) -> LedgerEntry:
    """Set where the file is to be saved. A key that is already known for that store is kept."""
    _require_state(entry, ATTEMPT_STATES)
    if location.key is None and entry.target and entry.target.store == location.store:
        location = entry.target
    return replace(entry, target=location, locations=_join_locations(entry.locations, [location]))


def unpin_location(entry: LedgerEntry) -> LedgerEntry:
    """The delivery was refused, so Novo has no link to it."""
    _require_state(entry, ATTEMPT_STATES)
    return replace(entry, is_location_pinned=False)


def remove_location(entry: LedgerEntry, location: Location) -> LedgerEntry:
    """Record that `location` certainly has no file."""
    _require_state(entry, ATTEMPT_STATES)
    return replace(entry, locations=tuple(other for other in entry.locations if other != location))


# Conversions


def to_record(entry: LedgerEntry) -> Record:
    info = entry.info
    earlier_files = []
    stores_with_unknown_key = []
    for location in entry.locations:
        if location.key is None:
            stores_with_unknown_key.append(location.store)
        elif location != entry.target:
            earlier_files.append((location.store, location.key))
    envelope = Envelope(
        name=None if info.name == info.filename else info.name,
        novo_artifact_id=entry.novo_artifact_id,
        origin=entry.origin,
        requires_app=entry.requires_app,
        labels=entry.labels,
        earlier_files=tuple(earlier_files),
        stores_with_unknown_key=tuple(stores_with_unknown_key),
        is_held=entry.is_held,
        is_location_pinned=entry.is_location_pinned,
        is_deleting=entry.state is DeliveryState.DELETING,
        retry_at=entry.retry_at,
        errors=entry.errors,
        failure_count=entry.failure_count,
        is_rebuilt=entry.is_rebuilt,
        novo_error=entry.earlier_novo_error,
        held_in=entry.held_in,
        is_response_undelivered=entry.is_response_undelivered,
        duration_ms=entry.duration_ms,
        response_fields=entry.response_fields,
        required_settings=entry.required_settings,
    )
    store, storage_key = entry.target or (None, None)
    error_code, error_message = entry.error or (None, None)
    return Record(
        key=info.key,
        fingerprint=info.fingerprint,
        artifact_id=entry.artifact_id,
        status=entry.status,
        owner=entry.owner,
        handler_id=info.handler_id,
        request_id=info.request_id,
        run_id=info.run_id,
        thread_id=info.thread_id,
        agent_id=info.agent_id,
        tool_name=info.tool_name,
        content_kind=info.content_kind,
        filename=info.filename,
        media_type=info.media_type,
        size=info.size,
        sha256=info.sha256,
        store=store,
        storage_key=storage_key,
        answer=entry.response,
        error_code=error_code,
        error_message=error_message,
        envelope=encode_envelope(envelope),
        received_at=info.received_at,
        updated_at=entry.updated_at,
    )


def from_record(record: Record) -> LedgerEntry:
    envelope = decode_envelope(record.envelope)
    info = DeliveryInfo(
        key=record.key,
        fingerprint=record.fingerprint,
        handler_id=record.handler_id,
        request_id=record.request_id,
        run_id=record.run_id,
        thread_id=record.thread_id,
        agent_id=record.agent_id,
        tool_name=record.tool_name,
        content_kind=record.content_kind,
        filename=record.filename,
        name=envelope.name or record.filename,
        media_type=record.media_type,
        size=record.size,
        sha256=record.sha256,
        received_at=record.received_at,
    )
    error = None
    if record.error_code is not None or (record.status == "failed" and envelope.is_deleting):
        error = (record.error_code or NOT_RECORDED, record.error_message or "")
    entry = LedgerEntry(
        state=DeliveryState.STORED,
        owner=record.owner,
        info=info,
        artifact_id=record.artifact_id,
        labels=envelope.labels,
        target=None if record.store is None else Location(record.store, record.storage_key),
        locations=decode_locations(record.store, record.storage_key, envelope),
        is_location_pinned=envelope.is_location_pinned,
        is_held=envelope.is_held,
        held_in=envelope.held_in,
        response=record.answer,
        error=error,
        errors=envelope.errors,
        failure_count=envelope.failure_count,
        retry_at=envelope.retry_at,
        origin=envelope.origin,
        novo_artifact_id=envelope.novo_artifact_id,
        requires_app=envelope.requires_app,
        is_rebuilt=envelope.is_rebuilt,
        earlier_novo_error=envelope.novo_error,
        is_response_undelivered=envelope.is_response_undelivered,
        duration_ms=envelope.duration_ms,
        response_fields=envelope.response_fields,
        required_settings=envelope.required_settings,
        updated_at=record.updated_at,
    )
    if envelope.is_deleting:
        return replace(entry, state=DeliveryState.DELETING)
    if record.status == "working":
        return _enter_attempt_state(entry)
    if record.status == "failed":
        return _enter_idle_state(replace(entry, is_location_pinned=entry.is_location_pinned and not record.answer))
    if record.status == "held":
        return replace(entry, state=DeliveryState.HELD_ACKNOWLEDGED)
    return entry


class _DeploymentTag(msgspec.Struct):
    deployment: tuple[str, ...] = ()


def encode_entry(entry: LedgerEntry, deployment_ids: Iterable[str]) -> bytes:
    """Return the content of a journal entry or a sidecar."""
    fields = msgspec.structs.asdict(to_record(entry))
    return msgspec.json.encode(fields | {"deployment": sorted(deployment_ids)})


def decode_entry(data: bytes) -> LedgerEntry:
    """Raises `ValueError` if `data` is corrupt."""
    entry = from_record(msgspec.json.decode(data, type=Record))
    return replace(entry, deployment_ids=msgspec.json.decode(data, type=_DeploymentTag).deployment)


def decode_locations(store: str | None, storage_key: str | None, envelope: Envelope) -> tuple[Location, ...]:
    locations = [Location(*file) for file in envelope.earlier_files]
    locations += [Location(name, None) for name in envelope.stores_with_unknown_key]
    if store is not None and storage_key is not None:
        locations.append(Location(store, storage_key))
    return _join_locations(locations, [])


def to_delivery(entry: LedgerEntry, content: UrlContent | RetainedContent) -> Delivery:
    """Recreate the delivery, with its content from another source."""
    info = entry.info
    origin = entry.origin or Origin(
        run_id=info.run_id, thread_id=info.thread_id, agent_id=info.agent_id, tool_name=info.tool_name
    )
    return Delivery(
        key=info.key,
        artifact_id=info.fingerprint,
        handler_id=info.handler_id,
        request_id=info.request_id,
        origin=origin,
        filename=info.filename,
        name=info.name,
        media_type=info.media_type,
        size=info.size,
        sha256=info.sha256,
        content=content,
    )


def lists_files(row: Record, entry: LedgerEntry) -> bool:
    return set(entry.files) <= set(from_record(row).files)


def may_replace(row: Record, record: Record) -> bool:
    """Whether a write of `record` replaces `row` without a takeover. `sql.py` has the same rule in SQL."""
    if row.fingerprint != record.fingerprint:
        return False
    if row.owner == record.owner and row.status == "working":
        return True
    is_first_response = row.answer is None and record.status in ("stored", "held")
    return is_first_response and not decode_envelope(row.envelope).is_deleting


def to_storable_text(value: object) -> str:
    """Return `str(value)` with unpaired surrogates replaced, since they have no UTF-8 encoding."""
    return str(value).encode(errors="replace").decode()


def _require_state(entry: LedgerEntry, allowed_states: Collection[DeliveryState]) -> None:
    if entry.state not in allowed_states:
        raise InvalidTransition(f"{entry.info.fingerprint} is in the state {entry.state.name}")


def _change_owner(entry: LedgerEntry, owner: str) -> LedgerEntry:
    if owner.startswith(BACKGROUND_OWNER_PREFIX):
        return replace(entry, owner=owner, error=None, earlier_novo_error=entry.novo_error)
    return replace(entry, owner=owner, error=None, earlier_novo_error=None, duration_ms=None)


def _keep_first_response(entry: LedgerEntry, response: RecordedResponse | None) -> LedgerEntry:
    if response is None or entry.response is not None:
        return entry
    return replace(entry, artifact_id=response.artifact_id, response=response.body, response_fields=None)


def _enter_attempt_state(entry: LedgerEntry) -> LedgerEntry:
    if entry.response is not None:
        state = DeliveryState.RETRYING if _is_served_from_fallback(entry) else DeliveryState.REPAIRING
    elif entry.errors or entry.has_background_owner:
        state = DeliveryState.RETRYING
    else:
        state = DeliveryState.RECEIVING
    return replace(entry, state=state)


def _enter_idle_state(entry: LedgerEntry) -> LedgerEntry:
    if entry.response is not None:
        state = DeliveryState.HELD_ACKNOWLEDGED if _is_served_from_fallback(entry) else DeliveryState.DAMAGED
    elif entry.is_held:
        state = DeliveryState.HELD_UNACKNOWLEDGED
    elif entry.retry_at is not None:
        state = DeliveryState.SCHEDULED
    else:
        state = DeliveryState.FAILED
    return replace(entry, state=state)


def _is_served_from_fallback(entry: LedgerEntry) -> bool:
    return entry.is_held and entry.is_location_pinned


def _join_locations(first: Iterable[Location], second: Iterable[Location]) -> tuple[Location, ...]:
    return tuple(dict.fromkeys([*first, *second]))


def _append_error(errors: tuple[PastError, ...], error: PastError) -> tuple[PastError, ...]:
    """Keep the first error and the latest `MAX_ERRORS - 1`."""
    if errors and (errors[-1].code, errors[-1].message) == (error.code, error.message):
        repeated = replace(errors[-1], count=errors[-1].count + 1)
        return (*errors[:-1], repeated)
    if len(errors) >= MAX_ERRORS:
        return (errors[0], *errors[2:], error)
    return (*errors, error)
