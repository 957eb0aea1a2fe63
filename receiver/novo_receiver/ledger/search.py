"""A `Query` as SQL.

A look-up walks one index, newest first, and checks each row against every filter. The index is chosen here.
SQLite has no statistics to choose by, and PostgreSQL's do not tell when the rows with a value arrived.
"""

import hashlib
import json
import re
import string
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, NamedTuple

from novo_receiver.ledger.base import Query, fold_name, get_media_type_prefix, matches_media_type
from novo_receiver.ledger.record import NOT_RECORDED, UNKNOWN_KIND
from novo_receiver.ledger.schema import EXPORT_FAILED, INDEXED_MEDIA_TYPE, WAITING

Fetch = Callable[[str, Sequence[Any]], Awaitable[list[Sequence[Any]]]]

# These must match the partial indexes' conditions literally, or those indexes are not used.
HAS_CUSTOM_ID = "artifact_id <> fingerprint"
STORED = "status = 'stored'"
UNFINISHED = "status <> 'stored'"
HELD = "retry_at IS NOT NULL AND held = 1 AND status <> 'stored'"
KIND = {"tool_result": "content_kind = 'text'", "export": "content_kind IN ('base64', 'url')"}
_BROAD_CONDITIONS = (STORED, *KIND.values())
UNKNOWN = {
    "origin": f"content_kind = '{UNKNOWN_KIND}'",
    "labels": f"(labels IS NULL OR content_kind = '{UNKNOWN_KIND}')",
}

JOIN_COST_RATIO = 8  # Joining one label entry to its row takes as long as scanning this many rows.
MAX_LISTED_MEDIA_TYPES = 2000
MAX_MERGED_MEDIA_TYPES = 32
# One index seek for each distinct value.
LIST_MEDIA_TYPES = f"""
    WITH RECURSIVE types (value) AS (
        SELECT MIN({INDEXED_MEDIA_TYPE}) FROM novo_deliveries
        UNION ALL
        SELECT (SELECT MIN({INDEXED_MEDIA_TYPE}) FROM novo_deliveries WHERE {INDEXED_MEDIA_TYPE} > value)
        FROM types WHERE value IS NOT NULL
    )
    SELECT value FROM types WHERE value IS NOT NULL LIMIT {MAX_LISTED_MEDIA_TYPES}
"""
_ASCII_CHARACTERS = string.ascii_lowercase + "-._" + string.digits + string.ascii_uppercase + " "


class Sql(NamedTuple):
    text: str
    parameters: Sequence[Any] = ()


class Index(NamedTuple):
    """The entries of an index that meet a condition."""

    condition: Sql
    newest_first: str = "received_at DESC"
    table: str = "novo_deliveries"


BY_TIME = Index(Sql("TRUE"))


def build_placeholders(values: Collection[object]) -> str:
    return f"({', '.join('?' * len(values))})"


def hash_label(name: str, value: str) -> str:
    """Labels are indexed by hash, so they may have any length and any characters."""
    return hashlib.sha256(json.dumps([name, value]).encode()).hexdigest()[:32]


def is_exact_in_sql(query: Query) -> bool:
    """If not, the SQL selects a superset, and `Query.matches` must check each row."""
    return query.name is None and query.export_failed is not False and query.unknown != "outcome"


def get_sole_label_hash(query: Query) -> str | None:
    """Return the hash of the label if it is the only filter of `query`."""
    label_hashes = _hash_labels(query)
    if len(label_hashes) == 1 and query == Query(labels=query.labels, limit=query.limit):
        return label_hashes[0]
    return None


