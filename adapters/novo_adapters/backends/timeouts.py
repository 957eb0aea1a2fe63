"""Timeouts for store operations. An idle timeout restarts on progress, so it never ends a slow transfer."""

import asyncio
import io
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any, TypeVar, TypeVarTuple

from novo_adapters._support.threads import DaemonThreadPool, ThreadBudget
from novo_adapters._support.timers import Timeout, Timer
from novo_adapters.limits import AdapterLimits

T = TypeVar("T")
Args = TypeVarTuple("Args")

IDLE_TIMEOUT_MESSAGE = "the store has stopped responding"


_current_timer: ContextVar[Timer | None] = ContextVar("current_timer", default=None)


def record_progress() -> None:
    """Restart the timer of the enclosing `idle_timeout` block or `StoreThreadPool` call."""
    if timer := _current_timer.get():
        timer.restart()


@asynccontextmanager
async def idle_timeout(seconds: float) -> AsyncIterator[None]:
    """Raise `TimeoutError` if the block does not call `record_progress` for `seconds`."""
    timeout = Timeout(seconds)
    token = _current_timer.set(timeout)
    try:
        with timeout:
            yield
    except TimeoutError:
        if timeout.is_expired:
            raise TimeoutError(IDLE_TIMEOUT_MESSAGE) from None
        raise
    finally:
        _current_timer.reset(token)


@asynccontextmanager
async def best_effort(seconds: float) -> AsyncIterator[None]:
    """Cancel the block after `seconds`, and suppress its errors, including the `TimeoutError`."""
    with suppress(Exception):
        async with asyncio.timeout(seconds):
            yield


class ProgressBody(io.BytesIO):
    """A request body that records each read as progress. The HTTP client reads only as fast as the peer receives."""

    def read(self, size: int | None = -1, /) -> bytes:
        record_progress()
        return super().read(size)

    def getbuffer(self) -> memoryview:
        """Avoid the copy that `BytesIO` makes. aiohttp calls this only to get the length."""
        return memoryview(self.getvalue())


class StoreThreadPool:
    """The threads of one store. A blocked thread cannot be interrupted, so a timeout fails only its future."""

    def __init__(self, limits: AdapterLimits) -> None:
        self._limits = limits
        self._threads = DaemonThreadPool("store")

    def set_budget(self, budget: ThreadBudget) -> None:
        self._threads.budget = budget

    def start(self, function: Callable[[*Args], T], *args: *Args, extra_seconds: float = 0) -> asyncio.Future[T]:
        """Run a blocking function, with an idle timeout of `limits.idle_timeout + extra_seconds`."""
        timer = Timer(self._limits.idle_timeout + extra_seconds)

        def run_with_timer() -> T:
            _current_timer.set(timer)
            return function(*args)

        future = self._threads.start(run_with_timer)
        timer.start(partial(_fail_with_timeout, future))
        future.add_done_callback(lambda _: timer.stop())
        return future

    async def iterate(self, items: Iterator[T]) -> AsyncIterator[T]:
        """Consume a blocking iterator in pages of `limits.listing_page_size`."""
        while page := await self.start(lambda: list(islice(items, self._limits.listing_page_size))):
            for item in page:
                yield item

    async def run_cleanup(self, function: Callable[[], None]) -> None:
        """Run `function` to completion in a thread, but wait at most `limits.cleanup_timeout` for it."""
        future = self._threads.start(function)
        async with best_effort(self._limits.cleanup_timeout):
            await asyncio.shield(future)


def _fail_with_timeout(future: asyncio.Future[Any]) -> None:
    if not future.done():
        future.set_exception(TimeoutError(IDLE_TIMEOUT_MESSAGE))
