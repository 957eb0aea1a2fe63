"""The ledger as deliveries use it. An outage of the ledger fails no export."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import TypeVar

from novo_adapters._support.batch import Batcher
from novo_adapters._support.redact import describe_error
from novo_adapters._support.timers import Timeout
from novo_receiver.circuit_breaker import CircuitBreaker
from novo_receiver.errors import DeliveryDeleted, LedgerUnavailable
from novo_receiver.ledger.base import Ledger
from novo_receiver.ledger.record import Record, decode_envelope
from novo_receiver.limits import Limits
from novo_receiver.telemetry.log import log, log_limited

T = TypeVar("T")

MAX_BATCH_SIZE = 64
MAX_PUT_ATTEMPTS = 3

PutResult = Record | DeliveryDeleted | ValueError


class FailOpenLedger:
    """Returns None instead of raising or waiting longer than `ledger_timeout`."""

    def __init__(self, delegate: Ledger, limits: Limits) -> None:
        self.delegate = delegate
        """The ledger itself, whose calls raise."""
        self.backlog: deque[Record] = deque(maxlen=limits.max_backlog_records)
        """The outcomes that the ledger has missed. The reconciler imports them."""
        self.replay_backlog: Callable[[], Awaitable[None]] | None = None
        """Called when the ledger responds again, and at shutdown."""
        self._limits = limits
        self._puts = Batcher[Record, Record | None](self._put_batch, MAX_BATCH_SIZE)
        self._breaker = CircuitBreaker(
            self._probe,
            probe_interval=limits.ledger_probe_interval,
            probe_timeout=limits.ledger_timeout,
            slow_failure_threshold=limits.ledger_slow_failure_threshold,
            on_trip=lambda error: log_limited(logging.ERROR, "ledger_unavailable", cause=describe_error(error)),
            on_close=lambda: log_limited(logging.INFO, "ledger_recovered"),
        )

    @property
    def is_available(self) -> bool:
        return self._breaker.cause is None

    def put(self, record: Record) -> Awaitable[Record | None]:
        """Write the record if `may_replace` allows it, and return the resulting row. Raises `DeliveryDeleted`."""
        return self._puts.submit(record)

    async def get(self, key: str) -> Record | None:
        return await self._call(lambda: self.delegate.get(key))

    async def take_over(self, row: Record, record: Record) -> bool | None:
        return await self._call(lambda: self.delegate.take_over(row, record))

    async def get_id(self) -> str | None:
        return await self._call(self.delegate.get_id)

    def peek(self, key: str) -> Record | None:
        try:
            return self.delegate.peek(key)
        except Exception:  # The `put` that follows gets the same error, and logs it.
            return None

    async def check(self) -> None:
        """Raise unless deliveries are being recorded."""
        await self.delegate.check()
        if not self.is_available:
            raise LedgerUnavailable(f"a ledger write failed; {len(self.backlog)} records await replay")

    async def replay_backlog_if_available(self) -> None:
        if self.backlog and self.replay_backlog and self.is_available:
            await self.replay_backlog()

    async def aclose(self) -> None:
        if self.backlog and self.replay_backlog:
            with suppress(Exception):
                async with asyncio.timeout(self._limits.ledger_timeout):
                    await self.replay_backlog()
        await self._puts.aclose()
        await self._breaker.aclose()

    async def close_connections(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.ledger_timeout):
                await self.delegate.aclose()

    async def _call(self, operation: Callable[[], Awaitable[T]]) -> T | None:
        if not self._breaker.allows_request():
            return None
        started_at = time.monotonic()
        try:
            with Timeout(self._limits.ledger_timeout):
                return await operation()
        except Exception as error:
            self._breaker.record_failure(error, duration=time.monotonic() - started_at)
            return None

    async def _probe(self) -> None:
        await self.delegate.get("")
        self._breaker.record_response()
        if self.replay_backlog:
            await self.replay_backlog()

    async def _put_batch(self, records: list[Record]) -> Sequence[Record | DeliveryDeleted | None]:
        results = await self._call(lambda: put_records(self.delegate, records))
        if results is None:
            self.backlog.extend(record for record in records if record.status != "working")
            return [None] * len(records)
        self._breaker.record_success()
        return [None if isinstance(result, ValueError) else result for result in results]


async def put_records(ledger: Ledger, records: list[Record]) -> list[PutResult]:
    """Write the records in order. Return each one's resulting row, or the reason why it has none."""
    results = []
    for run in _split_at_repeated_keys(records):
        results_by_key = await _put_isolating_errors(ledger, sorted(run, key=attrgetter("key")))
        results += [results_by_key[record.key] for record in run]
    return results


async def _put_isolating_errors(ledger: Ledger, records: list[Record]) -> dict[str, PutResult]:
    """One unstorable record is not an outage, and must not fail the others."""
    try:
        return await _put_distinct(ledger, records)
    except ValueError as error:
        if len(records) == 1:
            log(logging.ERROR, "record_refused", artifact_id=records[0].fingerprint, cause=describe_error(error))
            return {records[0].key: error}
    results: dict[str, PutResult] = {}
    for record in records:
        results |= await _put_isolating_errors(ledger, [record])
    return results


async def _put_distinct(ledger: Ledger, records: list[Record]) -> dict[str, PutResult]:
    results: dict[str, PutResult] = {}
    for _ in range(MAX_PUT_ATTEMPTS):
        rows = {row.key: row for row in await ledger.put_without_takeover(records)}
        results |= rows
        rejected = [record for record in records if not _is_written(record, rows.get(record.key))]
        if not rejected:
            return results
        results |= {record.key: DeliveryDeleted() for record in await _find_deleted(ledger, rejected, rows)}
        # The row that rejected one of these was deleted before it could be read.
        records = [record for record in rejected if record.key not in results]
        if not records:
            return results
    raise LedgerUnavailable(f"`put` returned no row for {len(records)} of its records")


def _is_written(record: Record, row: Record | None) -> bool:
    return row is not None and row.owner == record.owner and row.status == record.status


async def _find_deleted(ledger: Ledger, records: list[Record], rows: dict[str, Record]) -> list[Record]:
    deleted = []
    unexplained = []
    for record in records:
        row = rows.get(record.key)
        if row is None or row.fingerprint != record.fingerprint or row.owner == record.owner:
            unexplained.append(record)
        elif decode_envelope(row.envelope).is_deleting:
            deleted.append(record)
    tombstones = await ledger.find_tombstones([record.fingerprint for record in unexplained])
    return deleted + [record for record in unexplained if record.fingerprint in tombstones]


def _split_at_repeated_keys(records: list[Record]) -> Iterator[list[Record]]:
    """One statement may change a row only once, so a repeated key starts the next statement."""
    run: dict[str, Record] = {}
    for record in records:
        if record.key in run:
            yield list(run.values())
            run = {}
        run[record.key] = record
    yield list(run.values())
