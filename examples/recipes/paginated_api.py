"""
Lists the customers of an API page by page, and fetches each one over a single session whose token expires.

It uses the HTTP connection ``crm``: its host is the API's base URL, and its login and password get a token.

- The source runs inside the task, so the first customers are fetched while later pages are still unread.
- The source and the items both take ``crm()``, so they share one session and one token. When that expires, many items
  get a 401 at once. The first takes a lock and logs in, and the others use its token.
- An item fails only if it raises, so the client calls ``raise_for_status()``.
- ``adaptive=True`` narrows the task when the API answers 429, so 64 is only a ceiling.
- ``retry_on`` leaves out a 404, which would only fail again. ``tolerated_failures`` lets a few of those pass.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from airflow.sdk import Connection, dag, task

from taskiter_runner import ItemPolicy, XComIterable, iterate, resource, source


class Api:
    def __init__(self, session: aiohttp.ClientSession, credentials: dict[str, str | None]) -> None:
        self._session = session
        self._credentials = credentials
        self._token: str | None = None
        self._lock = asyncio.Lock()

    async def get(self, path: str, **query: str) -> Any:
        token, logins_left = self._token or await self._replace(None), 2
        while True:
            async with self._session.get(path, params=query, headers={"Authorization": f"Bearer {token}"}) as response:
                if response.status != 401 or not logins_left:
                    response.raise_for_status()
                    return await response.json()
            token, logins_left = await self._replace(token), logins_left - 1

    async def _replace(self, expired: str | None) -> str | None:
        async with self._lock:  # Many items find the token expired at once. Only the first logs in.
            if self._token == expired:
                async with self._session.post("token", json=self._credentials, raise_for_status=True) as response:
                    self._token = (await response.json())["token"]
            return self._token


@resource
async def crm() -> AsyncIterator[Api]:
    connection = await Connection.async_get("crm")
    async with aiohttp.ClientSession(f"{connection.host}/") as session:
        yield Api(session, {"login": connection.login, "password": connection.password})


@source
async def customer_ids(api: Api) -> AsyncIterator[int]:
    cursor = ""
    while cursor is not None:
        page = await api.get("customers", cursor=cursor)
        for customer in page["customers"]:
            yield customer["id"]
        cursor = page["next"]


policy = ItemPolicy(
    key="{customer_id}",
    adaptive=True,
    timeout=30,
    retries=2,
    retry_on=(aiohttp.ClientConnectionError, TimeoutError),
    tolerated_failures="1%",
)


@task(task_concurrency=64, retries=2, item_policy=policy)
async def count_orders(customer_id: int, api: Api) -> int:
    customer = await api.get(f"customers/{customer_id}")
    return int(customer["orders"])


@task(multiple_outputs=False)
def summarize(orders: XComIterable[int]) -> dict[str, Any]:
    return {"customers": len(orders), "orders": sum(orders), "lost": [each.key for each in orders.records("failed")]}


@dag(schedule=None)
def paginated_api() -> None:
    summarize(iterate(count_orders.partial(api=crm()), customer_id=customer_ids(crm())))


paginated_api()
