"""State that belongs to one event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class LoopLocal(Generic[T]):
    """A value that is created on first use in each event loop.

    A mounted app receives no startup event, and tests run one app in many loops, so a loop-bound object cannot be
    created in a constructor.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        self.factory = factory
        self._values: dict[asyncio.AbstractEventLoop, T] = {}

    def get(self) -> T:
        loop = asyncio.get_running_loop()
        if loop not in self._values:
            for other in list(self._values):
                if other.is_closed():
                    self._values.pop(other, None)
            self._values[loop] = self.factory()
        return self._values[loop]

    def pop(self) -> T | None:
        return self._values.pop(asyncio.get_running_loop(), None)


class TaskSet:
    """Holds strong references to background tasks, so that they are not collected and can be cancelled together."""

    def __init__(self) -> None:
        self._running = LoopLocal[set[asyncio.Task[Any]]](set)

    def __bool__(self) -> bool:
        return not all(map(asyncio.Task.done, self._running.get()))

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        running = self._running.get()
        task = asyncio.create_task(coroutine)
        running.add(task)
        task.add_done_callback(running.discard)
        return task

    async def wait(self) -> None:
        await asyncio.gather(*self._running.get(), return_exceptions=True)

    async def wait_or_cancel(self, seconds: float) -> None:
        """Wait up to `seconds` for the tasks, then cancel the remaining ones."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait()

    async def cancel(self) -> None:
        for task in self._running.get():
            task.cancel()
        await self.wait()
