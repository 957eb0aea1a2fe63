"""The ledger in the SQL that SQLite and PostgreSQL share. Every write of a row is one statement."""

import math
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec.structs import astuple

from novo_receiver.concurrency import split_into_batches
from novo_receiver.ledger.base import (
    MAX_CLOCK_SKEW,
    PAGE_SIZE,
    USAGE_STATUSES,
    HeldTotals,
    Ledger,
    Query,
    Takeover,
    Usage,
    fold_name,
    get_schedule_time,
)
from novo_receiver.ledger.history import LedgerHistory
from novo_receiver.ledger.outbox import Outbox
from novo_receiver.ledger.record import BACKGROUND_OWNER_PREFIX, KINDS, Envelope, Record, decode_envelope
from novo_receiver.ledger.rejections import RejectionTable
from novo_receiver.ledger.schema import WAITING
from novo_receiver.ledger.search import (
    HELD,
    UNFINISHED,
    build_placeholders,
    build_row_source,
    choose_aggregate_index,
    choose_indexes,
    get_sole_label_hash,
    hash_label,
    is_exact_in_sql,
)
from novo_receiver.ledger.state import LEASE_SECONDS
from novo_receiver.limits import Limits

T = TypeVar("T")

RECORD_COLUMNS = ", ".join(f"novo_deliveries.{name}" for name in Record.__struct_fields__)
SELECT = f"SELECT {RECORD_COLUMNS} FROM novo_deliveries"

# Derived from the envelope, so that indexes and triggers can use them.
DERIVED_COLUMNS = (
    *("retry_at", "scheduled_at", "held", "labels", "label_values"),
    *("quiet_owner", "deleting", "response_undelivered", "folded_name", "novo_artifact_id"),
)
# What `to_column_values` returns. `updated_at` comes from the database's clock, so replicas need not agree on the time.
WRITTEN_COLUMNS = (*Record.__struct_fields__[:-1], *DERIVED_COLUMNS)
MUTABLE_COLUMNS = (
    *("artifact_id", "status", "owner", "filename", "size", "sha256", "store", "storage_key", "answer"),
    *("error_code", "error_message", "envelope", *DERIVED_COLUMNS, "updated_at"),
)
_GROUP_COLUMNS = {"label": "label_values", "kind": "content_kind", "agent_id": "agent_id", "store": "store"}
_INSERTED_COLUMNS = ", ".join([*WRITTEN_COLUMNS, "updated_at"])

_INSERT = f"""
    INSERT INTO novo_deliveries AS present ({_INSERTED_COLUMNS})
    WITH incoming ({_INSERTED_COLUMNS}) AS ({{rows}})
    SELECT * FROM incoming
"""
# A tombstone stops every write except those of a delete that still has its row.
_HAS_NO_TOMBSTONE = """
    NOT EXISTS (SELECT 1 FROM novo_tombstones WHERE fingerprint = incoming.fingerprint)
    OR deleting = 1 AND EXISTS (SELECT 1 FROM novo_deliveries WHERE key = incoming.key)
"""
# The rule of `state.may_replace`.
_UPDATE_IF_ALLOWED = f"""
    ON CONFLICT (key) DO UPDATE SET {", ".join(f"{column} = excluded.{column}" for column in MUTABLE_COLUMNS)}
    WHERE present.fingerprint = excluded.fingerprint AND (
        present.owner = excluded.owner AND present.status = 'working'
        OR present.answer IS NULL AND excluded.status IN ('stored', 'held') AND COALESCE(present.deleting, 0) = 0
    )
"""
ADD = f"{_INSERT} WHERE {_HAS_NO_TOMBSTONE} ON CONFLICT (key) DO NOTHING"
PUT = f"{_INSERT} WHERE TRUE {_UPDATE_IF_ALLOWED}"
PUT_UNLESS_DELETED = f"{_INSERT} WHERE {_HAS_NO_TOMBSTONE} {_UPDATE_IF_ALLOWED}"
# In either direction: after the clock is set back, the last renewal is in the future.
LEASE_EXPIRED = f"ABS({{now}} - updated_at) > {LEASE_SECONDS}"
TAKE_OVER = f"""
    UPDATE novo_deliveries SET {", ".join(f"{column} = ?" for column in WRITTEN_COLUMNS[1:])}, updated_at = {{now}}
    WHERE key = ? AND owner = ? AND status = ? AND (status <> 'working' OR {LEASE_EXPIRED})
"""
# Reads only the columns that list files, which is several times faster than reading records.
SELECT_FILES = f"""
    SELECT received_at, key, store, storage_key, envelope FROM novo_deliveries
    WHERE received_at >= ? AND (received_at, key) > (?, ?)
    ORDER BY received_at, key LIMIT {PAGE_SIZE}
"""
# Reads only the index novo_label_usage.
# `>= 0` is a bound of the index range, whereas SQLite would evaluate IS NOT NULL for each entry.
SELECT_LABEL_USAGE = "SELECT COUNT(*), SUM(counted_size) FROM novo_labels WHERE label = ? AND counted_size >= 0"


