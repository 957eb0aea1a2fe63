"""Constructs one receiver's components, gives each its dependencies, and closes them in order."""

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

import httpx

from novo_adapters._support.redact import describe_error
from novo_receiver.admin.attention import AttentionMonitor
from novo_receiver.admin.deletion import Deleter
from novo_receiver.admin.deliveries import Deliveries
from novo_receiver.admin.health import HealthChecker
from novo_receiver.admin.rejections import Rejections
from novo_receiver.admin.retries import Retrier
from novo_receiver.admin.verification import Verifier
from novo_receiver.background.event import OnEvent, build_event
from novo_receiver.background.events import EventDispatcher
from novo_receiver.background.loop import BackgroundLoop, Job
from novo_receiver.background.scheduler import RetryScheduler
from novo_receiver.client import NovoClient
from novo_receiver.content import ArtifactFactory, EgressPolicy
from novo_receiver.delivery.deduplicator import Deduplicator
from novo_receiver.delivery.failures import FailureHandler
from novo_receiver.delivery.holder import ContentHolder
from novo_receiver.delivery.hooks import HookRunner
from novo_receiver.delivery.processor import DeliveryProcessor
from novo_receiver.delivery.responses import ResponseBuilder
from novo_receiver.delivery.retry import RetryProcessor
from novo_receiver.ledger import FailOpenLedger, open_ledger
from novo_receiver.ledger.lease import LeaseManager
from novo_receiver.protocol.deployment import DeploymentIdentity
from novo_receiver.protocol.links import LinkSigner
from novo_receiver.reconciliation.consistency import ConsistencyChecker
from novo_receiver.reconciliation.journal import Journal
from novo_receiver.reconciliation.ledger_copy import LedgerCopier
from novo_receiver.reconciliation.markers import Markers
from novo_receiver.reconciliation.rebuild import Rebuilder
from novo_receiver.reconciliation.reconciler import Reconciler
from novo_receiver.reconciliation.rollback import RollbackDetector
from novo_receiver.settings import Settings
from novo_receiver.storage.fallback import open_fallback
from novo_receiver.storage.links import LinkResolver
from novo_receiver.storage.reader import ArtifactReader
from novo_receiver.storage.registry import NamedStores, StoreRegistry
from novo_receiver.telemetry.log import log
from novo_receiver.telemetry.report import Report
from novo_receiver.web.health import ReadinessEndpoint

if TYPE_CHECKING:
    from novo_receiver.telemetry.metrics import Metrics


