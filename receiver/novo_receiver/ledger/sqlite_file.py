"""Connections to the ledger's SQLite file, which may be corrupt, on a full disk, or removed while in use."""

import fcntl
import logging
import math
import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

from novo_receiver.errors import LedgerCorrupt, LedgerUnavailable, ReceiverError, SettingsError
from novo_receiver.ledger.schema import VERSION_TABLES, VERSIONS, list_pending_migrations
from novo_receiver.limits import Limits
from novo_receiver.telemetry.log import log

T = TypeVar("T")

WRONG_PATH_ERRORS = ("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")
CORRUPTION_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
WAL_HEADER_BYTES = 32  # Its salts change whenever the log is reset.
LOCK_POLL_INTERVAL = 0.005
PRAGMAS = """
    PRAGMA journal_mode = WAL;
    -- A power cut may lose the newest rows, which a rebuild restores, but cannot corrupt the file.
    PRAGMA synchronous = NORMAL;
    -- See `SqliteFile._checkpoint`.
    PRAGMA wal_autocheckpoint = 0;
    -- The write that resets the log truncates it, so its size is its content, and no deleted row stays at its end.
    PRAGMA journal_size_limit = 0;
    -- Deleted rows contain file names and links.
    PRAGMA secure_delete = ON;
"""


