"""The operations on deliveries that the API and the console share."""

from starlette.requests import Request
from starlette.responses import Response

from novo_adapters.names import sanitize_media_type
from novo_receiver.admin.deletion import Records
from novo_receiver.admin.deliveries import Deliveries
from novo_receiver.admin.filters import Filters, RecordPage, Selection, build_query, read_page
from novo_receiver.admin.indeterminate import Caller
from novo_receiver.errors import DeliveryError
from novo_receiver.ledger import DeliveryState, Ledger, Record, state
from novo_receiver.protocol.links import Link
from novo_receiver.storage.reader import ArtifactReader, OpenFile
from novo_receiver.web.serving import FileServer


class Actions:
    def __init__(self, deliveries: Deliveries, ledger: Ledger, reader: ArtifactReader) -> None:
        self.deliveries = deliveries
        self._ledger = ledger
        self._reader = reader

    async def list_page(self, filters: Filters, limit: int, cursor: str | None) -> RecordPage:
        return await read_page(self._ledger, Selection(build_query(filters, limit)), limit, cursor)

    async def get_record(self, artifact_id: str) -> Record:
        record = await self.deliveries.get(artifact_id)
        if record is None:
            raise DeliveryError("delivery_not_found", "the ledger has no delivery with this artifact id")
        return record

    async def get_record_by_key(self, ledger_key: str) -> Record:
        """Unlike an artifact id, `ledger_key` identifies exactly one row, and a retry never changes it."""
        record = await self._ledger.get(ledger_key)
        if record is None:
            raise DeliveryError("delivery_not_found", "the ledger has no such delivery. It may have been deleted")
        return record

    async def open_file(self, record: Record, first_bytes: int) -> OpenFile:
        entry = state.from_record(record)
        if entry.state is DeliveryState.DELETING or not (record.held or record.storage_key):
            raise DeliveryError("file_not_found", f"the delivery has no file to read: its status is {record.status}")
        try:
            return await self._reader.open_entry(entry, first_bytes)
        except FileNotFoundError:
            raise DeliveryError("file_not_found", "the delivery's file is not in its store") from None

    async def serve_file(
        self, server: FileServer, request: Request, record: Record, *, download: bool = False
    ) -> Response:
        with server.reserve_first_read(request, record.store or "") as reservation:
            file = await self.open_file(record, reservation.size)
        key = record.storage_key or record.fingerprint  # A held file may have no storage key yet.
        media_type = sanitize_media_type(record.media_type)  # Release 0.1 could record a type with an unclosed quote.
        link = Link(record.store or "", key, record.filename, media_type, name=record.name, download=download)
        return await server.serve(request, link, file)

    async def delete_selected(self, filters: Filters, records: Records, caller: Caller) -> int:
        return await self.deliveries._with_caller(caller)._delete_selected(filters, records)

    async def delete_matching(self, filters: Filters, caller: Caller) -> int:
        return await self.deliveries._with_caller(caller).delete_matching(**filters)
