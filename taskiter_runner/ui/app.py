"""
The tab's routes. Each needs permission to read the Dag's task instances and XComs.

They get their data from Airflow's REST API, called in this process as the same user. So they share their code with
``taskiter report``, know nothing of the database, and can show nothing that REST would refuse.
"""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated
from uuid import UUID

import httpx
import msgspec
from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from fastapi import Depends, FastAPI, HTTPException, Response
from fastapi.responses import FileResponse, StreamingResponse

from taskiter_runner.report.format import Report, UnreadableReport
from taskiter_runner.report.overview import Overview, read
from taskiter_runner.report.rest import Rest, RestError, Task

_PAGE = {file.name: file for file in Path(__file__).with_name("page").iterdir()}
_HEADERS = {
    "Cache-Control": "no-cache, private",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
}

app = FastAPI(
    openapi_url=None,
    dependencies=[
        Depends(requires_access_dag("GET", entity)) for entity in (DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)
    ],
)


async def _read(
    user: GetUserDep,
    dag_id: str,
    run_id: str,
    task_id: str,
    map_index: int = -1,
    region_id: UUID | None = None,
    region_index: int = -1,
) -> Overview:
    from airflow.api_fastapi.main import app as airflow  # It is still being built when this module is imported.

    region = {"region_id": str(region_id), "region_index": region_index} if region_id else {}
    headers = {"Authorization": f"Bearer {get_auth_manager().generate_jwt(user)}", "Accept-Encoding": "identity"}
    transport = httpx.ASGITransport(airflow, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as client:
        try:
            return await read(Rest(client), Task(dag_id, run_id, task_id, map_index, region))
        except RestError as error:
            raise HTTPException(error.status, str(error)) from None
        except UnreadableReport as error:
            raise HTTPException(409, str(error)) from None


@app.get("/dags/{dag_id}/overview.json")
def overview(overview: Annotated[Overview, Depends(_read)]) -> Response:
    return Response(msgspec.json.encode(overview), media_type="application/json", headers=_HEADERS)


@app.get("/dags/{dag_id}/failures.csv")
def failures(overview: Annotated[Overview, Depends(_read)]) -> Response:
    if overview.report is None:
        raise HTTPException(404, overview.notes[0])
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", overview.report.name)
    headers = {**_HEADERS, "Content-Disposition": f'attachment; filename="{name}-failures.csv"'}
    return StreamingResponse(_as_csv(overview.report), media_type="text/csv", headers=headers)


@app.get("/dags/{dag_id}/{name}")
def page(name: str) -> Response:
    if name not in _PAGE:
        raise HTTPException(404)
    return FileResponse(_PAGE[name], headers=_HEADERS)


def _as_csv(report: Report) -> Iterator[str]:
    yield "index,label,error,message,attempts,seconds\r\n"
    rows = _rows(report)
    while chunk := list(islice(rows, 10_000)):
        csv.writer(text := io.StringIO()).writerows(chunk)
        yield text.getvalue()


def _rows(report: Report) -> Iterator[list[object]]:
    """Yield a row for every failed index, with what else is known of it."""
    types = {cause.id: cause.type for cause in report.causes}
    listed = {failure.index: failure for failure in report.failures}
    for index in sorted({*listed, *report.failed_indexes()}):
        if one := listed.get(index):
            yield [index, *map(_inert, (one.label or "", types[one.cause], one.message)), one.attempts, one.seconds]
        else:
            yield [index, "", "", "", "", ""]


def _inert(text: str) -> str:
    """Keep a spreadsheet from taking text for a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