class SqliteFile:
    def __init__(self, path: str, limits: Limits) -> None:
        self._limits = limits
        self.path = os.path.abspath(os.path.expanduser(path))
        self.corruption: str | None = None
        """The latest error that showed the open file to be corrupt. Other queries may still succeed."""
        self.is_migrating = False
        self._directory = os.path.dirname(self.path)
        self._wal_path = os.path.realpath(self.path) + "-wal"
        self._next_wal_check_at = 0.0
        self._idle: list[sqlite3.Connection] = []
        self._reader: sqlite3.Connection | None = None
        self._open_lock = threading.Lock()
        self._opened_file_id: tuple[int, int] | None = None
        self._opened_directory_id: tuple[int, int] | None = None
        self._missing_since: float | None = None

    def run(self, operation: Callable[[sqlite3.Connection], T]) -> T:
        """Blocks, so call it in a thread. `operation` must be atomic, since it is repeated if the file is locked."""
        deadline = time.monotonic() + self._limits.sqlite_busy_timeout
        while True:
            try:
                return self._run_once(operation)
            except sqlite3.Error as error:
                error_name = getattr(error, "sqlite_errorname", "")
                if error_name.startswith(CORRUPTION_ERRORS):
                    self.corruption = str(error)
                    raise LedgerCorrupt(self.path, str(error)) from None
                is_busy = error_name.startswith("SQLITE_BUSY")
                if is_busy and self._is_compacting():
                    deadline = time.monotonic() + self._limits.sqlite_busy_timeout
                if not is_busy or time.monotonic() >= deadline:
                    raise LedgerUnavailable(f"{self.path}: {error}") from None
            time.sleep(LOCK_POLL_INTERVAL)

    def write(self, operation: Callable[[sqlite3.Connection], T]) -> T:
        """Like `run`, and then checkpoint the write-ahead log if it has grown past `max_wal_bytes`."""
        result = self.run(operation)
        now = time.monotonic()
        if now >= self._next_wal_check_at:
            self._next_wal_check_at = now + self._limits.wal_check_interval
            with suppress(sqlite3.Error, OSError, ReceiverError):  # The write is committed, and a later one retries.
                if os.path.getsize(self._wal_path) > self._limits.max_wal_bytes and not self._is_compacting():
                    self._run_once(self._checkpoint)
        return result

    def reset_wal(self) -> None:
        """Move the write-ahead log's content to the database file, and truncate the log."""
        self.run(write_header_page)  # An empty log has no header to compare.
        old_header = self._read_wal_header()
        interval = self._limits.wal_check_interval
        for _ in range(1 + math.ceil(self._limits.sqlite_busy_timeout / interval)):
            self.run(self._checkpoint)
            self.run(write_header_page)  # The first write after a complete checkpoint resets a log that has no reader.
            if self._read_wal_header() != old_header:
                return
            time.sleep(interval)
        raise LedgerUnavailable(f"{self.path}: a long reader keeps deleted rows in the write-ahead log")

    def lock_for_compaction(self) -> AbstractContextManager[None]:
        """Exclude other compactions, in any process, and make writes wait beyond `sqlite_busy_timeout`.

        The lock is on the log, because closing a descriptor of the database file would release SQLite's own locks.
        """
        return _lock_path(self._wal_path, self._limits.compaction_lock_timeout, "compacting")

    def fetch_without_waiting(self, statement: str, parameters: Sequence[Any]) -> list[Sequence[Any]]:
        """For the event loop: in WAL mode a reader waits for no writer, and one look-up costs less than a thread."""
        with suppress(sqlite3.Error):
            if self._reader is None and self._idle:
                self._reader = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
            if reader := self._reader:
                return reader.execute(statement, parameters).fetchall()
        return []

    def close(self) -> None:
        pool = self._idle
        self._idle = []
        self._reader = None
        with suppress(IndexError):
            while True:
                pool.pop().close()

    def _is_compacting(self) -> bool:
        try:
            with open(self._wal_path, "rb", buffering=0) as wal:
                return not _try_lock(wal.fileno(), fcntl.LOCK_SH)
        except OSError:
            return False

    def _read_wal_header(self) -> bytes:
        with open(self._wal_path, "rb", buffering=0) as wal:
            return wal.read(WAL_HEADER_BYTES)

    def _checkpoint(self, lock_holder: sqlite3.Connection) -> None:
        """Checkpoint on a second connection, while `lock_holder` excludes the writers of every process.

        Before SQLite 3.51.3, a checkpoint that races a write can lose commits: https://sqlite.org/wal.html#walresetbug.
        An automatic checkpoint takes no write lock, and TRUNCATE goes on without it if it is busy.
        """
        with lock_holder:  # Ends the transaction.
            lock_holder.execute("BEGIN IMMEDIATE")
            self._run_once(lambda database: database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall())

    def _run_once(self, operation: Callable[[sqlite3.Connection], T]) -> T:
        # SQLite would continue to write to a removed file without an error.
        if self._opened_file_id != _get_file_id(self.path):
            self.close()
            self.corruption = None
        pool = self._idle
        try:
            database = pool.pop()
        except IndexError:
            database = self._connect()
            pool = self._idle
        try:
            return operation(database)
        finally:
            pool.append(database)  # If the pool has been replaced, the connection is dropped with it.

    def _connect(self) -> sqlite3.Connection:
        try:
            with self._open_lock:
                self._wait_for_removed_file()
                # Workers open the file one at a time, since creating it and migrating it must happen once.
                with _lock_path(self._directory, self._limits.sqlite_busy_timeout, "opening"):
                    database = self._open()
                self._opened_file_id = _get_file_id(self.path)
                self._opened_directory_id = _get_file_id(self._directory)
                self._missing_since = None
                return database
        except (sqlite3.Error, OSError) as error:
            raise self._translate_error(error) from None

    def _wait_for_removed_file(self) -> None:
        if self._opened_file_id is None or os.path.exists(self.path):
            return
        self._missing_since = self._missing_since or time.monotonic()
        volume_is_gone = _get_file_id(self._directory) != self._opened_directory_id
        if volume_is_gone or time.monotonic() - self._missing_since < self._limits.sqlite_recreate_delay:
            raise LedgerUnavailable(f"{self.path} has been removed, or its volume has")
        log(logging.ERROR, "ledger_lost", cause=f"{self.path} was removed, so a new, empty ledger is created")

    def _open(self) -> sqlite3.Connection:
        if not os.path.exists(self.path):
            # Another worker may still have these open, and they would corrupt a new file.
            for suffix in ("-wal", "-shm"):
                with suppress(FileNotFoundError):
                    os.unlink(self.path + suffix)
        timeout = self._limits.sqlite_busy_timeout
        database = sqlite3.connect(self.path, timeout=timeout, isolation_level=None, check_same_thread=False)
        try:
            if os.path.getsize(self.path) == 0:
                os.chmod(self.path, 0o600)  # Recorded responses contain links.
            database.executescript(PRAGMAS)
            self._migrate(database)
            # `run` does the rest of the waiting, and meanwhile looks for a compaction.
            database.execute(f"PRAGMA busy_timeout = {int(1000 * timeout / 5)}")
        except BaseException:
            database.close()
            raise
        return database

    def _migrate(self, database: sqlite3.Connection) -> None:
        for statement in VERSION_TABLES.values():
            database.execute(statement)
        required_version, additive_version = database.execute(VERSIONS).fetchone()
        statements = list_pending_migrations(required_version, additive_version, postgres=False)
        if not statements:
            return
        self.is_migrating = True
        try:
            for statement in ("BEGIN IMMEDIATE", *statements, "COMMIT"):
                database.execute(statement)
        finally:
            self.is_migrating = False

    def _translate_error(self, error: sqlite3.Error | OSError) -> ReceiverError:
        """A wrong path is a wrong setting. A corrupt file or a full disk is an outage."""
        if isinstance(error, OSError):
            wrong_path = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
        elif error.sqlite_errorname.startswith(CORRUPTION_ERRORS):
            return LedgerCorrupt(self.path, str(error))
        else:
            wrong_path = error.sqlite_errorname.startswith(WRONG_PATH_ERRORS) and not _is_full(self._directory)
        if wrong_path:
            return SettingsError(
                f"NOVO_RECEIVER_LEDGER: cannot use {self.path}: {error}. Name a file in a writable "
                "directory; an absolute path takes four slashes, as in sqlite:////data/ledger.db"
            )
        return LedgerUnavailable(f"{self.path}: {error}")


def write_header_page(database: sqlite3.Connection) -> None:
    """Commit a change that has no meaning. A write that changes nothing would not reach the disk."""
    database.execute(f"PRAGMA user_version = {random.getrandbits(30)}")


@contextmanager
def _lock_path(path: str, timeout: float, activity: str) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        deadline = time.monotonic() + timeout
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process is still {activity} it")
            time.sleep(LOCK_POLL_INTERVAL)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _get_file_id(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _is_full(directory: str) -> bool:
    space = os.statvfs(directory)
    return space.f_bavail == 0 or (space.f_files > 0 and space.f_favail == 0)
