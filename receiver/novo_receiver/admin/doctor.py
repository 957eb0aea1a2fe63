"""`doctor`'s checks."""

import asyncio
import base64
import secrets
from collections.abc import Awaitable, Iterable
from contextlib import aclosing
from typing import Literal, NamedTuple

import httpx

from novo_adapters import FsspecAdapter
from novo_adapters._support import MIB
from novo_adapters._support.redact import describe_error
from novo_adapters._support.temporary import is_in_memory
from novo_receiver.admin.health import HealthChecker, describe_store_error
from novo_receiver.admin.outage_impact import can_acknowledge_during_outage, describe_outage_impact, is_same_location
from novo_receiver.admin.views import format_iso_time
from novo_receiver.client import NovoClient, NovoError
from novo_receiver.client.http import create_http_client
from novo_receiver.client.webhook import WebhookError
from novo_receiver.delivery.http_hook import PING_TYPE, HttpHook
from novo_receiver.errors import LedgerCorrupt, SettingsError
from novo_receiver.limits import Limits
from novo_receiver.protocol.delivery import PROBE_BODY
from novo_receiver.protocol.links import DEFAULT_STORE, Link, LinkSigner
from novo_receiver.protocol.routes import RESULTS_PATH
from novo_receiver.protocol.signature import SignatureScheme
from novo_receiver.reconciliation.consistency import ConsistencyChecker
from novo_receiver.settings import Settings
from novo_receiver.storage.client import StoreClient
from novo_receiver.storage.fallback_config import FALLBACK_SETTING

Result = Literal["ok", "note", "FAIL"]


class Finding(NamedTuple):
    result: Result
    check: str
    detail: str


async def run_diagnostics(
    settings: Settings, health: HealthChecker, checker: ConsistencyChecker, api: NovoClient | None
) -> list[Finding]:
    migration_error = await health.migrate_ledger()
    stores, ledger, *others = await asyncio.gather(
        health.check_stores(),
        _run_check("ledger", _check_ledger(health, migration_error)),
        _run_check("holding", _check_fallback(settings, health)),
        _run_check("api", _check_api(api)),
        _run_check("public url", _check_public_url(settings)),
        _run_check("before_save", _check_http_hook(settings)),
    )
    comparison = []
    if ledger[0].result == "ok" and not any(stores.values()):
        timeout = settings.limits.doctor_comparison_timeout
        comparison = await _run_check("known files", _check_known_files(checker, timeout))
    return [
        Finding("ok", "settings", "complete"),
        *(_describe_store_check(store, error) for store, error in stores.items()),
        *ledger,
        *comparison,
        *(finding for findings in others for finding in findings),
        *await _run_check("memory", _check_memory(settings, health)),
        *await _run_check("held now", _describe_held_totals(health)),
        *_omit_repeated_findings(_check_outage_impact(settings, store, health) for store in stores),
    ]


async def _run_check(name: str, check: Awaitable[Finding | list[Finding]]) -> list[Finding]:
    """Report an unexpected error as a finding, so that the other checks still run."""
    try:
        result = await check
    except Exception as error:
        return [Finding("FAIL", name, f"the check raised {describe_error(error)}")]
    return [result] if isinstance(result, Finding) else result


def _describe_store_check(store: StoreClient, error: Exception | None) -> Finding:
    check = "storage" if store.name == DEFAULT_STORE else f"store {store.name}"
    adapter_class = type(store.adapter)
    if error:
        return Finding("FAIL", check, describe_store_error(store, error))
    if not store.supports_method("check"):
        return Finding("note", check, f"not tried: {adapter_class.__name__} has no `check` method")
    if store.metadata and store.metadata.is_immutable:
        return Finding("note", check, "wrote and read a file. A retention policy prevents deletes")
    if adapter_class.check is FsspecAdapter.check:
        return Finding("ok", check, "wrote, read and deleted a file")
    return Finding("ok", check, "the adapter's `check` passed")


async def _check_ledger(health: HealthChecker, migration_error: Exception | None) -> Finding:
    error = migration_error or await health.check_ledger() or await health.check_ledger_integrity()
    if isinstance(error, SettingsError | LedgerCorrupt):
        return Finding("FAIL", "ledger", str(error))
    if error:
        return Finding(
            "FAIL", "ledger", f"{describe_error(error)}. Start the database, or correct NOVO_RECEIVER_LEDGER"
        )
    return Finding("ok", "ledger", "readable and writable")


