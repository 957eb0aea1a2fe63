"""Detects a corrupt SQLite ledger, such as a backup that was copied beside the write-ahead log of a newer file."""

import sqlite3
import time
from functools import partial

from novo_receiver.errors import LedgerCorrupt
from novo_receiver.ledger.sqlite_file import SqliteFile
from novo_receiver.limits import Limits

# A stale log has the pages that were written last, so the newest rows are the likeliest to be inconsistent.
_NEWEST_ROWS = "SELECT * FROM novo_deliveries ORDER BY {order} DESC LIMIT 100"
_PROBES = (_NEWEST_ROWS.format(order="rowid"), _NEWEST_ROWS.format(order="received_at"))
# Between a backup's rows and those of a stale log, the pages are missing. Rising offsets find that gap in few reads.
_ROW_AT_OFFSET = """
    SELECT * FROM novo_deliveries WHERE rowid <= (SELECT MAX(rowid) FROM novo_deliveries) - ?
    ORDER BY rowid DESC LIMIT 1
"""
# A stale page of an index reads without an error, but lacks entries. `+` keeps the look-up on that column's index.
_UNINDEXED_ROWS = """
    SELECT 1 FROM (SELECT rowid AS id, {column} FROM novo_deliveries ORDER BY rowid DESC LIMIT 100) AS newest
    WHERE NOT EXISTS (SELECT 1 FROM novo_deliveries WHERE {column} = newest.{column} AND +rowid = newest.id)
"""
_MAX_MMAP_BYTES = 2**40  # SQLite lowers it to its own limit, which is usually 2 GiB.
_FILE_SIZE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"


class IntegrityChecker:
    """Its methods block, and raise `LedgerCorrupt`."""

    def __init__(self, file: SqliteFile, limits: Limits) -> None:
        self._file = file
        self._limits = limits
        self._next_full_check_at = 0.0

    def check_quickly(self) -> None:
        """Read a bounded number of pages. Corruption that any query has met is reported until a full check passes."""
        file_size = self._file.run(_probe_newest_rows)
        if column := self._file.run(_find_incomplete_index):
            self._file.corruption = f"rows are missing from the index on {column}"
        is_small = file_size <= self._limits.max_integrity_check_bytes
        if (is_small or self._file.corruption) and time.monotonic() >= self._next_full_check_at:
            self.check_fully()
        if problem := self._file.corruption:
            raise LedgerCorrupt(self._file.path, problem)

    def check_fully(self, *, use_mmap: bool = False) -> None:
        """Read the whole file, up to the first error. `quick_check` would not compare the indexes with their tables.

        `use_mmap` halves the time for a large file. A server must not use it, because an I/O error is then a SIGBUS.
        """
        self._next_full_check_at = time.monotonic() + self._limits.integrity_check_interval
        result = self._file.run(partial(_check_all_pages, use_mmap=use_mmap))
        if result != "ok":
            problem = result.splitlines()[-1]
            self._file.corruption = problem
            raise LedgerCorrupt(self._file.path, problem)
        self._file.corruption = None


def _check_all_pages(database: sqlite3.Connection, *, use_mmap: bool) -> str:
    if use_mmap:
        database.execute(f"PRAGMA mmap_size = {_MAX_MMAP_BYTES}")
    try:
        [(result,)] = database.execute("PRAGMA integrity_check(1)").fetchall()
    finally:
        database.execute("PRAGMA mmap_size = 0")
    return str(result)


def _find_incomplete_index(database: sqlite3.Connection) -> str | None:
    for column in ("key", "artifact_id"):
        if database.execute(_UNINDEXED_ROWS.format(column=column)).fetchall():
            return column
    return None


def _probe_newest_rows(database: sqlite3.Connection) -> int:
    """Return the size of the database in bytes."""
    for statement in _PROBES:
        database.execute(statement).fetchall()
    offset = 100
    while database.execute(_ROW_AT_OFFSET, [offset]).fetchall():
        offset += offset // 4
    [(file_size,)] = database.execute(_FILE_SIZE).fetchall()
    return int(file_size)
