"""Resolves a verified link to its file, and to the file's name as it was sent."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import unquote

from novo_adapters import FsspecAdapter
from novo_adapters._support.batch import Batcher
from novo_adapters.names import sanitize_media_type
from novo_receiver.circuit_breaker import CircuitBreaker
from novo_receiver.content.budget import Reservation
from novo_receiver.errors import DeliveryError
from novo_receiver.ledger import DeliveryState, Ledger, Record, state
from novo_receiver.limits import Limits
from novo_receiver.protocol.links import Link, find_artifact_id, is_permanent_link
from novo_receiver.storage.client import StoreClient
from novo_receiver.storage.reader import ArtifactReader, OpenFile
from novo_receiver.storage.registry import NoSuchStore, StoreRegistry

MAX_CACHED_NAMES = 1000
NAME_BATCH_SIZE = 64
MAX_ROWS_PER_ID = 100  # An id that a hook or an adapter chose may be shared.

T = TypeVar("T")
ReserveFirstRead = Callable[[str], Reservation]
"""Takes a store's name, and reserves memory for the bytes to read while a file is opened."""
ConsumeFile = Callable[[Link, OpenFile], Awaitable[T]]


def build_row_reference(record: Record) -> str:
    """Identify a row in an expiring link. After a delete, the ledger key alone could belong to another artifact."""
    return f"{record.key}.{record.fingerprint[-8:]}"


class LinkResolver:
    def __init__(self, ledger: Ledger, stores: StoreRegistry, reader: ArtifactReader, limits: Limits) -> None:
        self._ledger = ledger
        self._stores = stores
        self._reader = reader
        self._limits = limits
        self._names: dict[tuple[str, str], str] = {}  # A video player requests one file many times.
        self._row_look_ups = Batcher[str, list[Record]](self._find_rows, NAME_BATCH_SIZE)
        self._name_breaker = CircuitBreaker(
            lambda: ledger.get(""),
            probe_interval=limits.link_name_probe_interval,
            probe_timeout=limits.link_name_timeout,
            slow_failure_threshold=0,
        )

    async def open(self, link: Link, reserve: ReserveFirstRead, consume: ConsumeFile[T]) -> T:
        """Complete `link`, open its file and call `consume`. The file's store stays open until that returns."""
        try:
            if link.row is None:
                return await self._open_permanent(link, reserve, consume)
            return await self._open_expiring(link, link.row, reserve, consume)
        except NoSuchStore:
            raise DeliveryError("file_not_found", "the link names a store that this receiver does not have") from None
        except FileNotFoundError:
            raise DeliveryError("file_not_found", "the file has been deleted") from None

    async def aclose(self) -> None:
        await self._row_look_ups.aclose()
        await self._name_breaker.aclose()

    async def _open_permanent(self, link: Link, reserve: ReserveFirstRead, consume: ConsumeFile[T]) -> T:
        with await self._stores.acquire_store(link.store) as store:
            row_look_up = None
            if cached_name := self._names.get((link.store, link.key)):
                link.name = cached_name
            else:
                row_look_up = self._start_row_look_up(link)  # In parallel with the store's request.
            with reserve(store.name) as reservation:
                file = await self._reader.open_link(store, link.key, reservation.size)
            if row_look_up is not None:
                self._set_name(link, await row_look_up)
            return await consume(link, file)

    async def _open_expiring(
        self, link: Link, row_reference: str, reserve: ReserveFirstRead, consume: ConsumeFile[T]
    ) -> T:
        ledger_key = row_reference.partition(".")[0]
        try:
            async with asyncio.timeout(self._limits.ledger_timeout):
                record = await self._ledger.get(ledger_key)
        except Exception as error:
            raise DeliveryError("storage_unavailable", "the ledger cannot be reached") from error
        if record is None or build_row_reference(record) != row_reference:
            raise FileNotFoundError(row_reference)
        entry = state.from_record(record)
        if entry.state is DeliveryState.DELETING:
            raise FileNotFoundError(row_reference)

        link.store = record.store or ""
        link.key = record.storage_key or record.fingerprint
        link.media_type = sanitize_media_type(record.media_type)
        link.name = record.name or link.filename
        if record.store is None or entry.is_held:
            return await consume(link, await self._reader.open_entry(entry))
        with await self._stores.acquire_store(record.store) as store:
            with reserve(store.name) as reservation:
                file = await self._reader.open_entry(entry, reservation.size)
            if _may_be_public(record, store):  # A redirect would reveal the file's permanent URL.
                file = file._replace(store=None)
            return await consume(link, file)

    def _start_row_look_up(self, link: Link) -> asyncio.Future[list[Record]] | None:
        artifact_id = link.artifact_id or find_artifact_id(link.key)
        # `id=` is not signed, and a NUL in it would cause a database error that opens the circuit for every reader.
        if artifact_id is None or not artifact_id.isprintable():
            return None
        return self._row_look_ups.submit(artifact_id)

    async def _find_rows(self, artifact_ids: list[str]) -> list[list[Record]]:
        """Return the rows of each id. Without the ledger there are none, and a link opens under its safe file name."""
        rows_by_id: dict[str, list[Record]] = {artifact_id: [] for artifact_id in artifact_ids}
        if self._name_breaker.allows_request():
            try:
                async with asyncio.timeout(self._limits.link_name_timeout):
                    for record in await self._ledger.find_by_artifact_ids(list(rows_by_id), MAX_ROWS_PER_ID):
                        rows_by_id.setdefault(record.artifact_id, []).append(record)
            except Exception as error:  # Deliveries and `/readyz` report an outage.
                self._name_breaker.record_failure(error, duration=math.inf)
            else:
                self._name_breaker.record_success()
        return [rows_by_id[artifact_id] for artifact_id in artifact_ids]

    def _set_name(self, link: Link, records: list[Record]) -> None:
        location = (link.store, link.key)
        for record in records:
            if (record.store, record.storage_key) == location or location in state.from_record(record).locations:
                if len(self._names) >= MAX_CACHED_NAMES:
                    self._names.clear()
                self._names[location] = record.name
                link.name = record.name or link.filename
                return


def _may_be_public(record: Record, store: StoreClient) -> bool:
    """Return whether the response's URL may be the store's own, and not a signed link or an application's route."""
    if is_permanent_link(record.url, record.storage_key):
        return False
    has_default_url = getattr(type(store.adapter), "url", None) is FsspecAdapter.url
    has_default_save = type(store.adapter).save is FsspecAdapter.save
    if record.url is None or not (has_default_url and has_default_save):
        return True
    stored_name = (record.storage_key or "").rpartition("/")[2]
    return stored_name in unquote(record.url)  # `after_save` may have built it from the key.
