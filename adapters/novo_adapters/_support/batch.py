"""Group commit: concurrent callers share one fsync or one SQL statement."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from novo_adapters._support.loops import LoopLocal, TaskSet
from novo_adapters.errors import AdapterError

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Calls `run` with the items that were queued during its previous call. A single item is not delayed.

    `run` returns a result or an exception for each item, in order.
    """

    def __init__(self, run: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]], max_size: int) -> None:
        self._run = run
        self._max_size = max_size
        self._queue = LoopLocal[list[tuple[Item, asyncio.Future[Result]]]](list)
        self._tasks = TaskSet()

    def submit(self, item: Item) -> asyncio.Future[Result]:
        queue = self._queue.get()
        if not queue:
            self._tasks.start(self._drain(queue))
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        queue.append((item, future))
        return future

    def fail_all(self, error: Exception) -> None:
        """Fail every pending item with `error`, without running it."""
        for _, future in self._queue.get():
            if not future.done():
                future.set_exception(error)

    async def aclose(self) -> None:
        """Pending items fail. Cancelling them would raise `CancelledError` in callers that were not cancelled."""
        await self._tasks.cancel()
        self.fail_all(AdapterError("`aclose` was called before this operation had finished"))
        self._queue.pop()

    async def _drain(self, queue: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        # Items stay queued while they run: `submit` starts this task only for an empty queue.
        while queue:
            entries = queue[: self._max_size]
            batch = [(item, future) for item, future in entries if not future.done()]
            if batch:
                await self._run_batch(batch)
            del queue[: len(entries)]

    async def _run_batch(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._run([item for item, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if future.done():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
