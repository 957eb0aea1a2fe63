"""Finds the rows that a filter can neither match nor exclude, because they lack the field that it tests."""

from dataclasses import replace
from typing import Literal, NamedTuple

from novo_receiver.admin.filter_definitions import format_label
from novo_receiver.ledger import Ledger, Query, state
from novo_receiver.ledger.record import Status

Caller = Literal["python", "command", "api", "console"]

MAX_NAMED_ROWS = 5
_REMEDIES: dict[Caller, str] = {
    "python": (
        "Inspect each with `get(artifact_id)`, and delete the matches with `delete_matching(artifact_id=…)`. "
        "To exclude the others, pass `since`"
    ),
    "command": (
        "Inspect each with `novo-receiver deliveries show ID`, and delete the matches with "
        "`novo-receiver deliveries delete ID`. To exclude the others, add --since"
    ),
    "api": (
        "Inspect each with GET /api/deliveries/{artifact_id}, and delete the matches with DELETE on that path. "
        "To exclude the others, add the parameter `since`"
    ),
    "console": "Search for each id on the Deliveries page, and delete the matches from their own pages",
}


class _Rows(NamedTuple):
    row_count: int
    artifact_ids: list[str]
    """Of the first `MAX_NAMED_ROWS`."""


async def describe_indeterminate_rows(ledger: Ledger, query: Query, caller: Caller) -> str | None:
    """Return a message that names them and says what `caller` can do, or None if there are none."""
    # The groups may overlap, so their counts cannot be added.
    row_count, artifact_ids = max(await _find_groups(ledger, query), default=_Rows(0, []))
    if not row_count:
        return None
    named_rows = ", ".join(artifact_ids)
    if row_count > len(artifact_ids):
        named_rows += f" and {row_count - len(artifact_ids):,} more"
    return (
        "the filter cannot be evaluated for rows whose request, run, thread, agent, labels, kind, media type, "
        "name or outcome is unknown: "
        f"{row_count} ({named_rows}). They come from a rebuild, from release 0.1, or from a delivery that failed "
        f"before it was labelled. {_REMEDIES[caller]}"
    )


async def describe_ambiguous_label(ledger: Ledger, query: Query, caller: Caller) -> str | None:
    """Return a message if `a:b:c`, which is the name `a`, would match a row if it were read as the name `a:b`."""
    if caller == "python":  # It passes names and values separately.
        return None
    labels = query.labels or {}
    for name, value in labels.items():
        other_labels = {other_name: labels[other_name] for other_name in labels if other_name != name}
        longer_name = name
        while ":" in value:
            segment, _, value = value.partition(":")
            longer_name += f":{segment}"
            if await ledger.find_first(replace(query, labels={**other_labels, longer_name: value}, limit=1)):
                return (
                    f"some rows have a label named {longer_name!r}, but the filter names {name!r}. "
                    f"To match them, write the label as {format_label(longer_name, value)}"
                )
    return None


async def _find_groups(ledger: Ledger, query: Query) -> list[_Rows]:
    """Return one group for each reason why a row may lack a field that `query` filters on."""
    groups = []
    if query.request_id:  # A rebuilt row has none if its file has no description, or a shortened one.
        without_request = replace(query, request_id="", export_failed=None)
        groups.append(await _find_rows(ledger, without_request))
        groups += await _find_groups(ledger, without_request)
    without_origin = replace(query, thread_id=None, agent_id=None, labels=None, unknown="origin")
    without_origin = replace(without_origin, kind=None, media_type=None, name=None, export_failed=None)
    if query.thread_id or query.agent_id or query.kind or query.media_type or query.name:
        groups.append(await _find_rows(ledger, without_origin))
    if query.run_id:  # Only the default layout gives the run of a file with no description.
        groups.append(await _find_rows(ledger, replace(without_origin, run_id="")))
    if query.labels:
        groups.append(await _find_unlabelled(ledger, replace(query, labels=None, unknown="labels")))
    if query.name:  # A description that was shortened has no request id, and may have lost the name too.
        shortened = replace(query, request_id="", name=None, export_failed=None)
        groups.append(await _find_possible_matches(ledger, shortened, query))
    if query.export_failed is not None:
        without_outcome = replace(query, export_failed=None, unknown="outcome")
        groups.append(await _find_possible_matches(ledger, without_outcome, query))
    return groups


async def _find_possible_matches(ledger: Ledger, relaxed_query: Query, query: Query) -> _Rows:
    """Find the rows that do not match `query`, but match `relaxed_query` or would with labels that are unknown."""
    row_count = 0
    artifact_ids: list[str] = []
    async for record in ledger.scan(replace(relaxed_query, labels=None)):
        has_unknown_labels = state.from_record(record).labels is None
        if not query.matches(record) and (has_unknown_labels or relaxed_query.matches(record)):
            row_count += 1
            if len(artifact_ids) < MAX_NAMED_ROWS:
                artifact_ids.append(record.artifact_id)
    return _Rows(row_count, artifact_ids)


async def _find_unlabelled(ledger: Ledger, query: Query) -> _Rows:
    """A delivery that is still arriving has no labels yet, and no file either, so it does not count."""
    row_count = 0
    artifact_ids = []
    statuses: tuple[Status, ...] = ("working", "held", "failed", "stored")
    for status in statuses:
        if query.status not in (None, status):
            continue
        if status == "working":
            async for record in ledger.scan(replace(query, status=status)):
                if not state.from_record(record).is_arriving:
                    row_count += 1
                    artifact_ids.append(record.artifact_id)
        else:
            rows = await _find_rows(ledger, replace(query, status=status))
            row_count += rows.row_count
            artifact_ids += rows.artifact_ids
    return _Rows(row_count, artifact_ids[:MAX_NAMED_ROWS])


async def _find_rows(ledger: Ledger, query: Query) -> _Rows:
    row_count, _ = await ledger.get_totals(query)
    records = await ledger.find_first(replace(query, limit=MAX_NAMED_ROWS)) if row_count else []
    return _Rows(row_count, [record.artifact_id for record in records])
