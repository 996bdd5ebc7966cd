"""Work that waits, done alike by the iterated Dags and by the hand-written loops."""

import asyncio
import functools
import time


def wait_in_thread(x):
    time.sleep(0.05)
    return x


async def wait_briefly(x):
    await asyncio.sleep(0.05)
    return x


async def wait_a_second(x):
    await asyncio.sleep(1)
    return x


@functools.cache
def session():
    import aiohttp

    return aiohttp.ClientSession(raise_for_status=True)


async def call(x, url):
    async with session().get(f"{url}/{x}") as response:
        return int(await response.text())


async def in_coroutines(function, items, width):
    results, pending = [None] * len(items), enumerate(items)

    async def worker():
        for index, item in pending:
            results[index] = await function(item)

    await asyncio.gather(*(worker() for _ in range(width)))
    return results