class Components:
    """Only the entry points use this object: `Receiver`, the server and the commands."""

    def __init__(
        self,
        settings: Settings,
        *,
        named_stores: NamedStores,
        hooks: HookRunner,
        on_event: OnEvent | None,
        api_auth: httpx.Auth | None,
        http_client: httpx.AsyncClient | None,
        requires_app: bool,
    ) -> None:
        limits = settings.limits
        self.settings = settings
        self.hooks = hooks
        self.metrics: Metrics | None = None

        identity = DeploymentIdentity(settings.link_key, settings.signing_secrets)

        # Novo
        self.api = None
        if settings.api_url:
            self.api = NovoClient(
                settings.api_url, settings.api_key, auth=api_auth, http_client=http_client, _limits=limits
            )
        self._egress = EgressPolicy(settings.api_url, settings.download_hosts, http_client, limits)
        artifacts = ArtifactFactory(settings, self.api, self._egress, identity)
        self.link_signer = link_signer = LinkSigner(settings.public_url, settings.link_key)
        responses = ResponseBuilder(
            link_signer=link_signer,
            url_template=settings.url_template,
            block_template=settings.block_template,
            hooks=hooks,
        )

        # The ledger
        self.ledger = ledger = open_ledger(settings.ledger, limits)
        self._fail_open_ledger = fail_open_ledger = FailOpenLedger(ledger, limits)
        self._leases = leases = LeaseManager(fail_open_ledger, limits)

        # Storage
        self._stores = stores = StoreRegistry(settings, named_stores, ledger)
        self.fallback = fallback = open_fallback(
            settings.fallback, settings.fallback_options, ledger, stores.default.adapter, identity, limits
        )
        self.reader = reader = ArtifactReader(stores, fallback, limits)
        self.link_resolver = LinkResolver(ledger, stores, reader, limits)

        # Reconciliation
        journal = Journal(stores, fallback, identity)
        self._markers = markers = Markers(fail_open_ledger, stores, fallback, identity, limits)
        self.reconciler = reconciler = Reconciler(
            fail_open_ledger, leases, journal, markers, stores, fallback, reader, limits
        )
        fail_open_ledger.replay_backlog = reconciler.replay_backlog
        self._rollback_detector = rollback_detector = RollbackDetector(ledger, markers, identity, limits)
        reconciler.on_imported = rollback_detector.record_attempt
        self.checker = checker = ConsistencyChecker(
            ledger=ledger,
            stores=stores,
            markers=markers,
            reconciler=reconciler,
            rollback_detector=rollback_detector,
            limits=limits,
        )
        self.rebuilder = Rebuilder(
            ledger=ledger,
            stores=stores,
            journal=journal,
            markers=markers,
            reconciler=reconciler,
            checker=checker,
            artifacts=artifacts,
            build_response=responses.rebuild,
            rollback_detector=rollback_detector,
            recover_placement=hooks.recover_placement,
            has_http_hook=hooks.has_http_hook,
            has_before_save=hooks.has_before_save,
        )
        self.ledger_copier = LedgerCopier(
            source=ledger,
            stores=stores,
            fallback=fallback,
            reconciler=reconciler,
            artifacts=artifacts,
            identity=identity,
            limits=limits,
        )

        # Deliveries
        self._deduplicator = Deduplicator(fail_open_ledger, leases, limits)
        self._holder = None
        if fallback:
            self._holder = ContentHolder(artifacts, fallback, journal, limits, requires_app=requires_app)
        failures = FailureHandler(
            responses=responses,
            stores=stores,
            holder=self._holder,
            journal=journal,
            limits=limits,
            requires_app=requires_app,
        )
        self.processor = DeliveryProcessor(
            deduplicator=self._deduplicator,
            artifacts=artifacts,
            hooks=hooks,
            stores=stores,
            holder=self._holder,
            reader=reader,
            responses=responses,
            failures=failures,
            journal=journal,
            markers=markers,
            reconciler=reconciler,
            rollback_detector=rollback_detector,
            required_settings=tuple(name for name in ("before_save_url", "url_template") if getattr(settings, name)),
            requires_app=requires_app,
        )
        retry_processor = RetryProcessor(
            processor=self.processor, fallback=fallback, reader=reader, reconciler=reconciler, limits=limits
        )

        # Administration
        self.health = HealthChecker(
            ledger=fail_open_ledger, stores=stores, fallback=fallback, markers=markers, hooks=hooks, limits=limits
        )
        self.rejections = Rejections(ledger, limits)
        self.readiness = ReadinessEndpoint(self.health, limits)
        self.deleter = deleter = Deleter(
            ledger=ledger,
            rollback_detector=rollback_detector,
            leases=leases,
            stores=stores,
            fallback=fallback,
            reader=reader,
            journal=journal,
            markers=markers,
            reconciler=reconciler,
            limits=limits,
        )
        self.retrier = Retrier(
            leases=leases, processor=retry_processor, deleter=deleter, create_report=self.create_report, limits=limits
        )
        self.verifier = Verifier(
            ledger=ledger, leases=leases, stores=stores, reader=reader, markers=markers, reconciler=reconciler
        )
        self.deliveries = Deliveries(
            ledger=ledger,
            stores=stores,
            reader=reader,
            link_signer=link_signer,
            has_url_template=settings.url_template is not None,
            reconciler=reconciler,
            checker=checker,
            rebuilder=self.rebuilder,
            retrier=self.retrier,
            verifier=self.verifier,
            deleter=deleter,
            limits=limits,
        )

        # Background work
        self.events = EventDispatcher(
            settings, on_event, ledger, partial(build_event, artifacts=artifacts, reader=reader)
        )
        self.attention = AttentionMonitor(self.health, self.rejections, self.events.get_totals, limits)
        self._scheduler = RetryScheduler(ledger, leases, stores, fallback, self.retrier, limits)
        self.background = BackgroundLoop(self._list_jobs(), limits)

    def create_report(self, request_id: str) -> Report:
        return Report(request_id, self.metrics)

    def begin_shutdown(self) -> None:
        """Hold the content of the deliveries in flight, since the process may be killed before they end."""
        if self._holder:
            self._holder.is_shutting_down = True

    async def aclose(self) -> None:
        """Close what starts work first, and then what that work uses. One failure keeps nothing else open."""
        workers = [self._deduplicator, self._holder, self.background, self._scheduler, self.events, self.hooks]
        recorders = [self._markers, self._fail_open_ledger, self._rollback_detector, self._leases, self.deleter]
        connections = [self.link_resolver, self._stores, self.fallback, self._egress, self.api]
        components: list[Any] = [self.attention, *workers, self.rejections, *recorders, *connections]
        close_functions = [component.aclose for component in components if component is not None]
        for close in [*close_functions, self._fail_open_ledger.close_connections]:
            try:
                await close()
            except Exception as error:
                log(logging.WARNING, "close_failed", cause=describe_error(error))

    def _list_jobs(self) -> list[Job]:
        limits = self.settings.limits
        remove_tombstones = partial(self.ledger.remove_tombstones, limits.tombstone_retention)
        jobs = [
            Job("retries", self._scheduler.run_due, limits.background_poll_interval),
            Job("backlog", self._fail_open_ledger.replay_backlog_if_available, limits.background_poll_interval),
            Job("journal", self.reconciler.replay_journals, limits.journal_replay_interval),
            Job(
                "held_files",
                self.reconciler.import_held_files,
                limits.fallback_scan_interval,
                limits.max_scan_time_share,
            ),
            Job(
                "rollback",
                self.rebuilder.import_after_rollback,
                limits.journal_replay_interval,
                limits.max_scan_time_share,
            ),
            Job("late_writes", self.reconciler.remove_late_writes, limits.late_write_check_interval),
            Job("fallback_owner", self._markers.claim_fallback, limits.fallback_scan_interval),
            Job("credentials", self._markers.record_credentials, limits.expiry_interval),
            Job("tombstone_expiry", remove_tombstones, limits.expiry_interval),
            Job("rejections", self.rejections.flush, limits.rejection_flush_interval),
            Job("rejection_expiry", self.rejections.remove_expired, limits.expiry_interval),
            Job("compaction", self.deleter.compact_ledger_if_due, limits.background_poll_interval),
            Job("metrics", self._update_metrics, limits.metrics_interval),
            Job("metrics", self._update_readiness_metric, limits.metrics_interval),
        ]
        if outbox := self.events.outbox:
            # An idle receiver stays subscribed, so that a change by a command gets its event too.
            jobs.append(Job("event_subscriptions", outbox.renew_subscriptions, limits.background_poll_interval))
            jobs.append(Job("event_schedules", outbox.correct_schedules, limits.background_poll_interval))
            jobs.append(Job("event_expiry", outbox.remove_expired, limits.expiry_interval))
        jobs += [Job("events", sender.start_due, limits.event_poll_interval) for sender in self.events.senders]
        return jobs

    async def _update_readiness_metric(self) -> None:
        """A separate job, because `_update_metrics` fails or blocks during a ledger outage."""
        if self.metrics:
            is_ready = await self.readiness.is_ready(self.settings.limits.readiness_metric_max_age)
            self.metrics.set_ready(self, is_ready=is_ready)

    async def _update_metrics(self) -> None:
        if self.metrics:
            self.metrics.set_held(*await self.ledger.get_held_totals())
            for target, totals in (await self.events.get_totals()).items():
                self.metrics.set_events(target, *totals)