async def _check_known_files(checker: ConsistencyChecker, max_duration: float) -> list[Finding]:
    check = "known files"
    try:
        async with asyncio.timeout(max_duration):
            issues = await checker.find_issues()
    except TimeoutError:
        problem = f"not known: comparing the store with the ledger takes over {max_duration:g} s"
        return [Finding("note", check, f"{problem}. Run `novo-receiver ledger rebuild` once, which has no limit")]
    if not issues:
        return [Finding("ok", check, "no file was found that the ledger does not know")]
    return [Finding("FAIL" if issue.is_confirmed else "note", check, issue.text) for issue in issues]


async def _check_fallback(settings: Settings, health: HealthChecker) -> Finding:
    fallback = health.fallback
    if fallback is None and settings.fallback is None:
        return Finding("note", "holding", f"off: a custom ledger holds nothing, and {FALLBACK_SETTING} is not set")
    if fallback is None:
        return Finding("note", "holding", f"off: {FALLBACK_SETTING} is none")
    error = await health.check_fallback()
    if error is None:
        return Finding("ok", "holding", f"in {fallback.config.description}")
    if fallback.config.is_user_configured:
        return Finding("FAIL", "holding", describe_store_error(fallback.store, error))
    problem = f"nothing can be held in {fallback.config.description}: {describe_error(error)}"
    return Finding("FAIL", "holding", f"{problem}. Fix that, or set {FALLBACK_SETTING}")


async def _check_memory(settings: Settings, health: HealthChecker) -> list[Finding]:
    """There is no finding if there is no memory limit and temporary files work."""
    remedy = "Set TMPDIR to a writable directory on disk"
    if error := await health.check_temporary_directory():
        return [Finding("FAIL", "temp files", f"{error}, so large deliveries can be refused. {remedy}")]
    if settings.limits.memory_limit is None:
        return []
    source = "NOVO_RECEIVER_MEMORY_LIMIT" if settings.memory_limit else "the container"
    summary = f"limited to {settings.limits.memory_limit // MIB} MiB by {source}"
    directory = await health.find_temporary_directory()
    if is_in_memory(directory):
        return [Finding("note", "memory", f"{summary}, but files in {directory} use memory beyond that. {remedy}")]
    return [Finding("ok", "memory", summary)]


async def _describe_held_totals(health: HealthChecker) -> list[Finding]:
    """It is omitted if the ledger is down, which the ledger's own finding reports."""
    try:
        totals = await health.get_held_totals()
    except Exception:
        return []
    if totals.oldest is None:
        return [Finding("ok", "held now", "nothing")]
    amount = (
        f"deliveries: {totals.files:,}, with {totals.bytes:,} bytes, the oldest from {format_iso_time(totals.oldest)}"
    )
    if health.fallback is None:
        return [Finding("FAIL", "held now", f"{amount}. Set {FALLBACK_SETTING} as it was, or they are never stored")]
    findings = [Finding("note", "held now", f"{amount}. See `novo-receiver deliveries list --held`")]
    if stuck := await health.find_stuck_delivery():
        problem = f"{stuck.artifact_id} keeps failing, and its store is not the cause: {stuck.errors[-1].message}"
        findings.append(Finding("FAIL", "stuck", f"{problem}. Fix the hook or adapter, or delete the delivery"))
    return findings