async def choose_indexes(query: Query, fetch: Fetch, sample_size: int) -> list[Index]:
    """Return indexes that together have every match. A `media_type` filter may match several stored values."""
    if query.fingerprint is not None:  # It is the artifact id, unless a hook or an adapter chose another.
        has_other_id = Sql(f"fingerprint = ? AND {HAS_CUSTOM_ID}", [query.fingerprint])
        return [Index(_build_equality("artifact_id", query.fingerprint)), Index(has_other_id)]
    indexes = _list_usable_indexes(query)
    if query.media_type is not None and all(index.condition.text in _BROAD_CONDITIONS for index in indexes):
        stored_types = [value for (value,) in await fetch(LIST_MEDIA_TYPES, ())]
        matching_types = [value for value in stored_types if matches_media_type(value, query.media_type)]
        if len(stored_types) < MAX_LISTED_MEDIA_TYPES and len(matching_types) <= MAX_MERGED_MEDIA_TYPES:
            return [_select_value_range(INDEXED_MEDIA_TYPE, value) for value in matching_types]
    return [await choose_index(query, fetch, sample_size)]


async def choose_index(query: Query, fetch: Fetch, sample_size: int) -> Index:
    """Return the index with the fewest entries. Among long ones, prefer the one whose sample spans the most time."""
    indexes = _list_usable_indexes(query) or [BY_TIME]
    if len(indexes) == 1:
        return indexes[0]
    samples = [await _sample_index(index, query, fetch, sample_size) for index in indexes]
    return indexes[samples.index(min(samples))]


async def choose_aggregate_index(query: Query, fetch: Fetch, sample_size: int) -> Index:
    """Choose for a query that reads every match. If a label is on most rows, a scan is faster than its join."""
    index = await choose_index(query, fetch, sample_size)
    if index.table != "novo_labels":
        return index
    entries = _build_index_condition(index, query)
    [(entry_count,)] = await fetch(f"SELECT COUNT(*) FROM novo_labels WHERE {entries.text}", entries.parameters)
    if entry_count <= sample_size:
        return index
    rows = _build_index_condition(BY_TIME, query)
    statement = f"SELECT received_at FROM novo_deliveries WHERE {rows.text} ORDER BY received_at LIMIT 1 OFFSET ?"
    is_scan_slower = await fetch(statement, [*rows.parameters, entry_count * JOIN_COST_RATIO])
    return index if is_scan_slower else BY_TIME


def build_row_source(query: Query, index: Index) -> Sql:
    """Return what follows FROM, up to the end of WHERE."""
    tables = "novo_deliveries"
    if index.table == "novo_labels":
        tables = "novo_labels JOIN novo_deliveries USING (key)"
    filters = _join_with_and(_build_filters(query))
    # Inside COALESCE, the filters cannot lead the planner to another index.
    hidden_filters = Sql(f"COALESCE({filters.text}, FALSE)", filters.parameters)
    where = _join_with_and([_build_index_condition(index, query), hidden_filters])
    return Sql(f"{tables} WHERE {where.text}", where.parameters)


def _list_usable_indexes(query: Query) -> list[Index]:
    fields = query.get_exact_fields()
    for name in ("key", "artifact_id", "novo_artifact_id", "request_id"):
        if name in fields:  # It matches one row, or very few.
            return [Index(_build_equality(name, fields[name]))]

    indexes = [
        _select_value_range(name, fields[name]) for name in ("run_id", "thread_id", "agent_id") if name in fields
    ]
    if query.status == "stored":
        indexes.append(Index(Sql(STORED)))
    elif query.status is not None:
        indexes.append(_select_value_range("status", query.status, within=UNFINISHED))
    if query.kind:
        indexes.append(Index(Sql(KIND[query.kind])))
    if query.unknown in UNKNOWN:
        indexes.append(Index(Sql(UNKNOWN[query.unknown])))
    if query.held:
        indexes.append(Index(Sql(HELD)))
    if query.waiting:
        indexes.append(Index(Sql(WAITING)))
    if query.export_failed:
        indexes.append(Index(Sql(EXPORT_FAILED)))
    indexes += [_select_value_range("label", label, table="novo_labels") for label in _hash_labels(query)]
    return indexes


