"""Runs concurrent small reads in one thread. Waking a thread for each costs more than a read from the page cache."""

import asyncio
from collections import deque
from collections.abc import Callable

from novo_adapters.backends.base import FilePrefix
from novo_adapters.backends.timeouts import StoreThreadPool

Read = Callable[[], FilePrefix]
_Job = tuple[Read, asyncio.Future[FilePrefix]]


class ReadBatcher:
    """Batches the reads that are submitted while the previous batch runs. It belongs to one event loop.

    Unlike `Batcher`, it splits a batch after `split_delay`: each remaining read gets its own thread, and the next
    batch starts. So a network filesystem still serves reads in parallel, and one blocked read blocks no other.
    """

    def __init__(self, threads: StoreThreadPool, split_delay: float) -> None:
        self._threads = threads
        self._split_delay = split_delay
        self._queued_jobs: list[_Job] = []
        self._is_active = False  # A batch is running or scheduled.

    def submit(self, read: Read) -> asyncio.Future[FilePrefix]:
        future: asyncio.Future[FilePrefix] = asyncio.get_running_loop().create_future()
        self._queued_jobs.append((read, future))
        if not self._is_active:
            self._schedule_batch()
        return future

    def _schedule_batch(self) -> None:
        self._is_active = bool(self._queued_jobs)
        if self._is_active:
            asyncio.get_running_loop().call_soon(self._start_batch)

    def _start_batch(self) -> None:
        batch = _ReadBatch(self._queued_jobs, self._threads)
        self._queued_jobs = []
        batch.start_with_split(self._split_delay, on_end=self._schedule_batch)


class _ReadBatch:
    def __init__(self, jobs: list[_Job], threads: StoreThreadPool) -> None:
        self._threads = threads
        self._unresolved_futures = {future for _, future in jobs}
        # The thread shares only these two, whose `append` and `popleft` are atomic.
        self._queued_jobs = deque(jobs)
        self._results: deque[tuple[asyncio.Future[FilePrefix], FilePrefix | Exception]] = deque()
        self._split_timer: asyncio.TimerHandle | None = None
        self._on_end: Callable[[], None] | None = None

    def start_with_split(self, split_delay: float, on_end: Callable[[], None]) -> None:
        """Call `on_end` once, when the batch has finished or has been split."""
        self._on_end = on_end
        self._split_timer = asyncio.get_running_loop().call_later(split_delay, self._split)
        self._start()

    def _start(self) -> None:
        try:
            self._threads.start(self._run_jobs).add_done_callback(self._finish)
        except RuntimeError as error:  # The process cannot start a thread.
            self._fail_unresolved(error)

    def _run_jobs(self) -> None:
        while job := self._pop_job():
            read, future = job
            try:
                self._results.append((future, read()))
            except Exception as error:
                self._results.append((future, error))

    def _pop_job(self) -> _Job | None:
        """Return the next job that was not cancelled and has not timed out."""
        while True:
            try:
                read, future = self._queued_jobs.popleft()
            except IndexError:
                return None
            if not future.done():
                return read, future

    def _split(self) -> None:
        while job := self._pop_job():
            _, future = job
            self._unresolved_futures.remove(future)
            _ReadBatch([job], self._threads)._start()
        self._resolve_futures()
        self._end()

    def _finish(self, call: asyncio.Future[None]) -> None:
        self._resolve_futures()
        if error := call.exception():  # The idle timeout of the thread pool.
            self._fail_unresolved(error)
        self._end()

    def _end(self) -> None:
        if self._split_timer is not None:
            self._split_timer.cancel()
        if self._on_end is not None:
            self._on_end()
        self._split_timer = None
        self._on_end = None

    def _resolve_futures(self) -> None:
        while self._results:
            future, result = self._results.popleft()
            self._unresolved_futures.remove(future)
            if future.done():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)

    def _fail_unresolved(self, error: BaseException) -> None:
        for future in self._unresolved_futures:
            if not future.done():
                future.set_exception(error)
