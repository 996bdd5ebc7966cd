"""A second API server on the stack's database, with the FAB auth manager, behind a proxy under a base path."""

import secrets
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from taskiter_conformance.proxy import Proxy
from taskiter_conformance.stack.processes import SCRIPTS, free_port

pytestmark = pytest.mark.needs("chromium")

ROUTES = ["tab.html", "overview.json", "items.json", "item.json", "failures.csv", "permissions.json"]


@pytest.fixture(scope="module")
def fab(stack):
    port, password = free_port(), secrets.token_hex(8)
    with Proxy(f"http://127.0.0.1:{port}") as proxy, httpx.Client(timeout=60, trust_env=False) as http:
        url = f"{proxy.url}/team/airflow"
        env = {
            "AIRFLOW__API__BASE_URL": url,
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__CORE__AUTH_MANAGER": "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager",
        }
        users = stack.spawn("fab", sys.executable, Path(__file__).with_name("site") / "fab_users.py", password, env=env)
        assert users.wait() == 0, stack.output("fab")
        server = stack.spawn("fab", sys.executable, "-P", SCRIPTS / "api_server.py", "api-server", env=env)
        tokens = {}

        def login(user):
            assert server.poll() is None, stack.output("fab")
            with suppress(httpx.TransportError):
                if user not in tokens:
                    answer = http.post(f"{url}/auth/token", json={"username": user, "password": password})
                    tokens[user] = answer.raise_for_status().json()["access_token"]
                return tokens[user]

        def status(user, route, run, task):
            headers = {"Authorization": f"Bearer {login(user)}"} if user else {}
            query = {"run_id": run.run_id, "task_id": task, "index": 1}
            return http.get(f"{url}/taskiter/dags/{run.dag_id}/{route}", params=query, headers=headers).status_code

        stack.wait_until(lambda: login("User"), "the second API server to start")
        yield SimpleNamespace(url=url, login=login, status=status, proxy=proxy)
        server.terminate()
        server.wait()


def test_each_route_needs_its_permissions_on_that_dag(fab, finished, steer):
    other = steer("again").wait()
    for route in ROUTES:
        assert fab.status(None, route, finished, "talk") == 401, route
        assert fab.status("no_xcoms", route, finished, "talk") == 403, route
        assert fab.status("one_dag", route, finished, "talk") == 200, route
        assert fab.status("one_dag", route, other, "work") == 403, route
    assert [fab.status(user, "log.json", finished, "talk") for user in ("one_dag", "no_xcoms", "Viewer")] == [
        403,
        403,
        200,
    ]


def test_a_user_who_may_not_read_logs_sees_the_rest_of_an_item(fab, finished, visit, command, monkeypatch):
    tab = visit(fab.url, fab.login("one_dag")).tab(finished, "talk")
    tab.locator("#items button").first.click()
    expect(tab.locator("#item-parts")).to_contain_text("LookupError: no row 16")
    expect(tab.locator("#item-log-notes")).to_have_text("You may not read this Dag's logs.")
    monkeypatch.setenv("AIRFLOW_CLI_TOKEN", fab.login("one_dag"))
    code, text = command("item", finished, "talk", "1", url=fab.url)
    assert (code, "printed" in text, "The log can't be read. Airflow answered 403" in text) == (0, False, True)


def test_under_a_base_path_a_viewer_may_not_rerun_and_a_user_may(fab, steer, visit):
    run = steer("spread_again").wait()
    viewer = visit(fab.url, fab.login("Viewer"))
    with viewer.page.expect_response("**/permissions.json"):
        tab = viewer.tab(run, "work")
    expect(tab.locator("#items button")).to_have_text(["1", "2", "3"])
    expect(tab.locator("#rerun-failed")).to_be_hidden()
    tab.evaluate("document.getElementById('rerun-failed').click()")
    expect(tab.locator("#plan")).to_have_text("Forbidden")

    run.calls()
    run.say("fixed")
    user = visit(fab.url, fab.login("User"))
    tab = user.tab_in_airflow(run, "work")
    tab.get_by_role("link", name="work__shares[2]").click()
    expect(tab.locator("#where")).to_contain_text("work__shares[2]")
    assert user.page.url.startswith(f"{fab.url}/dags/spread_again/")
    with user.page.expect_download() as download:
        tab.get_by_text("Download CSV").click()
    assert "2,row 8,ValueError" in download.value.path().read_text()
    tab.get_by_role("button", name="Rerun failed").click()
    tab.locator("#confirm").click()
    expect(tab.locator("#state")).to_have_text("Succeeded")
    assert run.wait().calls() == [8]
    assert [one.route for one in fab.proxy.exchanges("*taskiter*") if " /team/airflow/" not in one.route] == []