def _select_value_range(column: str, value: str, *, table: str = "novo_deliveries", within: str = "TRUE") -> Index:
    """One value's part of an index on `(column, received_at)`.

    The condition means `column = value`, and is written for PostgreSQL's planner. A list keeps the column in
    the sort order, which no other index can then give. The subquery hides the value, so that one which is
    newer than the statistics is not estimated to be so rare that the planner reads and sorts all its rows.
    """
    condition = Sql(f"{within} AND {column} IN (?, (SELECT ?))", [value, value])
    return Index(condition, f"{column} DESC, {table}.received_at DESC", table)


async def _sample_index(index: Index, query: Query, fetch: Fetch, sample_size: int) -> tuple[int, float]:
    """Return the number of entries in the index, up to `sample_size`, and the time of the oldest of those."""
    entries = _build_index_condition(index, query)
    newest = f"SELECT received_at FROM {index.table} WHERE {entries.text} ORDER BY {index.newest_first}"
    statement = f"SELECT COUNT(*), COALESCE(MIN(received_at), 0) FROM ({newest} LIMIT {sample_size}) AS newest"
    [(count, oldest)] = await fetch(statement, entries.parameters)
    return count, oldest


def _build_index_condition(index: Index, query: Query) -> Sql:
    """Select the part of the index that lies within the query's times."""
    conditions = [index.condition]
    if query.since is not None:
        conditions.append(Sql(f"{index.table}.received_at >= ?", [query.since]))
    if query.before is not None:
        conditions.append(Sql(f"{index.table}.received_at <= ?", [query.before[0]]))
    return _join_with_and(conditions)


def _build_filters(query: Query) -> list[Sql]:
    filters = [_build_equality(name, value) for name, value in query.get_exact_fields().items()]
    filters += [Sql("labels LIKE ?", [f"%{label}%"]) for label in _hash_labels(query)]
    if query.held is not None:
        filters.append(Sql(HELD if query.held else "COALESCE(held, 0) = 0"))
    if query.waiting:
        filters.append(Sql(WAITING))
    if query.export_failed is not None:
        filters.append(Sql(EXPORT_FAILED if query.export_failed else f"NOT COALESCE({EXPORT_FAILED}, FALSE)"))
    if query.kind:
        filters.append(Sql(KIND[query.kind]))
    if query.media_type is not None:
        pattern = _escape_like(get_media_type_prefix(query.media_type)) + "%"
        filters.append(Sql("LOWER(REPLACE(media_type, ' ', '')) || ';' LIKE ? ESCAPE '!'", [pattern]))
        filters.append(Sql(f"NOT {UNKNOWN['origin']}"))
    if query.name is not None:
        filters.append(_build_name_filter(query.name))
    if query.unknown == "outcome":
        filters.append(Sql("(envelope LIKE ? OR envelope LIKE ?)", ['%"rebuilt":true%', f'%"{NOT_RECORDED}"%']))
    elif query.unknown:
        filters.append(Sql(UNKNOWN[query.unknown]))
    if query.before is not None:
        filters.append(Sql("(novo_deliveries.received_at < ? OR key < ?)", query.before))
    return filters


def _build_name_filter(name: str) -> Sql:
    """A row of an earlier release has no `folded_name`. It is a candidate unless its name is its ASCII filename."""
    pattern = f"%{_escape_like(fold_name(name))}%"
    condition = """COALESCE(
        folded_name LIKE ? ESCAPE '!',
        LOWER(filename) LIKE ? ESCAPE '!' OR envelope LIKE ? OR LTRIM(filename, ?) <> ''
    )"""
    return Sql(condition, [pattern, pattern, '%"name":%', _ASCII_CHARACTERS])


def _escape_like(text: str) -> str:
    return re.sub("[!%_]", r"!\g<0>", text)


def _hash_labels(query: Query) -> list[str]:
    return [hash_label(name, value) for name, value in (query.labels or {}).items()]


def _build_equality(column: str, value: str) -> Sql:
    return Sql(f"{column} = ?", [value])


def _join_with_and(conditions: Sequence[Sql]) -> Sql:
    text = " AND ".join(condition.text for condition in conditions)
    parameters = [parameter for condition in conditions for parameter in condition.parameters]
    return Sql(text or "TRUE", parameters)
