"""`receiver.deliveries`: the public interface to what was delivered."""

import builtins
import copy
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Unpack

from novo_adapters import AdapterError
from novo_adapters.names import sanitize_media_type
from novo_receiver.admin.deletion import Deleter, DeleteRun, Records
from novo_receiver.admin.filter_definitions import validate_group_by
from novo_receiver.admin.filters import Filters, build_query
from novo_receiver.admin.indeterminate import Caller, describe_ambiguous_label, describe_indeterminate_rows
from novo_receiver.admin.retries import Retrier
from novo_receiver.admin.verification import Verifier
from novo_receiver.errors import DeliveryError, SettingsError
from novo_receiver.ledger import DeliveryState, Ledger, Record, state
from novo_receiver.ledger.base import Usage
from novo_receiver.limits import Limits
from novo_receiver.protocol.links import Link, LinkSigner, is_permanent_link
from novo_receiver.reconciliation.consistency import ConsistencyChecker
from novo_receiver.reconciliation.rebuild import Rebuilder
from novo_receiver.reconciliation.reconciler import Reconciler
from novo_receiver.storage.links import build_row_reference
from novo_receiver.storage.reader import PARALLEL_RANGES, ArtifactReader
from novo_receiver.storage.registry import StoreRegistry

MAX_LINK_SECONDS = 7 * 24 * 60 * 60


@dataclass(frozen=True, slots=True)
class IssuedLink:
    url: str = field(repr=False)
    expires_at: int | None
    """In Unix seconds. None for a permanent link."""


