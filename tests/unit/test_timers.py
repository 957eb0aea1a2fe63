"""`Timeout` must treat cancellation as `asyncio.timeout` does."""

import asyncio

import pytest

from novo_adapters._support.timers import Timeout


async def block_forever(scope):
    with scope:
        await asyncio.Event().wait()


def test_timeout_on_expiry_raises_and_leaves_task_uncancelled():
    async def run():
        with pytest.raises(TimeoutError):
            await block_forever(Timeout(0.001))
        return asyncio.current_task().cancelling()

    assert asyncio.run(run()) == 0


def test_timeout_with_simultaneous_cancellation_propagates_cancellation():
    async def run():
        with Timeout(0.001):
            try:
                await asyncio.Event().wait()
            finally:
                asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run())


def test_timeout_after_its_block_cancels_nothing():
    async def run():
        with Timeout(0.001) as timeout:
            pass
        with pytest.raises(TimeoutError):
            await block_forever(Timeout(0.01))
        return timeout.is_expired

    assert asyncio.run(run()) is False
