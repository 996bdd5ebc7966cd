"""Calling Airflow's REST API from inside its own process, as the user who has called us."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, MutableMapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
from airflow.api_fastapi.app import get_auth_manager

from taskiter_runner.report.rest import Rest

Message = MutableMapping[str, Any]


@asynccontextmanager
async def rest_as(user: Any) -> AsyncIterator[Rest]:
    headers = {"Authorization": f"Bearer {get_auth_manager().generate_jwt(user)}", "Accept-Encoding": "identity"}
    async with httpx.AsyncClient(transport=_Transport(), base_url="http://localhost", headers=headers) as client:
        yield Rest(client)


class _Transport(httpx.AsyncBaseTransport):
    """httpx's own holds a whole response before it gives any, and a log may be larger than the server's memory."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        answer = _Answer(request)
        try:
            start = await answer.messages.get() or {"status": 500}
        except BaseException:
            await answer.aclose()
            raise
        return httpx.Response(start["status"], headers=start.get("headers"), stream=answer if "type" in start else None)


class _Answer(httpx.AsyncByteStream):
    def __init__(self, request: httpx.Request) -> None:
        self.messages: asyncio.Queue[Message | None] = asyncio.Queue(1)
        self._has_ended = False
        self._serving = asyncio.create_task(self._serve(request))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (message := await self.messages.get()) is not None:
            yield message.get("body", b"")
        self._has_ended = True

    async def aclose(self) -> None:
        if not self._has_ended:
            self._serving.cancel()

    async def _serve(self, request: httpx.Request) -> None:
        from airflow.api_fastapi.main import app  # It is still being built when this module is imported.

        async def passing_on(scope: Message, receive: Any, send: Any) -> None:
            async def hand_over(message: Message) -> None:
                await self.messages.put(message)
                await send({**message, "body": b""})

            await app(scope, receive, hand_over)

        with suppress(Exception):  # Airflow has answered 500, unless it had begun another answer.
            await httpx.ASGITransport(passing_on).handle_async_request(request)
        await self.messages.put(None)
