"""The ledger's interface."""

import asyncio
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from novo_receiver.errors import ReceiverError
from novo_receiver.ledger.record import (
    BACKGROUND_OWNER_PREFIX,
    NOT_RECORDED,
    UNKNOWN_KIND,
    Envelope,
    Kind,
    Record,
    Status,
    decode_envelope,
)
from novo_receiver.ledger.state import LEASE_SECONDS, from_record, may_replace

PAGE_SIZE = 500
MAX_CLOCK_SKEW = LEASE_SECONDS  # Leases already need the clocks to agree this closely.
_EXACT_FIELDS = (
    "key",
    "fingerprint",
    "artifact_id",
    "novo_artifact_id",
    "request_id",
    "run_id",
    "thread_id",
    "agent_id",
    "status",
    "store",
)
USAGE_STATUSES = ("stored", "held")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True, slots=True, kw_only=True)
class Query:
    """Which records to find. Every field that is set must match."""

    key: str | None = None
    fingerprint: str | None = None
    artifact_id: str | None = None
    novo_artifact_id: str | None = None
    request_id: str | None = None
    run_id: str | None = None
    thread_id: str | None = None
    agent_id: str | None = None
    status: Status | None = None
    store: str | None = None
    since: float | None = None
    """`received_at >= since`"""
    before: tuple[float, str] | None = None
    """`(received_at, key) < before`"""
    kind: Kind | None = None
    media_type: str | None = None
    """`image/png` or `image/*`. The record's parameters and letter case are ignored."""
    name: str | None = None
    """A substring of `Record.name`, in any letter case."""
    held: bool | None = None
    waiting: bool = False
    """If true, only deliveries whose retry is scheduled or running."""
    export_failed: bool | None = None
    labels: Mapping[str, str] | None = None
    """The record has each of these."""
    unknown: Literal["origin", "labels", "outcome"] | None = None
    """The record lacks this information, so a filter on it is indeterminate."""
    limit: int = 1

    def matches(self, record: Record) -> bool:
        if any(getattr(record, name) != value for name, value in self.get_exact_fields().items()):
            return False
        if self.held is not None and record.held != self.held:
            return False
        if self.waiting and not is_waiting(record):
            return False
        if self.export_failed is not None and record.export_failed != self.export_failed:
            return False
        if self.export_failed is False and _is_unknown("outcome", record):
            return False
        if not self._matches_content(record):
            return False
        if self.labels and not self.labels.items() <= record.labels.items():
            return False
        if self.unknown and not _is_unknown(self.unknown, record):
            return False
        if self.since is not None and record.received_at < self.since:
            return False
        return self.before is None or (record.received_at, record.key) < self.before

    def _matches_content(self, record: Record) -> bool:
        if self.kind is None and self.media_type is None and self.name is None:
            return True
        if record.content_kind == UNKNOWN_KIND:  # Its name and media type are guesses.
            return False
        if self.kind is not None and record.kind != self.kind:
            return False
        if self.media_type is not None and not matches_media_type(record.media_type, self.media_type):
            return False
        return self.name is None or fold_name(self.name) in fold_name(record.name)

    def get_exact_fields(self) -> dict[str, str]:
        """Return the fields that a record must equal."""
        return {name: getattr(self, name) for name in _EXACT_FIELDS if getattr(self, name) is not None}


def fold_name(name: str) -> str:
    """Return the form in which names are compared. Neither database folds Unicode in a portable way."""
    if name.isascii() and "\0" not in name:
        return name.lower()
    folded = unicodedata.normalize("NFD", _UNSTORABLE.sub("\ufffd", name)).casefold()
    return unicodedata.normalize("NFC", folded.replace("i\u0307", "i"))  # `İ` folds to an `i` with a second dot.


def get_media_type_prefix(pattern: str) -> str:
    """Return what a matching media type starts with, in lower case, without spaces and with `;` appended."""
    return pattern.lower().removesuffix("*") if pattern.endswith("/*") else f"{pattern.lower()};"


