"""
The tab's routes. Each needs permission to read the Dag's task instances and XComs.

They get their data from Airflow's REST API, called in this process as the same user. So they share their code with
the ``taskiter`` command, know nothing of the database, and can show or do nothing that REST would refuse.
"""

import hashlib
import re
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit
from uuid import UUID

import msgspec
from airflow.api_fastapi.app import API_BASE_URL
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.configuration import conf
from fastapi import Body, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse

from taskiter_runner.core.extent import MOST_ITEMS
from taskiter_runner.report.format import UnreadableReport
from taskiter_runner.report.items.detail import detail_of
from taskiter_runner.report.items.listing import Listing
from taskiter_runner.report.items.logs import log_of
from taskiter_runner.report.items.removed import find_removed
from taskiter_runner.report.items.search import LONGEST_TEXT, Search
from taskiter_runner.report.overview import overview_of, read
from taskiter_runner.report.rerun.asking import carry_out
from taskiter_runner.report.rerun.lost_reply import Before, fate_of
from taskiter_runner.report.rerun.plan import Choice, make_plan
from taskiter_runner.report.rest import Rest, RestError, Task
from taskiter_runner.report.tries import find_try
from taskiter_runner.storage.reruns import DATABASE_BACKEND
from taskiter_runner.storage.results.entries import RecordState
from taskiter_runner.storage.results.format import ResultUnavailable
from taskiter_runner.ui.downloads import failures_as_csv, failures_as_json_lines
from taskiter_runner.ui.own_api import rest_as

_PAGE = {file.name: file for file in Path(__file__).with_name("page").iterdir()}
_HEADERS = {
    "Cache-Control": "no-cache, private",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
}
_MOST_SELECTED = 10_000

_may_clear = requires_access_dag("PUT", DagAccessEntity.TASK_INSTANCE)

app = FastAPI(
    openapi_url=None,
    dependencies=[
        Depends(requires_access_dag("GET", entity)) for entity in (DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)
    ],
)


