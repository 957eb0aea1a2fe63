"""The ledger in PostgreSQL. Nothing outlives a transaction, so a transaction-mode pooler works."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from novo_adapters._support.loops import LoopLocal, TaskSet
from novo_adapters._support.redact import describe_error
from novo_receiver.errors import LedgerUnavailable, SettingsError
from novo_receiver.ledger.schema import POSTGRES_NOW, VERSION_TABLES, VERSIONS, list_pending_migrations
from novo_receiver.ledger.sql import WRITTEN_COLUMNS, SqlLedger
from novo_receiver.limits import Limits

T = TypeVar("T")
Connection = psycopg.AsyncConnection[Any]

NOT_A_URL = "NOVO_RECEIVER_LEDGER is not a PostgreSQL URL. Percent-encode the password"
NEEDS_OWNER = (
    "To create or upgrade the tables, run `novo-receiver doctor` once as their owner. "
    "Then grant this role SELECT, INSERT, UPDATE and DELETE on every table whose name starts with novo_"
)
MIGRATION_LOCK = 0x6E6F766F
# With these, a server that stops responding is detected in seconds, not after TCP's default of 15 minutes.
DEFAULTS = {"connect_timeout": 2, "tcp_user_timeout": 10_000, "keepalives_idle": 10}
# One JSON parameter for a whole batch: psycopg adapts many small ones slowly.
ROWS = (
    f"SELECT {', '.join(WRITTEN_COLUMNS)}, {POSTGRES_NOW} FROM json_populate_recordset(NULL::novo_deliveries, ?::json)"
)
# For each setting that the statements rely on: the values that break them, and a statement that overrides the setting
# until the transaction ends. SET LOCAL would log a warning in a pipeline's implicit transaction.
OVERRIDES = {
    # At a stricter level, concurrent writes of one row fail instead of waiting.
    "default_transaction_isolation": (
        {"repeatable read", "serializable"},
        "SET transaction_isolation = 'read committed'",
    ),
    # A crash would lose held files that were acknowledged.
    "synchronous_commit": ({"off"}, "SELECT set_config('synchronous_commit', 'local', true)"),
    "standard_conforming_strings": ({"off"}, "SELECT set_config('standard_conforming_strings', 'on', true)"),
}
# libpq gives no code for a refused login, only the server's message.
_REFUSED = re.compile(r"authentication failed|does not exist|no password supplied|no pg_hba|no such (user|database)")


class Session:
    """One connection, which is reopened when it breaks."""

    def __init__(self, parameters: dict[str, Any], timeout: float) -> None:
        self._timeout = timeout
        self._parameters = parameters
        self._connection: Connection | None = None
        self._connecting: asyncio.Task[Connection] | None = None
        self._running = TaskSet()
        self._overrides: list[str] = []
        self._pipeline_lock = asyncio.Lock()
        self._is_migrating = False

    async def execute(self, statement: str, parameters: Sequence[Any]) -> psycopg.AsyncCursor[Any]:
        """Results are binary, so they depend on neither `extra_float_digits` nor `bytea_output`."""
        query = statement.replace("?", "%s")
        return await self._run(lambda connection: connection.execute(query, parameters, binary=True))

    async def execute_many(self, statement: str, parameter_rows: Sequence[Sequence[Any]]) -> list[int]:
        async def execute_in_pipeline(connection: Connection) -> list[int]:
            cursor = connection.cursor()
            await cursor.executemany(statement.replace("?", "%s"), parameter_rows, returning=True)
            return [result.rowcount async for result in cursor.results()]

        return await self._run(execute_in_pipeline)

    async def wait_for_migration(self) -> None:
        if self._is_migrating:
            await self._run_with_reconnect(lambda connection: connection.execute("SELECT 1"))

    async def _run(self, operation: Callable[[Connection], Awaitable[T]]) -> T:
        # In its own task, because a cancelled psycopg call waits ten more seconds for a frozen server.
        running = self._running.start(self._run_with_reconnect(operation))
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.shield(running)
        except TimeoutError:
            raise LedgerUnavailable(f"PostgreSQL did not respond in {self._timeout:g} s") from None
        finally:
            running.cancel()

    async def _run_with_reconnect(self, operation: Callable[[Connection], Awaitable[T]]) -> T:
        try:
            connection = await self._get_connection()
            try:
                return await self._run_with_overrides(operation, connection)
            except psycopg.errors.ReadOnlySqlTransaction:
                await connection.close()  # After a failover it leads to a standby, and a new one may not.
            except psycopg.OperationalError:
                if not connection.closed:  # Otherwise it went stale while idle.
                    raise
            # Every statement here is safe to repeat.
            return await self._run_with_overrides(operation, await self._get_connection())
        except (psycopg.DataError, psycopg.errors.ProgramLimitExceeded) as error:
            raise ValueError(f"PostgreSQL cannot store this value ({type(error).__name__})") from None
        except psycopg.Error as error:
            if isinstance(error, psycopg.ProgrammingError) or _REFUSED.search(str(error)):
                if self._connection is not None:  # If the tables were dropped, the next connection recreates them.
                    await self._connection.close()
                remedy = "Check its user, password, database and grants"
                raise SettingsError(f"NOVO_RECEIVER_LEDGER: {describe_error(error)}. {remedy}") from None
            raise LedgerUnavailable(describe_error(error)) from None

    async def _run_with_overrides(self, operation: Callable[[Connection], Awaitable[T]], connection: Connection) -> T:
        """A pipeline is one transaction and one round trip. A pooler would not keep a setting of the session."""
        if not self._overrides:
            return await operation(connection)
        async with self._pipeline_lock, connection.pipeline():
            for statement in self._overrides:
                await connection.execute(statement)
            return await operation(connection)

    async def aclose(self) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
        if self._connection is not None:
            await self._connection.close()

    async def _get_connection(self) -> Connection:
        if self._connection is not None and not self._connection.closed:
            return self._connection
        # Shared, and not cancelled with its caller: the migration of a large ledger outlasts a delivery's wait.
        if self._connecting is None or self._connecting.done():
            self._connecting = self._running.start(self._connect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._connecting)

    async def _connect(self) -> Connection:
        connection = await psycopg.AsyncConnection.connect(autocommit=True, prepare_threshold=None, **self._parameters)
        try:
            self._overrides = await _check_settings(connection)
            async with connection.transaction():
                statements = await _prepare_migration(connection, self._overrides)
                self._is_migrating = bool(statements)
                for statement in statements:
                    await connection.execute(statement)
        except BaseException as error:
            await connection.close()
            if isinstance(error, psycopg.errors.InsufficientPrivilege):
                raise SettingsError(f"NOVO_RECEIVER_LEDGER: {describe_error(error)}. {NEEDS_OWNER}") from None
            raise
        finally:
            self._is_migrating = False
        self._connection = connection
        return connection


class PostgresLedger(SqlLedger):
    now = POSTGRES_NOW
    skip_locked = "FOR UPDATE SKIP LOCKED"

    def __init__(self, url: str, limits: Limits) -> None:
        super().__init__(limits)
        parameters = {**DEFAULTS, **_parse_url(url), "client_encoding": "utf8"}
        if "," in str(parameters.get("host")):
            parameters.setdefault("target_session_attrs", "read-write")  # Of several hosts, the primary.
        self._parameters = parameters
        # Two connections, so that a long look-up never delays a write.
        self._writer = LoopLocal(self.create_session)
        self._reader = LoopLocal(self.create_session)

    def create_session(self) -> Session:
        return Session(self._parameters, self.limits.postgres_statement_timeout)

    def get_address(self) -> str:
        """Return the server and the database, without the password."""
        return " ".join(str(self._parameters.get(name)) for name in ("host", "port", "dbname", "options"))

    def describe(self) -> str:
        return "PostgreSQL"

    def build_rows(self, rows: Sequence[Sequence[Any]]) -> tuple[str, Sequence[Any]]:
        objects = [dict(zip(WRITTEN_COLUMNS, row, strict=True)) for row in rows]
        return ROWS, [msgspec.json.encode(objects).decode()]

    async def execute(self, statement: str, parameters: Sequence[Any] = ()) -> int:
        return (await self._writer.get().execute(statement, parameters)).rowcount

    async def execute_many(self, statement: str, parameter_rows: Sequence[Sequence[Any]]) -> list[int]:
        return await self._writer.get().execute_many(statement, parameter_rows)

    async def fetch(self, statement: str, parameters: Sequence[Any] = ()) -> list[Sequence[Any]]:
        return await (await self._reader.get().execute(statement, parameters)).fetchall()

    async def wait_for_migration(self) -> None:
        for session in (self._writer.get(), self._reader.get()):
            await session.wait_for_migration()

    async def aclose(self) -> None:
        for session in (self._writer.pop(), self._reader.pop()):
            if session is not None:
                await session.aclose()


def _parse_url(url: str) -> dict[str, Any]:
    """libpq's own messages are not repeated: they quote pieces of the URL, which may be the password's."""
    try:
        parameters = conninfo_to_dict(url)
    except psycopg.Error:
        raise SettingsError(_describe_url_problem(url)) from None
    if "@" in f"{parameters.get('host')}{parameters.get('dbname')}":
        raise SettingsError(NOT_A_URL)
    return parameters


def _describe_url_problem(url: str) -> str:
    query = url.partition("?")[2]
    if "@" in query:  # the question mark may be part of the password
        return NOT_A_URL
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    unknown = [name for name, _ in parse_qsl(query, keep_blank_values=True) if name not in known]
    if not unknown:
        return NOT_A_URL
    problem = f"NOVO_RECEIVER_LEDGER: PostgreSQL has no parameter {' or '.join(map(repr, unknown))}. Remove it"
    if "schema" in unknown:
        problem += ". To choose a schema, write options=-csearch_path%3DNAME"
    return problem


async def _check_settings(connection: Connection) -> list[str]:
    """Return the overrides that this role and database need. Raise `SettingsError` for what cannot be overridden."""
    names = ["server_encoding", "session_replication_role", *OVERRIDES]
    cursor = await connection.execute("SELECT name, current_setting(name) FROM unnest(%s::text[]) AS name", [names])
    settings = dict(await cursor.fetchall())
    if settings["server_encoding"] != "UTF8":
        raise SettingsError(
            f"NOVO_RECEIVER_LEDGER: the database's encoding is {settings['server_encoding']}, and must be UTF8. "
            "Create one with `createdb --encoding=UTF8 --locale=C --template=template0`"
        )
    if settings["session_replication_role"] == "replica":
        raise SettingsError(
            "NOVO_RECEIVER_LEDGER: session_replication_role is replica, which disables the triggers that "
            "index labels and create events. Reset it for this role and database"
        )
    return [statement for name, (bad_values, statement) in OVERRIDES.items() if settings[name] in bad_values]


async def _prepare_migration(connection: Connection, overrides: Sequence[str]) -> list[str]:
    """Take the migration lock for the current transaction, and return the statements that the ledger lacks."""

    async def fetch_row(query: str) -> Any:
        return await (await connection.execute(query)).fetchone()

    for statement in overrides:
        await connection.execute(statement)
    # The role's timeouts would cancel the migration of a large ledger, or the wait for another worker's.
    await connection.execute("SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0")
    await connection.execute(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})")
    # While ALTER TABLE waits, as it would for a backup, every other worker's statement waits behind it.
    await connection.execute("SET LOCAL lock_timeout = '250ms'")
    for table, statement in VERSION_TABLES.items():
        # Asked first, so that a role which may not create tables can use ones that exist.
        if await fetch_row(f"SELECT to_regclass('{table}')") == (None,):
            await connection.execute(statement)
    required_version, additive_version = await fetch_row(VERSIONS)
    return list_pending_migrations(required_version, additive_version, postgres=True)