def matches_media_type(media_type: str, pattern: str) -> bool:
    normalized = media_type.lower().replace(" ", "") + ";"
    return normalized.startswith(get_media_type_prefix(pattern))


def is_waiting(record: Record) -> bool:
    """Return whether a retry of the delivery is scheduled or running. `schema.WAITING` is this rule in SQL."""
    envelope = decode_envelope(record.envelope)
    if record.status == "stored" or envelope.is_deleting:
        return False
    is_retry_running = record.status == "working" and record.owner.startswith(BACKGROUND_OWNER_PREFIX)
    return envelope.retry_at is not None or is_retry_running


def _is_unknown(field: str, record: Record) -> bool:
    if field == "outcome":
        envelope = decode_envelope(record.envelope)
        is_unrecorded = envelope.novo_error is not None and envelope.novo_error.code == NOT_RECORDED
        return (envelope.is_rebuilt or is_unrecorded) and not record.export_failed
    if record.content_kind == UNKNOWN_KIND:
        return True
    return field == "labels" and decode_envelope(record.envelope).labels is None


def get_schedule_time(envelope: Envelope, written_at: float) -> float:
    """Return when `envelope.retry_at` was computed, by the clock of that moment."""
    if envelope.errors and envelope.errors[-1].count == 1:  # A repeated error has only its first time.
        return max(written_at, envelope.errors[-1].at)  # The ledger may have been down until the clock was corrected.
    return written_at


def _is_retry_due(record: Record, now: float) -> bool:
    if record.retry_at is None:
        return False
    scheduled_at = get_schedule_time(decode_envelope(record.envelope), record.updated_at)
    return record.retry_at <= now or scheduled_at > now + MAX_CLOCK_SKEW


class HeldTotals(NamedTuple):
    files: int
    bytes: int
    oldest: float | None
    """The earliest `received_at`."""


@dataclass
class Usage:
    """The stored and held deliveries of one group. `group` is null if they lack the value, or with no `group_by`."""

    group: str | None
    count: int
    bytes: int


def _get_group(record: Record, group_by: str | None) -> str | None:
    if group_by is None:
        return None
    if group_by.startswith("label:"):
        return record.labels.get(group_by.removeprefix("label:"))
    group: str | None = getattr(record, group_by)
    return group


class Takeover(NamedTuple):
    row: Record
    """The row as it was read."""
    record: Record
    """Its replacement."""