class Deliveries:
    """It knows only the deliveries that have a row in the ledger."""

    def __init__(
        self,
        *,
        ledger: Ledger,
        stores: StoreRegistry,
        reader: ArtifactReader,
        link_signer: LinkSigner,
        has_url_template: bool,
        reconciler: Reconciler,
        checker: ConsistencyChecker,
        rebuilder: Rebuilder,
        retrier: Retrier,
        verifier: Verifier,
        deleter: Deleter,
        limits: Limits,
    ) -> None:
        self._ledger = ledger
        self._stores = stores
        self._reader = reader
        self._link_signer = link_signer
        self._has_url_template = has_url_template
        self._reconciler = reconciler
        self._checker = checker
        self._rebuilder = rebuilder
        self._retrier = retrier
        self._verifier = verifier
        self._deleter = deleter
        self._page_size = limits.ledger_page_size
        self._caller: Caller = "python"

    async def get(self, artifact_id: str) -> Record | None:
        """Return the delivery whose response had this `artifactId`."""
        records = await self.list(artifact_id=artifact_id, limit=1)
        return records[0] if records else None

    async def list(self, *, limit: int = 100, **filters: Unpack[Filters]) -> builtins.list[Record]:
        """Return the newest deliveries that match every filter."""
        return await self._ledger.find_first(build_query(filters, limit))

    def scan(self, **filters: Unpack[Filters]) -> AsyncIterator[Record]:
        """Iterate over every delivery that matches, newest first."""
        return self._ledger.scan(build_query(filters, self._page_size))

    async def totals(self, **filters: Unpack[Filters]) -> tuple[int, int]:
        """Return the number of deliveries that match, and their total size."""
        return await self._ledger.get_totals(build_query(filters, self._page_size))

    async def get_usage(self, *, group_by: str | None = None, **filters: Unpack[Filters]) -> builtins.list[Usage]:
        """Total the stored and held deliveries that match, by `label:NAME`, `kind`, `agent_id` or `store`.

        Groups are sorted, with None last. Without `group_by` there is always exactly one.
        """
        query = build_query(filters, self._page_size)
        if group_by is None:
            return await self._ledger.get_usage(query, None) or [Usage(None, count=0, bytes=0)]
        groups = await self._ledger.get_usage(query, validate_group_by(group_by))
        return sorted(groups, key=lambda usage: (usage.group is None, usage.group))

    def stream(self, record: Record) -> AsyncIterator[bytes]:
        """Iterate over the stored or held file. Raises `FileNotFoundError`, or `ContentMismatch` if it changed."""
        return self._reader.stream(state.from_record(record), PARALLEL_RANGES)

    async def link(self, record: Record, *, expires_in: float | None, download: bool = False) -> IssuedLink:
        """Create a link to the stored or held file that opens for `expires_in` seconds, without `allow_link`.

        With None, sign the delivery's permanent link with the current key. `allow_link` applies to that link.
        """
        if expires_in is None:
            return await self._create_permanent_link(record, download=download)
        if not 0 < expires_in <= MAX_LINK_SECONDS:
            raise ValueError(f"expires_in must be over 0 and at most {MAX_LINK_SECONDS} seconds (7 days): {expires_in}")
        expires_at = int(time.time()) + math.ceil(expires_in)
        row_reference = build_row_reference(record)
        url = self._link_signer.build_expiring_url(row_reference, record.filename, expires_at, download=download)
        await self._require_file(record)
        return IssuedLink(url, expires_at)

    async def verify(self, record: Record) -> str | None:
        """Hash the stored or held file, and return what is wrong with it, if anything. An outage raises.

        A row whose file is damaged becomes `failed`, so that the next redelivery or retry repairs it.
        """
        return await self._verifier.verify(record)

    async def retry(self, record: Record) -> Record:
        """Finish a delivery now, from its held copy or from Novo's. Novo is not notified."""
        return await self._retrier.retry(record)

    async def delete(self, records: Records, *, missing_ok: bool = False) -> int:
        """Remove the files and held copies, and then the rows. Return the number of deliveries removed.

        If anything remains, `DeleteIncomplete` is raised after the others are done. A missing file may be in another
        store than this receiver's: unless `missing_ok`, its row is kept, and the error is also a `FileNotFoundError`.
        """
        return await self._deleter.delete(records, DeleteRun(self._caller, missing_ok))

    async def delete_matching(
        self,
        *,
        missing_ok: bool = False,
        on_deleted: Callable[[Record], object] = lambda record: None,
        **filters: Unpack[Filters],
    ) -> int:
        """Delete every delivery that matches. It also raises `DeleteIncomplete` if the ledger may lack some."""
        async with self._start_delete(filters, DeleteRun(self._caller, missing_ok, on_deleted)) as run:
            return await self._deleter.delete(self.scan(**filters), run)

    async def _delete_selected(self, filters: Filters, records: Records) -> int:
        """Delete only `records`, with every check that `delete_matching` makes for `filters`."""
        async with self._start_delete(filters, DeleteRun(self._caller, missing_ok=False)) as run:
            return await self._deleter.delete(records, run)

    @asynccontextmanager
    async def _start_delete(self, filters: Filters, run: DeleteRun) -> AsyncIterator[DeleteRun]:
        if not filters or "" in filters.values():
            raise ValueError("a delete needs at least one filter, and none may be empty")
        with self._deleter.postpone_compaction():
            run.problems += await self.doubts(**filters)
            yield run

    async def doubts(self, **filters: Unpack[Filters]) -> builtins.list[str]:
        """Bring the ledger up to date, and return the reasons why these filters could still miss a delivery."""
        query = build_query(filters, self._page_size)
        await self._reconciler.import_held_files(is_quick=True)
        with suppress(AdapterError):  # The consistency check reports a store that is down.
            await self._reconciler.replay_journals()
            await self._rebuilder.import_after_rollback()
        if query.artifact_id and await self._ledger.find_first(query):
            return []
        reasons = [issue.text for issue in await self._checker.find_issues()]
        if indeterminate_rows := await describe_indeterminate_rows(self._ledger, query, self._caller):
            reasons.append(indeterminate_rows)
        if ambiguous_label := await describe_ambiguous_label(self._ledger, query, self._caller):
            reasons.append(ambiguous_label)
        return reasons

    def _with_caller(self, caller: Caller) -> "Deliveries":
        """Return a copy whose messages give the remedies of another interface."""
        deliveries = copy.copy(self)
        deliveries._caller = caller
        return deliveries

    async def _create_permanent_link(self, record: Record, *, download: bool) -> IssuedLink:
        self._link_signer.require_public_url()
        row = await self._require_file(record)  # `record` may be older than the response.
        if reason := self._find_permanent_link_obstacle(row):
            message = f"{row.artifact_id} can have no permanent link: {reason}. Set expires_in to a number of seconds"
            raise DeliveryError("not_possible", message)
        assert row.store is not None and row.storage_key is not None
        media_type = sanitize_media_type(row.media_type)
        link = Link(row.store, row.storage_key, row.filename, media_type, name=row.name, download=download)
        url = self._link_signer.build_url(link.with_artifact_id(row.artifact_id))
        assert url is not None
        return IssuedLink(url, None)

    def _find_permanent_link_obstacle(self, row: Record) -> str | None:
        if row.answer is None:
            return "Novo has no response for it yet, so its URL and location may change"
        if is_permanent_link(row.url, row.storage_key):
            return None
        if row.url is not None:
            return "it was answered with another URL"
        if self._has_url_template:
            return "NOVO_RECEIVER_URL_TEMPLATE is set"
        if state.from_record(row).is_rebuilt:
            return "its row was rebuilt, and it may have been answered with another URL"
        return None

    async def _require_file(self, record: Record) -> Record:
        """Return the current row of `record`, if its file can be read."""
        row = await self._ledger.get(record.key)
        entry = state.from_record(row) if row and row.fingerprint == record.fingerprint else None
        if row is None or entry is None or entry.state is DeliveryState.DELETING:
            raise DeliveryError("file_not_found", f"{record.artifact_id} has been deleted")
        if not entry.is_held:
            if entry.target is None or entry.target.key is None:
                raise DeliveryError("file_not_found", f"{entry.artifact_id} has no file: its status is {entry.status}")
            with await self._stores.acquire_store(entry.target.store) as store:
                if not store.supports_method("read"):
                    raise SettingsError(f"a link needs a `read` method, which {type(store.adapter).__name__} lacks")
        try:
            await self._reader.open_entry(entry)
        except FileNotFoundError:
            raise DeliveryError("file_not_found", f"{entry.artifact_id} has no file in its store") from None
        return row
