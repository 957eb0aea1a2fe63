"""Checks whether the stores and the ledger work now, for `/readyz`, `serve`, `doctor` and the console."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NamedTuple

from novo_adapters import AdapterError, StorageUnavailable
from novo_adapters._support.redact import describe_error
from novo_adapters._support.temporary import TemporaryFile, list_temporary_directories
from novo_adapters._support.threads import run_in_thread
from novo_receiver.delivery.failures import is_stuck
from novo_receiver.delivery.hooks import HookRunner
from novo_receiver.errors import SettingsError
from novo_receiver.ledger import PAGE_SIZE, FailOpenLedger, Query, Record, state
from novo_receiver.ledger.base import HeldTotals
from novo_receiver.limits import Limits
from novo_receiver.reconciliation.markers import Markers
from novo_receiver.storage.client import StoreClient
from novo_receiver.storage.fallback import FALLBACK_NAME, FallbackStore
from novo_receiver.storage.registry import StoreRegistry, describe_adapter
from novo_receiver.telemetry.log import log

OUTAGE_ERRORS = (StorageUnavailable, TimeoutError, ConnectionError)
STORAGE_REMEDY = "Check that it exists, and that this process may write, read and delete there"


class ComponentHealth(NamedTuple):
    component: str
    """As `/readyz` names it."""
    title: str
    description: str
    error: Exception | None


@dataclass(kw_only=True)
class HealthChecker:
    """Each check returns its exception, or None."""

    ledger: FailOpenLedger
    stores: StoreRegistry
    fallback: FallbackStore | None
    markers: Markers
    hooks: HookRunner
    limits: Limits

    async def check_stores(self) -> dict[StoreClient, Exception | None]:
        errors = await asyncio.gather(*(self._capture_error(store.check()) for store in self.stores))
        return dict(zip(self.stores, errors, strict=True))

    async def check_ledger(self) -> Exception | None:
        return await self._capture_error(self.ledger.check())

    async def migrate_ledger(self) -> Exception | None:
        """Open the ledger. If that starts a long migration, wait with no timeout, since closing would roll it back."""
        with suppress(Exception):  # `check_ledger` reports an outage or a wrong setting.
            async with asyncio.timeout(self.limits.ledger_timeout):
                await self.ledger.delegate.get("")
        try:
            await self.ledger.delegate.wait_for_migration()
        except Exception as error:
            return error
        return None

    async def check_ledger_integrity(self) -> Exception | None:
        """It has no timeout, because it reads the whole ledger."""
        try:
            await self.ledger.delegate.check_integrity()
        except Exception as error:
            return error
        return None

    async def check_fallback(self) -> Exception | None:
        if self.fallback is None:
            return None
        error = await self._capture_error(self.fallback.primary.check())
        return error or await self._capture_error(self.markers.check_fallback_owner())

    async def check_temporary_directory(self) -> Exception | None:
        return await self._capture_error(self.find_temporary_directory())

    async def find_temporary_directory(self) -> str:
        """Return the directory that a large body would be spooled to. Raise `OSError` if none is usable."""
        return await run_in_thread(_write_temporary_file, self.limits)

    async def get_held_totals(self) -> HeldTotals:
        async with asyncio.timeout(self.limits.health_check_timeout):
            return await self.ledger.delegate.get_held_totals()

    async def count_waiting(self) -> int:
        return await self.ledger.delegate.count_waiting()

    async def find_stuck_delivery(self) -> Record | None:
        """Return a held delivery that waiting will not finish, such as one whose hook always raises."""
        async for record in self.ledger.delegate.scan(Query(held=True, limit=PAGE_SIZE)):
            if is_stuck(state.from_record(record), self.limits):
                return record
        return None

    async def check_components(self) -> list[ComponentHealth]:
        """The hooks and the temporary directory are listed only while they fail."""
        store_errors, ledger_error, fallback_error = await self._check_all()
        components = [_create_store_health(store, error) for store, error in store_errors.items()]
        components.append(ComponentHealth("ledger", "Ledger", self.ledger.delegate.describe(), ledger_error))
        if self.fallback:
            description = self.fallback.config.held_in or self.fallback.config.description
            components.append(ComponentHealth("holding", "Fallback store", description, fallback_error))
        if stalled_hooks := self.hooks.list_stalled():
            error = TimeoutError(f"{' and '.join(stalled_hooks)} did not return")
            components.append(ComponentHealth("hooks", "Hooks", "", error))
        if temporary_error := await self.check_temporary_directory():
            components.append(ComponentHealth("temporary_directory", "Temporary directory", "", temporary_error))
        return components

    async def check_readiness(self) -> dict[str, Exception | None]:
        """Return each component's first error."""
        errors: dict[str, Exception | None] = {}
        for health in await self.check_components():
            errors[health.component] = errors.get(health.component) or health.error
        return errors

    def add_store_outages(self, components: Sequence[ComponentHealth]) -> list[ComponentHealth]:
        """Add the stores whose circuit breaker has tripped. Dynamic stores are too many to check each."""
        components_by_title = {component.title: component for component in components}
        for store in [*self.stores, *self.stores.list_open_dynamic_stores()]:
            if cause := store.breaker.cause:
                outage = _create_store_health(store, StorageUnavailable(cause))
                checked = components_by_title.get(outage.title)
                if checked is None or checked.error is None:
                    components_by_title[outage.title] = outage
        return list(components_by_title.values())

    async def check_before_start(self) -> None:
        """Raise `SettingsError` for a wrong setting. An outage stops no running server, and so no new one."""
        store_errors, ledger_error, fallback_error = await self._check_all()
        if self.fallback and self.fallback.config.is_user_configured:
            store_errors[self.fallback.store] = fallback_error
        elif fallback_error and not ledger_error:
            log(logging.ERROR, "store_unavailable", store=FALLBACK_NAME, cause=describe_error(fallback_error))
        for store, error in store_errors.items():
            if isinstance(error, OUTAGE_ERRORS):
                store.record_failed_check(error)
            elif error:
                raise SettingsError(describe_store_error(store, error))
        if isinstance(ledger_error, SettingsError):
            raise ledger_error
        if ledger_error:
            log(logging.ERROR, "ledger_unavailable", cause=describe_error(ledger_error))
        if not fallback_error:  # Before this receiver is ready. The background loop repeats it after an error.
            await self._capture_error(self.markers.claim_fallback())

    async def _check_all(self) -> tuple[dict[StoreClient, Exception | None], Exception | None, Exception | None]:
        return await asyncio.gather(self.check_stores(), self.check_ledger(), self.check_fallback())

    async def _capture_error(self, check: Awaitable[object]) -> Exception | None:
        try:
            async with asyncio.timeout(self.limits.health_check_timeout):
                await check
        except TimeoutError:
            return TimeoutError(f"no response in {self.limits.health_check_timeout:g} s")
        except Exception as error:
            return error
        return None


def _create_store_health(store: StoreClient, error: Exception | None) -> ComponentHealth:
    return ComponentHealth("storage", f"Store “{store.name}”", describe_adapter(store.adapter), error)


def _write_temporary_file(limits: Limits) -> str:
    prefer_disk = limits.memory_limit is not None
    try:
        with closing(TemporaryFile(prefer_disk=prefer_disk, min_free_bytes=limits.min_free_temporary_bytes)) as file:
            file.append(b"probe")
            return file.directory
    except OSError as error:
        directories = ", ".join(map(os.path.abspath, list_temporary_directories(prefer_disk=prefer_disk)))
        raise OSError(f"each of {directories} is full or not writable ({error.strerror})") from None


def describe_store_error(store: StoreClient, error: Exception) -> str:
    if isinstance(error, SettingsError):
        return str(error)
    cause = error if isinstance(error, AdapterError) else describe_error(error)
    return f"{store.setting} cannot be used: {cause}. {STORAGE_REMEDY}"