class Ledger(ABC):
    """Records, by key. Raise `LedgerUnavailable` in an outage, and deliveries continue without the ledger.

    Implement `put`, `find` and `delete`. The other methods are built on those three.
    """

    @abstractmethod
    async def put(self, records: Sequence[Record]) -> Sequence[Record]:
        """Write each record atomically, if the rule allows. Return their resulting rows, in any order.

        The keys are distinct and sorted, so that replicas lock rows in one order.
        Raise `ValueError`, having written nothing, if a record contains a value that you can never store.

        A new key is always written. A row that is stored, or has another fingerprint, is never replaced.
        Any other row is replaced by
        - a stored record, whoever owns it: the first response wins;
        - its owner's record, while the row is working: a renewal or a failure;
        - another owner's record, once the row has failed or its `updated_at` differs from the
          current time by 10 seconds, in either direction, since the clock may have been set back.

        Set `updated_at` on every write. Keep the row's `received_at`, and its `store` and
        `storage_key` where the record has none.
        """

    @abstractmethod
    async def find(self, query: Query) -> list[Record]:
        """Return the matching rows, by `(received_at, key)`, newest first."""

    @abstractmethod
    async def delete(self, keys: Sequence[str]) -> None:
        """Remove these rows, where they exist."""

    # Reads

    async def get(self, key: str) -> Record | None:
        rows = await self.find(Query(key=key))
        return next((row for row in rows if row.key == key), None)

    async def get_many(self, keys: Sequence[str]) -> dict[str, Record]:
        """Return the rows that exist, by key."""
        return {key: row for key in keys if (row := await self.get(key))}

    async def find_by_artifact_ids(self, artifact_ids: Sequence[str], limit: int) -> list[Record]:
        """Return the rows with these ids. If an id has more than `limit`, all but its newest may be omitted."""
        queries = [Query(artifact_id=artifact_id, limit=limit) for artifact_id in artifact_ids]
        pages = await asyncio.gather(*map(self.find, queries))
        return [record for page in pages for record in page]

    def peek(self, key: str) -> Record | None:
        """Return the row if that needs no waiting. This is only a fast path for duplicates, so None is always valid."""
        return None

    async def scan(self, query: Query) -> AsyncIterator[Record]:
        """Yield every matching row, newest first, reading `query.limit` at a time."""
        while page := await self.find(query):
            for record in page:
                if query.matches(record):  # A custom ledger may ignore a field of the query.
                    yield record
            oldest = min((record.received_at, record.key) for record in page)
            if query.before is not None and oldest >= query.before:
                # The cursor did not advance, so the next page would be this one again. A full page may hide more rows.
                if len(page) == query.limit > 1:
                    raise ReceiverError(f"{type(self).__name__}.find ignores Query.before, so rows cannot be paged")
                return
            query = replace(query, before=oldest)

    async def scan_oldest_first(self, query: Query, start: tuple[float, str]) -> AsyncIterator[Record]:
        """Yield every matching row with `(received_at, key) >= start`, oldest first."""
        since = max(start[0], query.since or start[0])
        records = [record async for record in self.scan(replace(query, since=since, limit=PAGE_SIZE))]
        for record in reversed(records):
            if (record.received_at, record.key) >= start:
                yield record

    async def find_first(self, query: Query) -> list[Record]:
        """Return up to `query.limit` rows that match, even if `find` ignores a field of the query."""
        records = []
        async for record in self.scan(query):
            records.append(record)
            if len(records) >= query.limit:
                break
        return records

    async def get_totals(self, query: Query) -> tuple[int, int]:
        """Return the number of matching rows, whatever the limit, and the total size of their files."""
        row_count = 0
        total_size = 0
        async for record in self.scan(replace(query, limit=PAGE_SIZE)):
            row_count += 1
            total_size += record.size
        return row_count, total_size

    async def get_usage(self, query: Query, group_by: str | None) -> list[Usage]:
        """Total the matching rows that are stored or held, whatever the limit. Omit empty groups."""
        groups: dict[str | None, Usage] = {}
        async for record in self.scan(replace(query, limit=PAGE_SIZE)):
            if record.status in USAGE_STATUSES:
                group = _get_group(record, group_by)
                usage = groups.setdefault(group, Usage(group, count=0, bytes=0))
                usage.count += 1
                usage.bytes += record.size
        return list(groups.values())

    async def get_held_totals(self) -> HeldTotals:
        held = [record async for record in self._scan_unfinished() if record.held]
        oldest = min((record.received_at for record in held), default=None)
        return HeldTotals(len(held), sum(record.size for record in held), oldest)

    async def count_waiting(self) -> int:
        """Return the number of rows that match `Query.waiting`."""
        return len({record.key async for record in self._scan_unfinished() if is_waiting(record)})

    async def find_due(self, now: float, skip_stores: Collection[str], limit: int) -> list[Record]:
        """Return rows whose retry is due or whose lease has expired. A row with no store has the store "".

        A retry that was scheduled at a time after `now` is due too, because the clock has been set back since.
        """
        due_records = []
        async for record in self._scan_unfinished():
            is_due = _is_retry_due(record, now) or from_record(record).is_lease_expired
            if is_due and (record.store or "") not in skip_stores:
                due_records.append(record)
                if len(due_records) >= limit:
                    break
        return due_records

    async def list_store_names(self) -> set[str]:
        return {record.store async for record in self.scan(Query(limit=PAGE_SIZE)) if record.store}

    async def scan_files(self, since: float | None = None) -> AsyncIterator[tuple[str, str]]:
        """Yield the store and key of every file that the rows list."""
        async for record in self.scan(Query(since=since, limit=PAGE_SIZE)):
            for file in from_record(record).files:
                yield file

    async def _scan_unfinished(self) -> AsyncIterator[Record]:
        statuses: tuple[Status, ...] = ("held", "failed", "working")
        for status in statuses:
            async for record in self.scan(Query(status=status, limit=PAGE_SIZE)):
                yield record

    # Conditional writes

    async def put_without_takeover(self, records: Sequence[Record]) -> Sequence[Record]:
        """Like `put`, but under the stricter rule of `may_replace`. A record with a tombstone may get no row.

        `put` would let a new attempt overwrite an idle row, and so lose its response, locations and held copy.
        """
        rows = await self.get_many([record.key for record in records])
        allowed = [record for record in records if record.key not in rows or may_replace(rows[record.key], record)]
        if allowed:
            rows |= {row.key: row for row in await self.put(allowed)}
        return list(rows.values())

    async def take_over(self, row: Record, record: Record) -> bool:
        """Replace `row` by `record`, unless the row is gone, has another owner or status, or has a live lease."""
        current = await self.get(row.key)
        if current is None or (current.owner, current.status) != (row.owner, row.status):
            return False
        if current.status in ("stored", "held"):  # `put` would refuse to replace it.
            await self.delete([row.key])
        written = await self.put([record])
        return any((each.owner, each.status) == (record.owner, record.status) for each in written)

    async def take_over_many(self, takeovers: Sequence[Takeover]) -> list[bool]:
        return [await self.take_over(*takeover) for takeover in takeovers]

    async def delete_owned(self, records: Sequence[Record]) -> None:
        """Remove each record's row, unless it has another owner by now."""
        rows = await self.get_many([record.key for record in records])
        keys = [record.key for record in records if record.key in rows and rows[record.key].owner == record.owner]
        if keys:
            await self.delete(keys)

    # Optional capabilities

    has_tombstones = False

    async def add_tombstones(self, fingerprints: Sequence[str]) -> None:  # noqa: B027 (optional)
        """Record that these artifacts were deleted, so that nothing recreates their rows."""

    async def find_tombstones(self, fingerprints: Sequence[str]) -> set[str]:
        """Return those of the fingerprints that have a tombstone."""
        return set()

    async def remove_tombstones(self, min_age: float) -> None:  # noqa: B027 (optional)
        """Remove the tombstones that are older than `min_age` seconds."""

    async def get_id(self) -> str | None:
        """Return a random id that distinguishes this ledger from any other, if it has one."""
        return None

    async def wait_for_migration(self) -> None:  # noqa: B027 (optional)
        """Called by `doctor`, with no timeout. If an earlier call started a migration, wait for it to end."""

    async def check_integrity(self) -> None:  # noqa: B027 (optional)
        """Called by `doctor`, with no timeout. Raise if the ledger's files are corrupt."""

    async def compact(self) -> None:  # noqa: B027 (optional)
        """Clear the remains of deleted rows from the ledger's files."""

    async def compact_if_due(self) -> None:  # noqa: B027 (optional)
        """Called periodically by a running receiver. Compact if rows were deleted, at a time of little traffic."""

    def describe(self) -> str:
        """Return a name for the health page. It must contain no password."""
        return type(self).__name__

    def require_existing(self) -> None:  # noqa: B027 (optional)
        """Raise `SettingsError` if a look-up would create a new, empty ledger."""

    async def check(self) -> None:
        """Raise unless rows can be read and written now."""
        await self.get("")
        await self.delete([""])  # No row has this key, but a read-only ledger refuses.

    async def aclose(self) -> None:  # noqa: B027 (optional)
        """Release connections. The ledger may be used again afterwards, in another event loop."""
