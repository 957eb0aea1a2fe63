import asyncio

from novo_adapters._support import MIB
from novo_receiver.limits import Limits
from novo_receiver.web.streaming import ReadBudget


def test_read_budget_opens_reserve_memory_without_reducing_reader_share():
    async def reserve():
        budget = ReadBudget(Limits(max_read_bytes=64 * MIB))
        opens = [budget.reserve_for_open(MIB) for _ in range(32)]
        assert budget.free_bytes == 32 * MIB
        assert budget.reserve_chunk(4 * MIB).size == 4 * MIB
        for reservation in opens * 2:
            reservation.release()
        assert (budget.opening_count, budget.free_bytes) == (0, 60 * MIB)

    asyncio.run(reserve())
