"""One stack, one browser and one run of each finished Dag serve all these tests."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from taskiter_conformance.stack import Stack, find_program
from taskiter_runner.cli import main
from taskiter_runner.report.rest import Task

PATIENCE_MS = 90_000
REMOTE = {
    "common.io.xcom_objectstorage_path": "file://{home}/xcoms",
    "common.io.xcom_objectstorage_threshold": 10_000,
    "core.xcom_backend": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
    "logging.logging_config_class": "remote_logs.CONFIG",
}


@pytest.fixture(scope="session")
def is_remote(request):
    return request.config.getoption("remote")


@pytest.fixture(scope="session")
def stack(is_remote):
    config = {"taskiter.checkpoint_seconds": 0.5, **(REMOTE if is_remote else {})}
    with Stack(config=config, env={"PYTHONPATH": str(Path(__file__).with_name("site"))}) as stack:
        stack.publish(
            {name: (Path(__file__).parent / "dags" / name).read_text() for name in ("finished.py", "steered.py")}
        )
        yield stack


@pytest.fixture(scope="session")
def _started(request, stack):
    """The long run starts with the first test, and ends while others go on."""
    wanted = {name for item in request.session.items for name in item.fixturenames}
    return {name: stack.trigger(name) for name in ("finished", "million") if name in wanted}


@pytest.fixture(scope="session")
def finished(_started):
    return _started["finished"].wait()


@pytest.fixture(scope="session")
def million(_started):
    return _started["million"].wait()


@pytest.fixture
def steer(stack, tmp_path_factory):
    """Starts a run of a steered Dag. ``run.say(word)`` lets items go on, and ``run.calls()`` lists the latest."""
    started = []

    def start(dag_id, *words, **options):
        folder = tmp_path_factory.mktemp(dag_id)
        for word in words:
            (folder / word).touch()
        started.append(run := stack.trigger(dag_id, conf={"folder": str(folder)}, **options))

        def calls():
            found = sorted(map(int, (folder / "calls").read_text().split()))
            (folder / "calls").write_text("")
            return found

        run.say, run.calls = lambda word: (folder / word).touch(), calls
        return run

    yield start
    for run in started:
        run.say("more")
        run.say("end")


@pytest.fixture(scope="session")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"))


class Visitor:
    """Someone who is logged in, with one browser window."""

    def __init__(self, browser, url, token):
        self.url = url
        context = browser.new_context(viewport={"width": 1280, "height": 800}, color_scheme="light")
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.set_default_timeout(PATIENCE_MS)
        context.add_cookies([{"name": "_token", "value": token, "url": f"{url}/"}])
        self.page = context.new_page()
        self.errors = []
        self.page.on("pageerror", lambda error: "/taskiter/" in error.stack and self.errors.append(error.stack))

    def tab(self, run, task, place="", **more):
        """Open the tab's own page, which loads far quicker than Airflow's around it."""
        query = urlencode({"run_id": run.run_id, "task_id": task, **more})
        self.page.goto("about:blank")  # Or another fragment alone would not load it.
        self.page.goto(f"{self.url}/taskiter/dags/{run.dag_id}/tab.html?{query}#{place}".removesuffix("#"))
        return self.page

    def tab_in_airflow(self, run, task):
        self.page.goto(Task(run.dag_id, run.run_id, task).tab_address(self.url))
        return self.page.frame_locator("iframe[title=Items]")


@pytest.fixture
def visit(browser):
    visitors = []

    def visit(url, token):
        visitors.append(Visitor(browser, url, token))
        return visitors[-1]

    yield visit
    for visitor in visitors:
        visitor.page.context.close()
    assert [error for visitor in visitors for error in visitor.errors] == []


@pytest.fixture
def viewer(stack, visit):
    return visit(stack.url, stack.login("viewer"))


@pytest.fixture
def admin(stack, visit):
    return visit(stack.url, stack.login("admin"))


@pytest.fixture
def command(stack, capsys, monkeypatch):
    """Runs ``taskiter`` as the viewer, and returns its exit code and all that it printed."""
    monkeypatch.setenv("AIRFLOW_CLI_TOKEN", stack.login("viewer"))

    def command(name, run, *arguments, url=stack.url):
        with ThreadPoolExecutor(1) as thread:  # Playwright has a loop on this one.
            code = thread.submit(main, [name, run.dag_id, run.run_id, *arguments, "--url", url]).result()
        return code, "".join(capsys.readouterr())

    return command


@pytest.fixture
def get(stack):
    """``get(route, run, task, **query)`` is the response of one of the tab's routes."""

    def get(route, run, task, **query):
        query = {"run_id": run.run_id, "task_id": task, **query}
        return stack.http.get(f"/taskiter/dags/{run.dag_id}/{route}", params=query)

    return get
