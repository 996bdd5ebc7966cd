"""A Dag run of one task, which a test can rerun, and look at as the tab and the commands do."""

import contextvars
from functools import partial
from unittest import mock

import httpx
from airflow.sdk import DAG

from taskiter_runner.report import overview, rest
from taskiter_runner.report.items.listing import Listing
from taskiter_runner.report.items.search import Search
from taskiter_runner.report.tries import find_try

from .histories import Step
from .reference import Try
from .rest import Rest
from .server import DAG_ID, RUN_ID, Server
from .worker import Process


class Run:
    def __init__(self, define, across=0):
        self.server, self._define = Server(), define
        self.instances = [*(self.server.add("work__shares", n) for n in range(across)), self.server.add("work")]
        self.go()

    def go(self):
        with DAG(DAG_ID, auto_register=False) as self._dag:
            self._define()
        for each in (each for each in self.instances if each.is_due):
            process = Process(self.server, None, each, Step(), Try(), [], None)
            contextvars.copy_context().run(process.run, self._dag.get_task(each.task_id))

    def rerun(self, *options):
        code, said = Rest(self.server, self._dag, None, self.instances).rerun("work", *options)
        assert code == 0, said
        self.go()
        return said

    def _ask(self, question):
        transport = httpx.MockTransport(Rest(self.server, self._dag, None, [])._carry)
        with (
            mock.patch.object(httpx, "AsyncClient", partial(httpx.AsyncClient, transport=transport)),
            mock.patch.object(rest.Rest, "started_since", mock.AsyncMock(return_value=set())),
        ):
            address = rest.Task(DAG_ID, RUN_ID, "work", -1)
            return rest.with_rest("http://airflow.invalid", "token", lambda api: question(api, address))

    @property
    def overview(self):
        return self._ask(overview.read)

    def find(self, text=""):
        async def question(api, address):
            return await Listing(api, await find_try(api, address)).find(Search(None, text), None, 50, counts=True)

        return self._ask(question)
