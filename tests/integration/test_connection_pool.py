"""Outgoing connections are reused after a pause, and a silent server still times out."""

import asyncio
from contextlib import aclosing

import httpx
import pytest

from novo_adapters._support import KIB
from novo_receiver.client.http import HttpSender
from novo_receiver.limits import Limits
from tests.support.origin import reply, serve, stall_response

IDLE_TIMEOUT = 5
# Some of these end while aiohttp has paused reading, which is the case that leaves its read timer running.
BODY_SIZES = range(500 * KIB, 1300 * KIB, 90 * KIB)


async def fetch_body(sender, url, idle_timeout, delay=0):
    response = await sender.send(httpx.Request("GET", url), idle_timeout=idle_timeout)
    async with aclosing(response):
        await asyncio.sleep(delay)
        return await response.aread()


def test_connection_idle_for_longer_than_read_timeout_is_reused(make_origin):
    async def fetch_twice(size):
        origin = make_origin(reply(body=bytes(size)))
        async with aclosing(HttpSender(Limits())) as sender:
            await fetch_body(sender, origin.url, IDLE_TIMEOUT, delay=0.1)
            await asyncio.sleep(IDLE_TIMEOUT + 0.2)
            return len(await fetch_body(sender, origin.url, idle_timeout=30))

    async def fetch_all():
        return await asyncio.gather(*map(fetch_twice, BODY_SIZES))

    assert asyncio.run(fetch_all()) == list(BODY_SIZES)


@pytest.mark.parametrize("step", [stall_response, serve(bytes(100), cut_after=10, stall=True)], ids=["head", "body"])
def test_request_to_silent_server_times_out(make_origin, step):
    async def fetch():
        async with aclosing(HttpSender(Limits())) as sender:
            await fetch_body(sender, make_origin(step).url, idle_timeout=0.2)

    with pytest.raises((httpx.ReadTimeout, httpx.ConnectTimeout)):
        asyncio.run(fetch())
