"""Opening and migrating a ledger that release 0.1 or 0.2 wrote."""

import asyncio
import re
import secrets
import sqlite3
import time
from contextlib import aclosing, closing
from dataclasses import replace
from pathlib import Path

import psycopg
import pytest

from novo_receiver import LedgerUnavailable, Query
from novo_receiver.ledger import open_ledger, schema
from tests.compatibility import snapshots
from tests.compatibility.scenarios import DEPLOYMENTS, POSTGRES, SQLITE_DEFAULT
from tests.support.admin import run_doctor
from tests.support.databases import PASSWORD, execute
from tests.support.harness import http
from tests.support.ledgers import assert_label_usage_matches_rows
from tests.support.origin import reply
from tests.support.pinned_delivery import BODY, LINK, SHA256
from tests.support.processes import wait_until
from tests.support.serve import to_environment

pytestmark = pytest.mark.usefixtures("short_timeouts")

CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
SQLITE_SCHEMA = "SELECT type, name, sql FROM sqlite_master"
POSTGRES_SCHEMA = """
    SELECT 'table' AS type, table_name AS name, concat_ws(' ', column_name, data_type, is_nullable) AS sql
        FROM information_schema.columns WHERE table_schema = 'public'
    UNION SELECT 'index', indexname, indexdef FROM pg_indexes WHERE schemaname = 'public'
    UNION SELECT 'trigger', tgname, pg_get_triggerdef(oid) FROM pg_trigger"""

# The columns of release 0.1. Never edit them.
V1_COLUMNS = """key, fingerprint, artifact_id, status, owner, handler_id, request_id, run_id, thread_id, agent_id,
    tool_name, content_kind, filename, media_type, size, sha256, store, storage_key, answer, error_code,
    error_message, envelope, received_at, updated_at"""


class V1Database:
    """A database loaded with the schema and rows that release 0.1 wrote."""

    def __init__(self, url):
        self.url = url
        dump = Path(__file__).with_name("ledger_v1.sql").read_text("utf-8")
        if url.startswith("sqlite"):
            self.connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
            self.connection.execute("PRAGMA journal_mode = WAL")
            self.connection.executescript(dump)
        else:
            self.connection = psycopg.connect(url, autocommit=True, prepare_threshold=None)
            self.connection.execute(dump)

    def fetch_rows(self, query):
        return self.connection.execute(query).fetchall()


@pytest.fixture
def make_v1_database(tmp_path, stack):
    def make(url):
        (tmp_path / "files/.novo-tmp").mkdir(parents=True)
        database = V1Database(url)
        stack.enter_context(closing(database.connection))
        return database

    return make


async def open_concurrently(url, count=1):
    ledgers = [open_ledger(url) for _ in range(count)]
    try:
        await asyncio.gather(*(ledger.check() for ledger in ledgers))
    finally:
        for ledger in ledgers:
            await ledger.aclose()


def read_schema(url):
    """Return the type, name and definition of each object, ignoring whitespace."""
    rows = snapshots.query_rows(url, SQLITE_SCHEMA if url.startswith("sqlite") else POSTGRES_SCHEMA)
    return {(row["type"], row["name"], "".join((row["sql"] or "").split())) for row in rows}


def list_tables(url):
    return {name for object_type, name, _ in read_schema(url) if object_type == "table"}


