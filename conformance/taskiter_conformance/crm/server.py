"""
The server. It listens on its standard input, and every route follows the name of an account.

    GET   /customers?cursor=    {"customers": [{"id": 0}, ...], "next": a cursor, or null on the last page}
    GET   /customers/17         {"id": 17, "name": "Customer 17", "orders": 3}
    POST  /embeddings           for {"texts": [...]}, {"embeddings": [[its words], ...]}; a word costs one token
    POST  /token                {"token": ..., "expires_in": seconds}, to send as "Authorization: Bearer ..."
    PATCH /settings             changes `Settings`, and opens the account if it is new
    GET   /usage                `Usage`

The second and third are *calls*: they take `latency`, and get 429 above the cap or a budget.
"""

from __future__ import annotations

import asyncio
import base64
import math
import secrets
import socket
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    customers: int = 1000
    page_size: int = 100
    page_latency: float = 0
    latency: float = 0
    lost_every: int | None = None
    """One customer in so many is listed but gets 404: the one in the middle of each such stretch."""
    token_seconds: float | None = None
    """How long an access token is good for. None asks for no token."""
    cap: int | None = None
    """The most calls at once."""
    later_cap: tuple[int, int] | None = None
    """A number of served calls, and what `cap` becomes after them."""
    budget: int | None = None
    """The most tokens in any `budget_seconds`."""
    most_calls: int | None = None
    """The same for calls."""
    budget_seconds: float = 60
    retry_after: float | None = None
    """The ``Retry-After`` of a refusal over the cap. One over the budget always says when the call would fit."""


class Usage(msgspec.Struct):
    pages: int = 0
    served: int = 0
    refused: int = 0
    """Calls that got 429."""
    unauthorized: int = 0
    logins: int = 0
    connections: int = 0
    """TCP connections that have carried a call."""
    most_at_once: int = 0
    tokens: int = 0
    pages_before_first_call: int | None = None
    """How many pages had been answered when the first call came."""
    seconds: float = 0
    """From the first call's arrival to the last one's answer."""
    capacity: float = 0
    """How many calls the cap had room for in those seconds, at the time that a call really took."""


