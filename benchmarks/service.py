"""The HTTP service that benchmark tasks call. Every route answers with the number in its path."""

import asyncio
import random
import socket
import time
from collections import Counter

from aiohttp import web

LATENCY = 0.05
ALLOWED_PER_SECOND = 200
FAILURE_RATE = 0.05


async def slow(request: web.Request) -> web.Response:
    await asyncio.sleep(LATENCY)
    return web.Response(text=request.match_info["number"])


class Crowd:
    """Answers nobody until the given number of callers are waiting at once."""

    def __init__(self) -> None:
        self._barriers: dict[int, asyncio.Barrier] = {}

    async def gather(self, request: web.Request) -> web.Response:
        size = int(request.query["size"])
        await self._barriers.setdefault(size, asyncio.Barrier(size)).wait()
        return await slow(request)


class Throttled:
    """A token bucket that holds one second's requests. It fails some of those it lets through."""

    def __init__(self) -> None:
        self._tokens = float(ALLOWED_PER_SECOND)
        self._filled = time.monotonic()
        self._random = random.Random(0)
        self._answers: Counter[str] = Counter()

    async def call(self, request: web.Request) -> web.Response:
        now = time.monotonic()
        self._tokens = min(ALLOWED_PER_SECOND, self._tokens + (now - self._filled) * ALLOWED_PER_SECOND)
        self._filled = now
        if self._tokens < 1:
            response = web.Response(status=429, headers={"Retry-After": "1"})
        else:
            self._tokens -= 1
            response = web.Response(status=503) if self._random.random() < FAILURE_RATE else await slow(request)
        self._answers[str(response.status)] += 1
        return response

    async def answers(self, request: web.Request) -> web.Response:
        return web.json_response(self._answers)


if __name__ == "__main__":
    app, throttled = web.Application(), Throttled()
    app.router.add_get("/slow/{number}", slow)
    app.router.add_get("/crowd/{number}", Crowd().gather)
    app.router.add_get("/throttled/{number}", throttled.call)
    app.router.add_get("/answers", throttled.answers)
    web.run_app(app, sock=socket.socket(fileno=0), backlog=4096, access_log=None)
