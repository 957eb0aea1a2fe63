"""The ledger in a SQLite file, shared by the workers of one machine."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from novo_adapters._support.threads import DaemonThreadPool
from novo_receiver.errors import SettingsError
from novo_receiver.ledger.record import Record
from novo_receiver.ledger.schema import SQLITE_NOW
from novo_receiver.ledger.sql import SELECT, WRITTEN_COLUMNS, SqlLedger
from novo_receiver.ledger.sqlite_compaction import Compactor
from novo_receiver.ledger.sqlite_file import SqliteFile, write_header_page
from novo_receiver.ledger.sqlite_integrity import IntegrityChecker
from novo_receiver.limits import Limits

ROW = f"({'?, ' * len(WRITTEN_COLUMNS)}{SQLITE_NOW})"
PEEK = f"{SELECT} WHERE key = ?"


class SqliteLedger(SqlLedger):
    now = SQLITE_NOW

    def __init__(self, path: str, limits: Limits) -> None:
        super().__init__(limits)
        self._file = SqliteFile(path, limits)
        self.path = self._file.path
        self._compactor = Compactor(self._file, limits)
        self._integrity = IntegrityChecker(self._file, limits)
        self._threads = DaemonThreadPool("ledger")
        with closing(sqlite3.connect(":memory:")) as database:
            self.max_parameters = database.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)

    def get_file_path(self) -> Path:
        return Path(self.path)

    def describe(self) -> str:
        return f"SQLite, {self.path}"

    def require_existing(self) -> None:
        if not os.path.exists(self.path):
            raise SettingsError(
                f"there is no ledger at {self.path}. Check the working directory and NOVO_RECEIVER_LEDGER. "
                "If it was lost, run `novo-receiver ledger rebuild`"
            )

    def build_rows(self, rows: Sequence[Sequence[Any]]) -> tuple[str, Sequence[Any]]:
        parameters = [value for row in rows for value in row]
        return "VALUES " + ", ".join([ROW] * len(rows)), parameters

    async def execute(self, statement: str, parameters: Sequence[Any] = ()) -> int:
        def count_changes(database: sqlite3.Connection) -> int:
            return database.execute(statement, parameters).rowcount

        return await self._threads.start(self._file.write, count_changes)

    async def execute_many(self, statement: str, parameter_rows: Sequence[Sequence[Any]]) -> list[int]:
        def count_changes(database: sqlite3.Connection) -> list[int]:
            with database:  # Commits, or rolls back.
                database.execute("BEGIN IMMEDIATE")
                return [database.execute(statement, parameters).rowcount for parameters in parameter_rows]

        return await self._threads.start(self._file.write, count_changes)

    async def fetch(self, statement: str, parameters: Sequence[Any] = ()) -> list[Sequence[Any]]:
        def fetch_all(database: sqlite3.Connection) -> list[Sequence[Any]]:
            return database.execute(statement, parameters).fetchall()

        return await self._threads.start(self._file.run, fetch_all)

    async def check(self) -> None:
        await self._threads.start(self._integrity.check_quickly)
        await super().check()
        await self._threads.start(self._file.write, write_header_page)  # Fails on a full disk.

    async def wait_for_migration(self) -> None:
        if self._file.is_migrating:
            await self.get("")  # Its connection opens after the one that migrates.

    async def check_integrity(self) -> None:
        await self._threads.start(lambda: self._integrity.check_fully(use_mmap=True))  # Only `doctor` calls this.

    async def compact(self) -> None:
        await self._threads.start(self._compactor.compact)

    async def compact_if_due(self) -> None:
        await self._threads.start(self._compactor.compact_if_due)

    def peek(self, key: str) -> Record | None:
        rows = self._file.fetch_without_waiting(PEEK, (key,))
        return Record(*rows[0]) if rows else None

    async def aclose(self) -> None:
        await self._threads.start(self._file.close)