def _omit_repeated_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Most stores have the same impact, which is stated for the first of them."""
    first_by_detail: dict[str, Finding] = {}
    for finding in findings:
        first_by_detail.setdefault(finding.detail, finding)
    return list(first_by_detail.values())


def _check_outage_impact(settings: Settings, store: StoreClient, health: HealthChecker) -> Finding:
    check = "outage" if store.name == DEFAULT_STORE else f"outage of {store.name}"
    config = health.fallback.config if health.fallback else None
    if config and config.is_user_configured and is_same_location(store.adapter, config.adapter):
        problem = f"{FALLBACK_SETTING} is in the same location as {store.setting}, so both would be down"
        return Finding("FAIL", check, f"{problem}, and files could be lost. Name another disk or bucket")
    result: Result = "ok" if can_acknowledge_during_outage(store.adapter, config) else "note"
    return Finding(result, check, describe_outage_impact(settings, store.adapter, config))


async def _check_api(api: NovoClient | None) -> Finding:
    if api is None:
        return Finding("note", "api", "NOVO_API_URL is not set: no fresh download URLs, rescue or `handlers` commands")
    try:
        page = await api.result_handlers.list()
    except NovoError as error:
        setting = "NOVO_API_KEY" if error.status in (401, 403) else "NOVO_API_URL"
        return Finding("FAIL", "api", f"{error}. Check {setting}")
    return Finding("ok", "api", f"the key works; handlers registered: {len(page.data)}")


async def _check_http_hook(settings: Settings) -> Finding | list[Finding]:
    """Ping with the configured secrets and with a random one. A backend must accept only the first."""
    url = settings.before_save_url
    if url is None:
        return []
    check = "before_save"
    variable = "NOVO_RECEIVER_BEFORE_SAVE_URL"
    random_secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    try:
        status = await _ping_http_hook(url, settings.before_save_secret, settings.limits)
    except WebhookError as error:
        return Finding("FAIL", check, f"{variable} did not respond ({error}). Start the backend, or correct the URL")
    try:
        wrong_secret_status = await _ping_http_hook(url, [random_secret], settings.limits)
    except WebhookError:  # The backend's verification raised, and closed the connection.
        wrong_secret_status = None

    if status in (200, 204) and wrong_secret_status in (200, 204):
        return Finding("note", check, f"{variable} also accepts a wrong signature. Verify it in the backend")
    if status in (200, 204):
        return Finding("ok", check, f"{variable} accepts our signature, and rejects a wrong one")
    problem = f"{variable} responded with HTTP {status}"
    if status in (400, 422) and wrong_secret_status in (401, 403):
        return Finding("note", check, f"{problem}, but accepts our signature. Respond to `{PING_TYPE}` with 204")
    remedy = f"Check the URL, and that the backend responds to `{PING_TYPE}` with 204"
    if status in (400, 401, 403, 500):  # What backends return for a signature mismatch.
        remedy = f"Give the backend the same NOVO_RECEIVER_BEFORE_SAVE_SECRET. {remedy}"
    return Finding("FAIL", check, f"{problem}. {remedy}")


async def _ping_http_hook(url: str, signing_secrets: list[str], limits: Limits) -> int:
    async with aclosing(HttpHook(url, signing_secrets, limits)) as hook:
        return await hook.ping()


async def _check_public_url(settings: Settings) -> Finding:
    url = settings.public_url
    check = "public url"
    if url is None:
        return Finding("note", check, "NOVO_RECEIVER_PUBLIC_URL is not set: responses have no signed link")
    remedy = "Start `novo-receiver serve`, and check the proxy and NOVO_RECEIVER_PUBLIC_URL"
    link = LinkSigner(url, settings.link_key).build_url(
        Link("doctor's probe", "doctor.txt", "doctor.txt", "text/plain")
    )
    try:
        async with create_http_client(settings.limits) as client:
            response = await client.get(str(link))
            probed = await probe_receiver(client, url + RESULTS_PATH, settings.secret, settings.signature_scheme)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return Finding("FAIL", check, f"{url} did not respond ({type(error).__name__}). {remedy}")
    # The link names no store. Only a receiver that accepts its signature gets as far as saying so.
    if '"link_invalid"' in response.text:
        return Finding("FAIL", check, f"{url} refuses our links. Give it the same NOVO_RECEIVER_LINK_KEY")
    if '"file_not_found"' not in response.text:
        return Finding("FAIL", check, f"{url} responded {response.status_code}, but not as a receiver. {remedy}")
    if '"signature_mismatch"' in probed.text:  # any other refusal may be a proxy's that passes only links
        return Finding("FAIL", check, f"{url} refuses our signature. Give it the same NOVO_RECEIVER_SECRET")
    return Finding("ok", check, f"{url} reaches a receiver that has this link key")


async def probe_receiver(client: httpx.AsyncClient, url: str, secret: str, scheme: SignatureScheme) -> httpx.Response:
    """Ask a running receiver whether it accepts `secret`. Nothing is stored."""
    request_id = f"probe_{secrets.token_hex(8)}"
    headers = {
        "Content-Type": "application/json",
        "Novo-Request-Id": request_id,
        "Novo-Signature": scheme.sign(PROBE_BODY, secret, request_id=request_id),
    }
    return await client.post(url, content=PROBE_BODY, headers=headers)