class Tenant:
    """One account's settings and what it has used."""

    def __init__(self) -> None:
        self.settings, self.usage = Settings(), Usage()
        self._expiries: dict[str, float] = {}
        self._transports: weakref.WeakSet[Any] = weakref.WeakSet()
        self._spendings: deque[tuple[float, int]] = deque()
        self._spent = self._at_once = 0
        self._last_answer: float | None = None
        self._place_seconds = self._busy_seconds = 0.0

    async def change(self, request: web.Request) -> web.Response:
        try:
            self.settings = msgspec.convert(msgspec.structs.asdict(self.settings) | await request.json(), Settings)
        except msgspec.ValidationError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return _json(self.settings)

    async def report(self, request: web.Request) -> web.Response:
        return _json(self.usage)

    async def log_in(self, request: web.Request) -> web.Response:
        token, seconds = secrets.token_hex(8), self.settings.token_seconds or 3600
        self._expiries[token] = time.monotonic() + seconds
        self.usage.logins += 1
        return _json({"token": token, "expires_in": seconds})

    async def page(self, request: web.Request) -> web.Response:
        self._check_token(request)
        try:
            start = int(base64.urlsafe_b64decode(request.query.get("cursor", "")) or 0)
        except ValueError:
            raise web.HTTPBadRequest(text="no such cursor") from None
        await asyncio.sleep(self.settings.page_latency)
        end = min(start + self.settings.page_size, self.settings.customers)
        cursor = base64.urlsafe_b64encode(b"%d" % end).decode() if end < self.settings.customers else None
        self.usage.pages += 1
        return _json({"customers": [{"id": number} for number in range(start, end)], "next": cursor})

    async def customer(self, request: web.Request) -> web.Response:
        number, every = int(request.match_info["number"]), self.settings.lost_every
        await self._call(request, tokens=0)
        if number >= self.settings.customers or (every and number % every == every // 2):
            raise web.HTTPNotFound
        return _json({"id": number, "name": f"Customer {number}", "orders": number % 7})

    async def embeddings(self, request: web.Request) -> web.Response:
        words = [len(text.split()) for text in (await request.json())["texts"]]
        await self._call(request, tokens=sum(words))
        return _json({"embeddings": [[count] for count in words]})

    async def _call(self, request: web.Request, tokens: int) -> None:
        usage, began = self.usage, time.monotonic()
        self._check_token(request)
        if request.transport is not None and request.transport not in self._transports:
            self._transports.add(request.transport)
            usage.connections += 1
        if self._last_answer is None:
            self._last_answer, usage.pages_before_first_call = began, usage.pages
        if self.settings.cap is not None and self._at_once >= self.settings.cap:
            raise self._refusal(self.settings.retry_after)
        self._spend(tokens, began)
        self._at_once += 1
        usage.most_at_once = max(usage.most_at_once, self._at_once)
        try:
            await asyncio.sleep(self.settings.latency)
        finally:
            self._at_once -= 1
        self._count_answer(began, self._last_answer)

    def _count_answer(self, began: float, last_answer: float) -> None:
        usage, settings = self.usage, self.settings
        self._last_answer = now = time.monotonic()
        usage.served += 1
        usage.seconds += now - last_answer
        self._place_seconds += (now - last_answer) * (settings.cap or 0)
        self._busy_seconds += now - began
        usage.capacity = self._place_seconds * usage.served / self._busy_seconds
        if settings.later_cap and usage.served == settings.later_cap[0]:
            settings.cap = settings.later_cap[1]

    def _spend(self, tokens: int, now: float) -> None:
        settings, spendings = self.settings, self._spendings
        if settings.budget is not None or settings.most_calls is not None:
            began = now - settings.budget_seconds
            while spendings and spendings[0][0] <= began:
                self._spent -= spendings.popleft()[1]
            if settings.budget is not None and (excess := self._spent + tokens - settings.budget) > 0:
                for then, spent in spendings:
                    if (excess := excess - spent) <= 0:
                        raise self._refusal(then - began)
                raise web.HTTPBadRequest(text=f"{tokens} tokens are more than the whole budget")
            if settings.most_calls and len(spendings) >= settings.most_calls:
                raise self._refusal(spendings[-settings.most_calls][0] - began)
            spendings.append((now, tokens))
            self._spent += tokens
        self.usage.tokens += tokens

    def _refusal(self, wait: float | None) -> web.HTTPException:
        self.usage.refused += 1
        return web.HTTPTooManyRequests(headers={} if wait is None else {"Retry-After": str(math.ceil(wait))})

    def _check_token(self, request: web.Request) -> None:
        if self.settings.token_seconds is not None:
            token = request.headers.get("Authorization", "").removeprefix("Bearer ")
            if self._expiries.get(token, 0) <= time.monotonic():
                self.usage.unauthorized += 1
                raise web.HTTPUnauthorized(text="the token is missing or has expired; POST to /token for another")


def application() -> web.Application:
    app, tenants = web.Application(), dict[str, Tenant]()

    def route(method: str, path: str, handle: Callable[[Tenant, web.Request], Awaitable[web.Response]]) -> None:
        async def for_account(request: web.Request) -> web.Response:
            if (account := request.match_info["account"]) not in tenants:
                if method != "PATCH":
                    raise web.HTTPNotFound(text=f"there is no account {account}")
                tenants[account] = Tenant()
            return await handle(tenants[account], request)

        app.router.add_route(method, f"/{{account}}{path}", for_account)

    route("GET", r"/customers/{number:\d+}", Tenant.customer)
    route("GET", "/customers", Tenant.page)
    route("POST", "/embeddings", Tenant.embeddings)
    route("POST", "/token", Tenant.log_in)
    route("PATCH", "/settings", Tenant.change)
    route("GET", "/usage", Tenant.report)
    return app


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


if __name__ == "__main__":
    web.run_app(application(), sock=socket.socket(fileno=0), backlog=4096, access_log=None)
