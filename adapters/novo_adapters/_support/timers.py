"""Timers that share one event loop timer. Most never expire, and a loop timer for each would slow every delivery."""

import asyncio
import math
import time
from collections.abc import Callable
from contextvars import Context
from typing import Self

from novo_adapters._support.loops import LoopLocal

# Each check visits every timer, so timers that expire close together share one.
MIN_CHECK_INTERVAL = 0.02


class Timer:
    """Calls `on_expiry` at its deadline, unless it is stopped first."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self._seconds = seconds
        self._monitor = _monitor.get()

    def start(self, on_expiry: Callable[[], object]) -> None:
        self._monitor.callbacks[self] = on_expiry
        self._monitor.check_by(self.deadline)

    def stop(self) -> None:
        self._monitor.callbacks.pop(self, None)

    def restart(self) -> None:
        """Any thread may call this."""
        self.deadline = time.monotonic() + self._seconds

    def reschedule(self, deadline: float) -> None:
        self.deadline = deadline
        self._monitor.check_by(deadline)


class Timeout(Timer):
    """Like `asyncio.timeout`, in a plain `with` block."""

    is_expired = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._earlier_cancel_count = task.cancelling()
        self.start(self._cancel_task)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.stop()
        if self.is_expired:
            has_other_cancellation = self._task.uncancel() > self._earlier_cancel_count
            if isinstance(error, asyncio.CancelledError) and not has_other_cancellation:
                raise TimeoutError from error

    def _cancel_task(self) -> None:
        self.is_expired = True
        self._task.cancel()


class _TimerMonitor:
    """The running timers of one event loop."""

    def __init__(self) -> None:
        self.callbacks: dict[Timer, Callable[[], object]] = {}
        self._next_check = math.inf
        self._handle: asyncio.TimerHandle | None = None

    def check_by(self, deadline: float) -> None:
        if deadline >= self._next_check:
            return
        if self._handle is not None:
            self._handle.cancel()
        self._next_check = deadline
        delay = max(deadline - time.monotonic(), 0)
        # An empty context, because the handle outlives the caller and must not retain its context variables.
        self._handle = asyncio.get_running_loop().call_later(delay, self._expire_timers, context=Context())

    def _expire_timers(self) -> None:
        self._next_check = math.inf
        now = time.monotonic()
        expired_timers = [timer for timer in self.callbacks if timer.deadline <= now]
        for timer in expired_timers:
            on_expiry = self.callbacks.pop(timer)
            on_expiry()
        if self.callbacks:
            earliest_deadline = min(timer.deadline for timer in self.callbacks)
            self.check_by(max(earliest_deadline, now + MIN_CHECK_INTERVAL))


_monitor = LoopLocal(_TimerMonitor)
