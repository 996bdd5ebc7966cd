"""``airflow api-server``, which also records Execution API requests and hands out workloads as a scheduler would."""

import asyncio
import functools
import gc
import hmac
import json
import os
from pathlib import Path
from typing import Any

import jwt
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Observed:
    """Airflow's application, wrapped."""

    def __init__(self, app: ASGIApp, notes: Path) -> None:
        self._app = app
        self._notes = notes
        self._requests = (notes / "requests").open("a", buffering=1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, path = Request(scope, receive), scope["path"]
        if path == "/stack/workload":
            return await (await _serve_workload(request))(scope, receive, send)

        async def note_then_send(message: Message) -> None:
            if message["type"] == "http.response.start" and path.startswith("/execution/"):
                route = getattr(scope.get("route"), "path", path)
                size = int(request.headers.get("content-length", 0))
                print(json.dumps([_caller(request), f"{request.method} {route}", size]), file=self._requests)
            await send(message)

        await self._app(scope, receive, note_then_send)
        if request.method != "GET" and (path.startswith("/api/") or path.endswith("/state") or "/dag-runs/" in path):
            (self._notes / "news").touch()


def _caller(request: Request) -> str | None:
    token = request.headers.get("authorization", "").removeprefix("Bearer ")
    try:
        return jwt.decode(token, options={"verify_signature": False}).get("sub")
    except jwt.InvalidTokenError:
        return None


async def _serve_workload(request: Request) -> Response:
    if not hmac.compare_digest(request.headers.get("stack-key", "").encode(), os.environ["STACK_KEY"].encode()):
        return Response("the stack's key is missing or wrong", 403)
    try:
        return Response(await run_in_threadpool(_queue, **await request.json()))
    except LookupError as error:
        return Response(str(error), 409)


def _queue(dag_id: str, run_id: str, task_id: str, map_index: int) -> str:
    """Queue the next try of a task instance and return its workload."""
    from airflow.executors.base_executor import BaseExecutor
    from airflow.executors.workloads import ExecuteTask
    from airflow.models.dagbag import DBDagBag
    from airflow.models.dagrun import DagRun
    from airflow.utils.session import create_session
    from airflow.utils.state import DagRunState

    with create_session(scoped=False) as session:
        run: Any = DagRun.find(dag_id=dag_id, run_id=run_id, session=session)[0]
        run.dag = DBDagBag().get_dag_for_run(run, session=session)
        run.state = DagRunState.RUNNING
        if map_index >= 0:
            run.task_instance_scheduling_decisions(session=session)  # Expands mapped tasks.
        instance = run.get_task_instance(task_id, map_index=map_index, session=session)
        if instance is None:
            raise LookupError(f"{dag_id} has no task instance {task_id} with map index {map_index}")
        instance.task = run.dag.get_task(task_id)
        if not run.schedule_tis([instance], session=session):
            raise LookupError(f"{dag_id}.{task_id} is {instance.state}; clear it or mark it failed first")
        session.refresh(instance)
        instance.state = "queued"
        session.flush()
        return ExecuteTask.make(instance, generator=BaseExecutor().jwt_generator).model_dump_json()


def _audit_off_the_loop() -> None:
    """
    Write REST's audit log on a thread.

    Airflow writes it on the event loop. On SQLite that deadlocks with a request that holds the write lock and needs the
    loop to commit: the server stands still until the lock's timeout, then answers 500.
    """
    from airflow.api_fastapi.logging import decorators

    stock = decorators.action_logging

    def action_logging(event: str | None = None) -> Any:
        on_the_loop = stock(event)

        @functools.wraps(on_the_loop)
        async def on_a_thread(request: Request, **others: Any) -> None:
            await request.body()  # Only this loop can receive it; the request keeps it for the thread.
            await run_in_threadpool(asyncio.run, on_the_loop(request, **others))

        return on_a_thread

    decorators.action_logging = action_logging


def main() -> None:
    gc.disable()  # Start-up makes millions of objects that all stay.
    from airflow.__main__ import main as airflow

    if os.environ["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"].startswith("sqlite"):
        _audit_off_the_loop()  # Before the routes are imported.
    from airflow.api_fastapi import main as server

    server.app = Observed(server.app, Path(os.environ["STACK_NOTES"]))  # type: ignore[assignment]
    gc.freeze()
    gc.enable()
    airflow()


if __name__ == "__main__":
    main()