def create_role(url):
    """Create a role that may use the existing tables but owns none. Return its name and URL."""
    role = f"worker_{secrets.token_hex(4)}"
    execute(url, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    grant_all_tables(url, role)
    return role, url.replace("//novo:", f"//{role}:")


def grant_all_tables(url, role):
    execute(url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")


@pytest.mark.parametrize("deployment_name", DEPLOYMENTS)
def test_migration_v2_ledger_only_adds(deployment_name, create_ledger_url, tmp_path):
    url = create_ledger_url(deployment_name, tmp_path)
    snapshots.restore_ledger(deployment_name, url)
    tables = list_tables(url) - {"novo_additions"}
    rows_before = {table: snapshots.query_rows(url, f"SELECT * FROM {table}") for table in tables}
    assert rows_before["novo_deliveries"]

    asyncio.run(open_concurrently(url, 4))

    assert snapshots.query_rows(url, "SELECT version FROM novo_additions") == [{"version": 2}, {"version": 3}]
    # This includes `novo_schema`, whose version decides whether release 0.2 still starts.
    for table, expected_rows in rows_before.items():
        columns = ", ".join(expected_rows[0]) if expected_rows else "*"
        actual_rows = snapshots.query_rows(url, f"SELECT {columns} FROM {table}")
        assert sorted(actual_rows, key=repr) == sorted(expected_rows, key=repr), table


@pytest.mark.parametrize("release", ["0.1", "0.2"])
@pytest.mark.parametrize("deployment_name", [SQLITE_DEFAULT, POSTGRES])
def test_migration_earlier_ledger_has_schema_of_new_ledger(
    release, deployment_name, create_ledger_url, make_v1_database, tmp_path, tmp_path_factory
):
    migrated_url = create_ledger_url(deployment_name, tmp_path)
    new_url = create_ledger_url(deployment_name, tmp_path_factory.mktemp("new"))
    if release == "0.1":
        make_v1_database(migrated_url)
    else:
        snapshots.restore_ledger(deployment_name, migrated_url)

    for url in (migrated_url, new_url):
        asyncio.run(open_concurrently(url))

    assert "novo_tombstones" in list_tables(migrated_url)
    assert read_schema(migrated_url) == read_schema(new_url)


def test_migration_v2_ledger_changelog_grants_every_new_table(postgres):
    url = postgres.new_database()
    snapshots.restore_ledger(POSTGRES, url)
    role, role_url = create_role(url)
    tables_before = list_tables(url)
    upgrade_steps = CHANGELOG.read_text().split("### Upgrading from 0.2")[1]
    grant = re.search(r"GRANT .*?;", upgrade_steps, re.DOTALL)[0]

    asyncio.run(open_concurrently(url))
    execute(url, grant.replace("your_role", role))

    assert set(re.findall(r"novo_\w+", grant)) == list_tables(url) - tables_before
    asyncio.run(open_concurrently(role_url))


def test_v1_ledger_delete_leaves_tombstone(make_v1_database, make_harness, ledger_url, no_background):
    make_v1_database(ledger_url)
    harness = make_harness(ledger=ledger_url)

    assert harness.run(lambda deliveries: deliveries.delete_matching(run_id="run_1", missing_ok=True)) == 2

    assert harness.post(BODY, "req_1").status_code == 410


def test_migration_v1_ledger_preserves_rows(make_v1_database, ledger_url):
    database = make_v1_database(ledger_url)
    select_all = f"SELECT {V1_COLUMNS} FROM novo_deliveries ORDER BY key"
    before = database.fetch_rows(select_all)
    asyncio.run(open_concurrently(ledger_url, 4))
    assert database.fetch_rows("SELECT version FROM novo_additions") == [(2,), (3,)]
    assert database.fetch_rows(select_all) == before


def test_v1_ledger_replays_responses_and_retries_failures(make_v1_database, make_harness, make_origin, ledger_url):
    make_v1_database(ledger_url)
    api = make_origin()
    api.steps = [reply(body={"id": "art_1", "url": api.url, "bytes": 5, "sha256": SHA256}), reply(body=b"hello")]
    harness = make_harness(ledger=ledger_url, api_url=api.url)
    assert harness.post(BODY, "req_1").json()["url"] == "https://files.example" + LINK
    [rescued] = wait_until(lambda: harness.records(artifact_id="nra_lor52m2qccmq4ahkobdeslxd", status="stored"))
    assert http.get(rescued.url).content == b"hello"


def test_migration_table_locked_by_backup_times_out(make_v1_database, postgres):
    database = make_v1_database(postgres.new_database())
    with database.connection.transaction():
        database.fetch_rows("SELECT * FROM novo_deliveries")  # The lock that pg_dump holds.
        with pytest.raises(LedgerUnavailable, match="lock timeout"):
            asyncio.run(asyncio.wait_for(open_concurrently(database.url), 10))
    asyncio.run(open_concurrently(database.url))


@pytest.fixture
def slow_migration_limits(monkeypatch, limits):
    """Make migration 3 outlast every timeout of `doctor`, as on a large ledger."""
    connect = sqlite3.connect

    def connect_with_sleep(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.create_function("pg_sleep", 1, time.sleep)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_sleep)
    for statements in (schema.SQLITE_ONLY, schema.POSTGRES_ONLY):
        monkeypatch.setitem(statements, 3, [*statements[3], "SELECT pg_sleep(4)"])
    return replace(limits, ledger_timeout=3, health_check_timeout=0.1)


def test_doctor_slow_migration_commits(make_v1_database, ledger_url, slow_migration_limits, tmp_path):
    database = make_v1_database(ledger_url)

    run_doctor(secret="s", storage=tmp_path / "files", ledger=ledger_url, _limits=slow_migration_limits)

    assert database.fetch_rows("SELECT version FROM novo_additions") == [(2,), (3,)]


def test_doctor_slow_migration_fails_reports_cause(make_v1_database, postgres, slow_migration_limits, tmp_path):
    database = make_v1_database(postgres.new_database())
    schema.POSTGRES_ONLY[3].append("SELECT missing_column")

    findings = run_doctor(secret="s", storage=tmp_path / "files", ledger=database.url, _limits=slow_migration_limits)

    [ledger_finding] = [finding for finding in findings if finding.check == "ledger"]
    assert ledger_finding.result == "FAIL"
    assert "missing_column" in ledger_finding.detail


def test_migration_role_without_alter_privilege_reports_remedy(make_v1_database, postgres, cli):
    database = make_v1_database(postgres.new_database())
    role, role_url = create_role(database.url)
    as_owner = to_environment(secret="s", storage="files", ledger=database.url)
    as_worker = as_owner | to_environment(ledger=role_url)

    assert "run `novo-receiver doctor` once as their owner" in cli("serve", env=as_worker, code=1).stderr
    cli("doctor", env=as_owner)
    assert "Then grant this role" in cli("doctor", env=as_worker, code=1).stdout
    grant_all_tables(database.url, role)
    cli("doctor", env=as_worker)


@pytest.mark.parametrize("deployment_name", DEPLOYMENTS)
def test_migration_from_v2_backfills_label_usage(deployment_name, tmp_path, create_ledger_url):
    url = create_ledger_url(deployment_name, tmp_path)
    snapshots.restore_ledger(deployment_name, url)
    asyncio.run(assert_label_usage_matches_rows(url))


@pytest.mark.parametrize("deployment_name", DEPLOYMENTS)
def test_export_failed_filter_v2_rows_match_records(deployment_name, tmp_path, create_ledger_url):
    url = create_ledger_url(deployment_name, tmp_path)
    snapshots.restore_ledger(deployment_name, url)

    async def main():
        async with aclosing(open_ledger(url)) as ledger:
            return [await ledger.find(Query(export_failed=value, limit=100)) for value in (True, False)]

    failed_records, other_records = asyncio.run(main())
    assert {record.export_failed for record in failed_records} == {True}
    assert {record.export_failed for record in other_records} == {False}


@pytest.mark.parametrize("deployment_name", [SQLITE_DEFAULT, POSTGRES])
def test_find_novo_artifact_id_v2_rows_are_indexed(deployment_name, tmp_path, create_ledger_url):
    url = create_ledger_url(deployment_name, tmp_path)
    snapshots.restore_ledger(deployment_name, url)

    async def main():
        async with aclosing(open_ledger(url)) as ledger:
            exports = [record for record in await ledger.find(Query(limit=100)) if record.novo_artifact_id]
            assert exports
            for record in exports:
                assert await ledger.find(Query(novo_artifact_id=record.novo_artifact_id)) == [record]

    asyncio.run(main())


@pytest.mark.parametrize("deployment_name", [SQLITE_DEFAULT, POSTGRES])
def test_migrated_ledger_v2_worker_writes_are_filtered_and_counted(deployment_name, tmp_path, create_ledger_url):
    url = create_ledger_url(deployment_name, tmp_path)
    snapshots.restore_ledger(deployment_name, url)
    execute(url, "CREATE TABLE v2_rows AS SELECT * FROM novo_deliveries")
    execute(url, "DELETE FROM novo_deliveries")
    v2_columns = ", ".join(snapshots.query_rows(url, "SELECT * FROM v2_rows")[0])
    asyncio.run(open_concurrently(url))

    async def assert_filter_matches_records():
        async with aclosing(open_ledger(url)) as ledger:
            records = await ledger.find(Query(limit=100))
            for value in (True, False):
                expected = [record for record in records if record.export_failed is value]
                assert await ledger.find(Query(export_failed=value, limit=100)) == expected != []

    for statement in (
        f"INSERT INTO novo_deliveries ({v2_columns}) SELECT * FROM v2_rows",
        "UPDATE novo_deliveries SET status = 'stored' WHERE error_code = 'refused'",
        "UPDATE novo_deliveries SET status = 'failed', error_code = 'internal' WHERE status = 'held'",
    ):
        execute(url, statement)
        asyncio.run(assert_filter_matches_records())
        asyncio.run(assert_label_usage_matches_rows(url))