@app.exception_handler(RestError)
@app.exception_handler(UnreadableReport)
@app.exception_handler(ResultUnavailable)
def _refusal(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": str(error)}, error.status if isinstance(error, RestError) else 409)


async def _rest(user: GetUserDep) -> AsyncIterator[Rest]:
    async with rest_as(user) as rest:
        yield rest


async def _task(
    dag_id: str, run_id: str, task_id: str, map_index: int = -1, region_id: UUID | None = None, region_index: int = -1
) -> Task:
    region = {"region_id": str(region_id), "region_index": region_index} if region_id else {}
    return Task(dag_id, run_id, task_id, map_index, region)


RestDep = Annotated[Rest, Depends(_rest)]
TaskDep = Annotated[Task, Depends(_task)]


async def _listing(rest: RestDep, task: TaskDep, try_number: int | None = None) -> Listing:
    return Listing(rest, await find_try(rest, task, try_number))


ListingDep = Annotated[Listing, Depends(_listing)]


async def _from_this_site(request: Request) -> None:
    """Another site's form can't set a header, and browsers say where a script's request comes from."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_own = site == "same-origin"
    else:
        hosts = (headers.get("host"), headers.get("x-forwarded-host"), urlsplit(API_BASE_URL).netloc or None)
        is_own = "origin" not in headers or headers["origin"].partition("://")[2] in hosts
    if not (is_own and "x-taskiter" in headers):
        raise HTTPException(403, "Only the tab itself may ask for a rerun. Behind a proxy, check [api] base_url.")


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json", headers=_HEADERS)


@app.get("/dags/{dag_id}/overview.json")
async def overview(rest: RestDep, task: TaskDep, try_number: int | None = None) -> Response:
    return _json(await read(rest, task, try_number))


@app.get("/dags/{dag_id}/items.json")
async def items(
    rest: RestDep,
    task: TaskDep,
    try_number: int | None = None,
    state: RecordState | Literal["ran", "unchanged", "removed"] | None = None,
    text: Annotated[str, Query(max_length=LONGEST_TEXT)] = "",
    cause: str | None = None,
    step: str | None = None,
    first: int = 0,
    last: int = MOST_ITEMS,
    start: int | None = None,
    limit: Annotated[int, Query(ge=0, le=1000)] = 50,
    counts: bool = False,
) -> Response:
    found, search = await find_try(rest, task, try_number), Search(None, text, cause, range(first, last + 1), step)
    if state == "removed":
        return _json(await find_removed(rest, found, search, start, limit))
    if state == "ran" or state == "unchanged":
        search = replace(search, has_run=state == "ran")
    else:
        search = replace(search, state=state)
    return _json(await Listing(rest, found).find(search, start, limit, counts=counts))


@app.get("/dags/{dag_id}/item.json")
async def item(listing: ListingDep, index: int) -> Response:
    return _json(await detail_of(listing, index))


@app.get("/dags/{dag_id}/log.json", dependencies=[Depends(requires_access_dag("GET", DagAccessEntity.TASK_LOGS))])
async def log(rest: RestDep, listing: ListingDep, index: int) -> Response:
    return _json(await log_of(rest, listing, index))


@app.get("/dags/{dag_id}/failures.{kind}")
async def failures(
    rest: RestDep,
    user: GetUserDep,
    task: TaskDep,
    kind: Literal["csv", "jsonl"],
    try_number: int | None = None,
    spreadsheet: bool = False,
) -> Response:
    if not (found := await find_try(rest, task, try_number)).reported:
        raise HTTPException(404, (await overview_of(rest, found, try_number)).notes[0])

    async def lines() -> AsyncIterator[str | bytes]:
        async with rest_as(user) as own:  # The route's may be closed before the body is sent.
            listing = Listing(own, found)
            texts = (
                failures_as_csv(listing, for_people=spreadsheet) if kind == "csv" else failures_as_json_lines(listing)
            )
            async for text in texts:
                yield text

    name = re.sub(r"[^A-Za-z0-9_.-]", "_", found.reported[0][1].name)
    headers = {**_HEADERS, "Content-Disposition": f'attachment; filename="{name}-failures.{kind}"'}
    return StreamingResponse(lines(), media_type="text/csv" if kind == "csv" else "application/jsonl", headers=headers)


@app.get("/dags/{dag_id}/permissions.json")
def permissions(request: Request, user: GetUserDep) -> Response:
    try:
        _may_clear(request, user)
    except HTTPException:
        return _json({"may_rerun": False})
    return _json({"may_rerun": True})


@app.get("/dags/{dag_id}/server.json")
def server() -> Response:
    """What a rerun must know of this server, and REST does not tell."""
    return _json({"has_custom_state_store": conf.get("state_store", "backend") != DATABASE_BACKEND})


@app.post("/dags/{dag_id}/rerun.json", dependencies=[Depends(_from_this_site), Depends(_may_clear)])
async def rerun(
    rest: RestDep,
    task: TaskDep,
    indexes: Annotated[list[int], Body(max_length=_MOST_SELECTED, default_factory=list)],
    failed: Annotated[bool, Body()] = False,
    downstream: Annotated[bool, Body()] = True,
    step: Annotated[str | None, Body()] = None,
    confirm: Annotated[str | None, Body()] = None,
) -> Response:
    """Without ``confirm`` it only says what would run, and gives the value with which to confirm just that."""
    if not (failed or indexes):
        raise HTTPException(422, "Choose the items to run again.")
    choice = Choice(failed, tuple(range(index, index + 1) for index in indexes), step=step)
    plan = await make_plan(rest, task, choice, downstream=downstream)
    planned = [Before(*(part.instance[name] for name in Before._fields)) for part in plan.parts]
    said = [plan.lines(), plan.warnings(), sorted(indexes), planned]
    digest = hashlib.sha256(msgspec.json.encode(said)).hexdigest() if plan.parts else None
    notes: list[str] = []
    if confirm is not None:
        if confirm != digest:
            raise HTTPException(409, "The task has changed since this was shown, so nothing was cleared. Ask again.")
        notes = await carry_out(rest, task, plan)
    return _json(
        {"lines": plan.lines(), "warnings": plan.warnings(), "planned": planned, "confirm": digest, "notes": notes}
    )


@app.post("/dags/{dag_id}/fate.json")
async def fate(rest: RestDep, task: TaskDep, planned: Annotated[list[Before], Body(embed=True)]) -> Response:
    """For a rerun whose answer was lost. It changes nothing."""
    return _json({"fate": await fate_of(rest, task, planned)})


@app.get("/dags/{dag_id}/{name}")
def page(name: str) -> Response:
    if name not in _PAGE:
        raise HTTPException(404)
    return FileResponse(_PAGE[name], headers=_HEADERS)