class SqlLedger(Ledger):
    now: ClassVar[str]
    """An SQL expression for the database's time in Unix seconds."""
    skip_locked: ClassVar[str] = ""
    """The end of a SELECT that locks its rows, and skips those that are already locked."""
    max_parameters = 65_535
    """For one statement."""
    has_tombstones = True

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.outbox = Outbox(self)
        self.rejections = RejectionTable(self)
        self.history = LedgerHistory(self)
        self.suppresses_events = False
        """Set for the target of `ledger copy`, whose writes repeat changes that have had their events."""

    @abstractmethod
    def build_rows(self, rows: Sequence[Sequence[Any]]) -> tuple[str, Sequence[Any]]:
        """Return a query and its parameters. It selects each row's `WRITTEN_COLUMNS`, and then `now`."""

    @abstractmethod
    async def execute(self, statement: str, parameters: Sequence[Any] = ()) -> int:
        """Run a statement with `?` placeholders, and return the number of rows that it changed."""

    @abstractmethod
    async def execute_many(self, statement: str, parameter_rows: Sequence[Sequence[Any]]) -> list[int]:
        """Run a statement for each row of parameters in one round trip, and return each count of changed rows."""

    @abstractmethod
    async def fetch(self, statement: str, parameters: Sequence[Any] = ()) -> list[Sequence[Any]]: ...

    # Reads

    async def find(self, query: Query) -> list[Record]:
        records = []
        indexes = await choose_indexes(query, self.fetch, self.limits.index_sample_size)
        for index in indexes:
            source, parameters = build_row_source(query, index)
            order = f"{index.newest_first}, {index.table}.key DESC"
            statement = f"SELECT {RECORD_COLUMNS} FROM {source} ORDER BY {order} LIMIT ?"
            records += [Record(*row) for row in await self.fetch(statement, [*parameters, query.limit])]
        if len(indexes) > 1:
            records.sort(key=lambda record: (record.received_at, record.key), reverse=True)
        return records[: query.limit]

    async def scan_oldest_first(self, query: Query, start: tuple[float, str]) -> AsyncIterator[Record]:
        comparison = ">="
        while True:
            query = replace(query, since=max(start[0], query.since or start[0]))
            records = []
            for index in await choose_indexes(query, self.fetch, self.limits.index_sample_size):
                source, parameters = build_row_source(query, index)
                is_after_start = f"COALESCE(novo_deliveries.received_at > ? OR key {comparison} ?, FALSE)"
                order = f"{index.newest_first.replace(' DESC', '')}, {index.table}.key"
                statement = f"SELECT {RECORD_COLUMNS} FROM {source} AND {is_after_start} ORDER BY {order} LIMIT ?"
                records += [Record(*row) for row in await self.fetch(statement, [*parameters, *start, query.limit])]
            records.sort(key=lambda record: (record.received_at, record.key))
            for record in records[: query.limit]:
                if query.matches(record):
                    yield record
            if len(records) < query.limit:
                return
            last_record = records[query.limit - 1]
            start = (last_record.received_at, last_record.key)
            comparison = ">"

    async def get_many(self, keys: Sequence[str]) -> dict[str, Record]:
        rows = []
        for batch in split_into_batches(keys, self.max_parameters):
            rows += await self._select(f"key IN {build_placeholders(batch)}", batch)
        return {row.key: row for row in rows}

    async def find_by_artifact_ids(self, artifact_ids: Sequence[str], limit: int) -> list[Record]:
        max_rows = len(artifact_ids) + limit
        condition = f"artifact_id IN {build_placeholders(artifact_ids)} LIMIT ?"
        rows = await self._select(condition, [*artifact_ids, max_rows])
        if len(rows) < max_rows:
            return rows
        return await super().find_by_artifact_ids(artifact_ids, limit)  # A shared id may have displaced the others.

    async def get_totals(self, query: Query) -> tuple[int, int]:
        if not is_exact_in_sql(query):
            return await super().get_totals(query)
        index = await choose_aggregate_index(query, self.fetch, self.limits.index_sample_size)
        source, parameters = build_row_source(query, index)
        [(row_count, size)] = await self.fetch(f"SELECT COUNT(*), COALESCE(SUM(size), 0) FROM {source}", parameters)
        return row_count, int(size)

    async def get_usage(self, query: Query, group_by: str | None) -> list[Usage]:
        label_hash = get_sole_label_hash(query)
        if label_hash is not None and group_by is None:
            [(row_count, size)] = await self.fetch(SELECT_LABEL_USAGE, [label_hash])
            return [Usage(None, row_count, int(size))] if row_count else []
        if not is_exact_in_sql(query):
            return await super().get_usage(query, group_by)
        index = await choose_aggregate_index(query, self.fetch, self.limits.index_sample_size)
        source, parameters = build_row_source(query, index)
        column = "NULL"
        grouping = ""
        if group_by is not None:
            column = _GROUP_COLUMNS[group_by.partition(":")[0]]
            grouping = f"GROUP BY {column}"
        is_counted = f"COALESCE(status IN {build_placeholders(USAGE_STATUSES)}, FALSE)"
        statement = f"SELECT {column}, COUNT(*), SUM(size) FROM {source} AND {is_counted} {grouping}"
        groups: dict[str | None, Usage] = {}
        for value, row_count, size in await self.fetch(statement, [*parameters, *USAGE_STATUSES]):
            if row_count:
                group = _decode_group(value, group_by)
                usage = groups.setdefault(group, Usage(group, count=0, bytes=0))
                usage.count += row_count
                usage.bytes += int(size)
        return list(groups.values())

    async def get_held_totals(self) -> HeldTotals:
        statement = f"SELECT COUNT(*), COALESCE(SUM(size), 0), MIN(received_at) FROM novo_deliveries WHERE {HELD}"
        [(file_count, size, oldest)] = await self.fetch(statement)
        return HeldTotals(file_count, int(size), oldest)

    async def count_waiting(self) -> int:
        [(row_count,)] = await self.fetch(f"SELECT COUNT(*) FROM novo_deliveries WHERE {WAITING}")
        return int(row_count)

    async def find_due(self, now: float, skip_stores: Collection[str], limit: int) -> list[Record]:
        other_stores = f"COALESCE(store, '') NOT IN {build_placeholders(skip_stores)}" if skip_stores else "1 = 1"
        expired = f"{UNFINISHED} AND status = 'working' AND {LEASE_EXPIRED.format(now=self.now)}"
        waiting = f"status NOT IN ('working', 'stored') AND {other_stores}"
        due = f"retry_at <= ? AND {waiting} ORDER BY retry_at LIMIT ?"
        scheduled_in_future = f"scheduled_at > ? AND retry_at > ? AND {waiting} ORDER BY scheduled_at LIMIT ?"
        return [
            *await self._select(f"{expired} AND {other_stores} LIMIT ?", [*skip_stores, limit]),
            *await self._select(due, [now, *skip_stores, limit]),
            *await self._select(scheduled_in_future, [now + MAX_CLOCK_SKEW, now, *skip_stores, limit]),
        ]

    async def list_store_names(self) -> set[str]:
        return {name for (name,) in await self.fetch("SELECT DISTINCT store FROM novo_deliveries") if name}

    async def scan_files(self, since: float | None = None) -> AsyncIterator[tuple[str, str]]:
        last_time = -math.inf if since is None else since
        last_key = ""
        while rows := await self.fetch(SELECT_FILES, [last_time, last_time, last_key]):
            for _, _, store_name, storage_key, envelope in rows:
                # The files of `state.decode_locations`, which costs more than reading the row.
                for earlier_file in decode_envelope(envelope).earlier_files:
                    yield earlier_file
                if store_name is not None and storage_key is not None:
                    yield store_name, storage_key
            last_time, last_key, *_ = rows[-1]

    async def get_id(self) -> str:
        [(ledger_id,)] = await self.fetch("SELECT id FROM novo_identity")
        return str(ledger_id)

    # Writes

    async def put(self, records: Sequence[Record]) -> Sequence[Record]:
        return await self._upsert(PUT, records)

    async def put_without_takeover(self, records: Sequence[Record]) -> Sequence[Record]:
        return await self._upsert(PUT_UNLESS_DELETED, records)

    async def add(self, records: Sequence[Record]) -> int:
        """Insert the records whose keys are new and that have no tombstone, and return their number."""
        return await self._insert(ADD, records)

    async def take_over(self, row: Record, record: Record) -> bool:
        [succeeded] = await self.take_over_many([Takeover(row, record)])
        return succeeded

    async def take_over_many(self, takeovers: Sequence[Takeover]) -> list[bool]:
        parameter_rows = []
        for row, record in takeovers:
            _, *values = to_column_values(record, suppress_event=self.suppresses_events)
            parameter_rows.append([*values, row.key, row.owner, row.status])
        row_counts = await self._change(self.execute_many, TAKE_OVER.format(now=self.now), parameter_rows)
        return [row_count == 1 for row_count in row_counts]

    async def delete(self, keys: Sequence[str]) -> None:
        for batch in split_into_batches(keys, self.max_parameters):
            await self._change(
                self.execute, f"DELETE FROM novo_deliveries WHERE key IN {build_placeholders(batch)}", batch
            )

    async def delete_owned(self, records: Sequence[Record]) -> None:
        parameter_rows = [[record.key, record.owner] for record in records]
        await self._change(self.execute_many, "DELETE FROM novo_deliveries WHERE key = ? AND owner = ?", parameter_rows)

    # Tombstones

    async def add_tombstones(self, fingerprints: Sequence[str]) -> None:
        for batch in split_into_batches(sorted(set(fingerprints)), self.max_parameters):
            values = ", ".join([f"(?, {self.now})"] * len(batch))
            refresh = "ON CONFLICT (fingerprint) DO UPDATE SET deleted_at = excluded.deleted_at"
            await self.execute(f"INSERT INTO novo_tombstones VALUES {values} {refresh}", batch)

    async def find_tombstones(self, fingerprints: Sequence[str]) -> set[str]:
        found: set[str] = set()
        for batch in split_into_batches(fingerprints, self.max_parameters):
            statement = f"SELECT fingerprint FROM novo_tombstones WHERE fingerprint IN {build_placeholders(batch)}"
            found.update(fingerprint for (fingerprint,) in await self.fetch(statement, batch))
        return found

    async def copy_tombstones_to(self, target: "SqlLedger") -> None:
        statement = "SELECT fingerprint FROM novo_tombstones WHERE fingerprint > ? ORDER BY fingerprint LIMIT ?"
        last_fingerprint = ""
        while rows := await self.fetch(statement, [last_fingerprint, PAGE_SIZE]):
            await target.add_tombstones([fingerprint for (fingerprint,) in rows])
            last_fingerprint = rows[-1][0]

    async def remove_tombstones(self, min_age: float) -> None:
        expired = f"FROM novo_tombstones WHERE deleted_at < (SELECT {self.now}) - ?"
        if await self.fetch(f"SELECT 1 {expired} LIMIT 1", [min_age]):  # So that an idle receiver takes no lock.
            await self.execute(f"DELETE {expired}", [min_age])

    async def _select(self, condition: str, parameters: Sequence[Any]) -> list[Record]:
        return [Record(*row) for row in await self.fetch(f"{SELECT} WHERE {condition}", parameters)]

    async def _upsert(self, statement: str, records: Sequence[Record]) -> Sequence[Record]:
        if await self._insert(statement, records) == len(records):
            return records
        rows = await self.get_many([record.key for record in records])
        return list(rows.values())

    async def _insert(self, statement: str, records: Sequence[Record]) -> int:
        written_count = 0
        for batch in split_into_batches(records, self.max_parameters // len(WRITTEN_COLUMNS)):
            rows = [to_column_values(record, suppress_event=self.suppresses_events) for record in batch]
            source, parameters = self.build_rows(rows)
            written_count += await self._change(self.execute, statement.replace("{rows}", source), parameters)
        return written_count

    async def _change(self, execute: Callable[[str, Any], Awaitable[T]], statement: str, parameters: Any) -> T:
        """Run a statement that may cause events."""
        try:
            if self.outbox.targets:
                await self.outbox.renew_subscriptions()
            return await execute(statement, parameters)
        except BaseException:
            self.outbox.invalidate_subscriptions()
            raise


def to_column_values(record: Record, *, suppress_event: bool = False) -> tuple[Any, ...]:
    envelope = decode_envelope(record.envelope)
    label_values = msgspec.json.encode(envelope.labels).decode() if envelope.labels else None
    quiet_owner = record.owner if suppress_event or not _needs_event(record, envelope) else None
    return (
        *astuple(record)[:-1],  # All but `updated_at`.
        envelope.retry_at,
        None if envelope.retry_at is None else get_schedule_time(envelope, time.time()),
        int(envelope.is_held),
        _encode_label_hashes(envelope.labels),
        label_values,
        quiet_owner,
        int(envelope.is_deleting),
        int(envelope.is_response_undelivered),
        fold_name(record.name),
        envelope.novo_artifact_id,
    )


def _decode_group(value: str | None, group_by: str | None) -> str | None:
    if value is None or group_by is None:
        return None
    if group_by.startswith("label:"):
        labels = msgspec.json.decode(value, type=dict[str, str])
        return labels.get(group_by.removeprefix("label:"))
    return KINDS.get(value) if group_by == "kind" else value


def _needs_event(record: Record, envelope: Envelope) -> bool:
    """A rebuilt row reports no change. Neither does a repeated failure, unless an acknowledged file is now lost."""
    if envelope.is_rebuilt and not envelope.errors:
        return False
    if record.status != "failed" or not record.owner.startswith(BACKGROUND_OWNER_PREFIX):
        return True
    if envelope.is_deleting:
        return False
    is_lost = record.answer is not None and envelope.retry_at is None
    return is_lost or envelope.failure_count <= 1


def _encode_label_hashes(labels: Mapping[str, str] | None) -> str | None:
    if labels is None:
        return None
    return msgspec.json.encode([hash_label(name, value) for name, value in labels.items()]).decode()
