"""Copies a delivery's content to the fallback store: after a failure, or early, while its attempt is still running.

Novo does not retry, so content that exists only in this process must not wait for a failure that a kill may preempt.
"""

import asyncio
import contextvars
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from novo_adapters import AdapterError, Artifact
from novo_adapters._support.loops import LoopLocal, TaskSet
from novo_adapters._support.redact import describe_error
from novo_receiver.content import ArtifactFactory
from novo_receiver.delivery.attempt import Attempt
from novo_receiver.ledger import LedgerEntry, state
from novo_receiver.limits import Limits
from novo_receiver.protocol.delivery import RetainedContent, UrlContent
from novo_receiver.reconciliation.journal import Journal
from novo_receiver.storage.fallback import FallbackStore, FallbackTier, NotHeld
from novo_receiver.telemetry.log import log, log_limited


@dataclass(slots=True)
class _Progress:
    started_at: float
    changed_at: float
    position: tuple[int, int] = (0, 0)
    """The numbers of steps finished and of chunks read."""


class ContentHolder:
    def __init__(
        self,
        artifacts: ArtifactFactory,
        fallback: FallbackStore,
        journal: Journal,
        limits: Limits,
        *,
        requires_app: bool,
    ) -> None:
        self.fallback = fallback
        self.is_shutting_down = False
        """Set it to hold the content of every attempt that is running, or that starts later."""
        self._artifacts = artifacts
        self._journal = journal
        self._limits = limits
        self._requires_app = requires_app
        self._watched = LoopLocal[dict[Attempt, _Progress]](dict)
        self._watchdog = TaskSet()
        self._removals = TaskSet()

    # After a failure

    async def hold(self, attempt: Attempt, *, pin_location: bool, is_store_failure: bool) -> None:
        """Add a held copy to the attempt's entry, unless no tier accepts one. Bad content raises as in any save."""
        self._watched.get().pop(attempt, None)
        if attempt.early_copy:
            await asyncio.wait([attempt.early_copy])
        lease = attempt.lease
        lease.entry = state.set_retry_source(lease.entry, attempt.delivery, requires_app=self._requires_app)
        if attempt.can_fetch_again and not attempt.is_recorded and not attempt.early_copy:
            await self._journal.append_anywhere(lease.entry, attempt.artifact)  # A kill may interrupt the download.
        sidecar = state.create_sidecar(lease.entry, pin_location=pin_location)
        try:
            sidecar = await self._copy(attempt, sidecar, is_store_failure=is_store_failure)
        except NotHeld as error:
            log(logging.ERROR, "not_held", artifact_id=attempt.artifact.id, cause=describe_error(error))
            return
        lease.entry = state.hold(lease.entry, sidecar, time.time())
        attempt.report.record_step("hold")

    # While an attempt is running

    def watch(self, attempt: Attempt) -> None:
        """Hold its content at the first store error, when it stops making progress, and at shutdown."""
        now = time.monotonic()
        watched = self._watched.get()
        if not watched and not self._watchdog:
            contextvars.Context().run(self._watchdog.start, self._run_watchdog())
        watched[attempt] = _Progress(now, now)

    async def unwatch(self, attempt: Attempt) -> None:
        """Call before the content's memory is freed. What has been copied stays."""
        self._watched.get().pop(attempt, None)
        if attempt.early_copy:
            attempt.early_copy.cancel()
            await asyncio.wait([attempt.early_copy])

    def release(self, fingerprint: str) -> None:
        """Remove a copy in the background, so that a slow fallback store does not delay the response."""
        self._removals.start(self.fallback.release(fingerprint))

    async def prefer_early_copy(self, attempt: Attempt) -> None:
        """Read a download from its early copy, which may have used up a single-use URL."""
        if attempt.early_copy is None or not isinstance(attempt.delivery.content, UrlContent):
            return
        await asyncio.wait([attempt.early_copy])
        if attempt.held_tiers:
            artifact = attempt.artifact
            content = RetainedContent(UrlContent.kind, partial(self.fallback.read, artifact.id, 0, artifact.size))
            copy = self._artifacts.create_artifact(replace(attempt.delivery, content=content))
            attempt.artifact = replace(artifact, _content=copy._content)

    async def aclose(self) -> None:
        await self._watchdog.cancel()
        await self._removals.wait_or_cancel(self._limits.background_shutdown_timeout)
        self.is_shutting_down = False

    async def _run_watchdog(self) -> None:
        """One periodic scan costs a healthy delivery less than a timer of its own."""
        watched = self._watched.get()
        while True:
            await asyncio.sleep(self._limits.stall_check_interval)
            if not watched:
                return
            for attempt, progress in list(watched.items()):
                if self._is_at_risk(attempt, progress):
                    del watched[attempt]
                    attempt.early_copy = asyncio.create_task(self._copy_early(attempt))

    def _is_at_risk(self, attempt: Attempt, progress: _Progress) -> bool:
        if attempt.can_fetch_again and attempt.is_recorded:
            return False
        now = time.monotonic()
        content = attempt.artifact._content
        position = (attempt.report.step_count, content.chunk_count)
        is_downloading = content.is_waiting_for_source and isinstance(attempt.delivery.content, UrlContent)
        if position != progress.position or is_downloading:
            progress.position = position
            progress.changed_at = now - self._limits.stall_check_interval
        has_store_failed = attempt.store is not None and attempt.store.last_write_error_at >= progress.started_at
        is_stalled = now - progress.changed_at >= self._limits.stall_timeout
        return has_store_failed or is_stalled or self.is_shutting_down

    async def _copy_early(self, attempt: Attempt) -> None:
        """The row is not changed. After a kill, the retry of its expired lease finds the sidecar."""
        entry = state.set_retry_source(attempt.entry, attempt.delivery, requires_app=self._requires_app)
        if attempt.can_fetch_again:  # Only the record of the download is at risk.
            with suppress(AdapterError):
                await self._journal.append_anywhere(entry, attempt.artifact)
            return
        is_waiting_for_store = attempt.store is not None and not attempt.is_saved
        try:
            sidecar = state.create_sidecar(entry, pin_location=False)
            await self._copy(attempt, sidecar, is_store_failure=is_waiting_for_store)
        except NotHeld as error:
            log_limited(logging.WARNING, "not_held", artifact_id=attempt.artifact.id, cause=describe_error(error))
        except Exception:  # The content is bad, which the attempt finds out by itself.
            return

    # Copying

    async def _copy(self, attempt: Attempt, sidecar: LedgerEntry, *, is_store_failure: bool) -> LedgerEntry:
        """Copy to the primary tier, and also to the last resort if that fails or stalls. Return the sidecar."""
        # A hook that always raises must not fill the space that an outage of the store needs.
        is_low_priority = attempt.can_fetch_again or not is_store_failure
        copy_to = partial(self._copy_to_tier, attempt, is_low_priority=is_low_priority)
        last_resort = self.fallback.last_resort
        if last_resort is None or attempt.can_fetch_again:
            return await copy_to(self.fallback.primary, sidecar)

        primary_copy = asyncio.create_task(copy_to(self.fallback.primary, sidecar))
        local_sidecar = None
        try:
            await asyncio.wait([primary_copy], timeout=self._limits.stall_timeout)
            if not primary_copy.done() or isinstance(primary_copy.exception(), NotHeld):
                with suppress(NotHeld):  # No link is served from it, so it pins no location.
                    local_sidecar = await copy_to(last_resort, state.create_sidecar(sidecar, pin_location=False))
            primary_sidecar = await primary_copy
        except NotHeld:
            if local_sidecar is None:
                raise
            return local_sidecar
        finally:
            primary_copy.cancel()
            await asyncio.gather(primary_copy, return_exceptions=True)
        if last_resort in attempt.held_tiers:
            attempt.held_tiers.remove(last_resort)
            with suppress(AdapterError, OSError):
                await last_resort.remove(attempt.artifact.id)
        return primary_sidecar

    async def _copy_to_tier(
        self, attempt: Attempt, tier: FallbackTier, sidecar: LedgerEntry, *, is_low_priority: bool
    ) -> LedgerEntry:
        artifact = await self._create_independent_artifact(attempt)
        sidecar = state.set_content_info(sidecar, attempt.delivery.name, artifact.size, artifact.sha256)
        if tier not in attempt.held_tiers or not await tier.has_content(artifact):
            with await self._artifacts.reserve_memory(artifact, tier.store.memory):
                await tier.write_content(artifact, is_low_priority=is_low_priority)
            attempt.held_tiers.append(tier)
        sidecar = await tier.write_sidecar(artifact, sidecar)
        if not attempt.is_recorded:
            await self._journal.append_beside_copy(state.recover_from_sidecar(sidecar, time.time()), artifact, tier)
        return sidecar

    async def _create_independent_artifact(self, attempt: Attempt) -> Artifact:
        """An artifact supports one save at a time, and the attempt's own may be in use."""
        artifact = self._artifacts.create_artifact(attempt.delivery)
        artifact = await self._artifacts.resolve_size_and_digest(attempt.delivery, artifact)
        return replace(artifact, labels=attempt.artifact.labels)
