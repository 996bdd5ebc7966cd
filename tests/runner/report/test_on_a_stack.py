"""The log, the stored report, the metrics and the command, on an Airflow set up to make a report hard to keep."""

import json
import re
import socket
import threading
from collections import Counter
from pathlib import Path

import httpx
import pytest

from taskiter_conformance.stack import Stack, in_dag_file
from taskiter_runner.cli import main
from taskiter_runner.report.overview import fetch
from taskiter_runner.report.rest import Task

FAILED = sorted([*range(7, 200, 20), 150])


@pytest.fixture(scope="module")
def statsd():
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        lines = []

        def listen():
            while packet := server.recv(65536):
                lines.extend(packet.decode().splitlines())

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        yield server.getsockname()[1], lines
        server.sendto(b"", server.getsockname())
        listener.join()


@pytest.fixture(scope="module")
def stack(statsd):
    config = {
        "core.auth_manager": "guarded_dags.Guarded",
        "core.xcom_backend": "strict_xcoms.StrictXCom",
        "metrics.metrics_allow_list": "taskiter",
        "metrics.statsd_host": "127.0.0.1",
        "metrics.statsd_influxdb_enabled": True,
        "metrics.statsd_on": True,
        "metrics.statsd_port": statsd[0],
        "state_store.clear_on_success": True,
        "taskiter.lookup_cache_seconds": 0,
    }
    with Stack(config=config, env={"PYTHONPATH": str(Path(__file__).with_name("site"))}) as stack:
        yield stack


@pytest.fixture
def report(stack, capsys, monkeypatch):
    """Runs ``taskiter report`` and returns its exit code and output."""
    monkeypatch.delenv("AIRFLOW_CLI_TOKEN", raising=False)
    monkeypatch.setenv("TASKITER_USERNAME", "viewer")
    monkeypatch.setenv("TASKITER_PASSWORD", stack.passwords["viewer"])

    def command(run, task, *options):
        code = main(["report", run.dag_id, run.run_id, task, "--url", stack.url, *options])
        return code, *capsys.readouterr()

    return command


if in_dag_file("reported.py"):
    import asyncio
    import logging
    import sys
    import time

    import structlog
    from airflow.sdk import Variable, dag, task
    from airflow.sdk.log import mask_secret

    from taskiter_runner import ItemPolicy

    @dag
    def mixed():
        @task(task_concurrency=4, item_policy=ItemPolicy(label="user {n}"))
        def fetch(n):
            if n == 150:
                mask_secret("swordfish-" + str(n))
                raise PermissionError(f"the key swordfish-{n} was refused")
            if n % 20 == 7:
                raise LookupError(f"no user {n}")
            return n

        @task(task_concurrency=8, item_policy=ItemPolicy(label="{n}%s"))
        def talk(n):
            print("printed", n, "a\nsecond line", n)
            print("complained", n, file=sys.stderr)
            logging.getLogger("mine").info("logged %d", n)
            structlog.get_logger().info(f"structured {n}")

        @task(task_concurrency=8)
        async def murmur(n):
            await asyncio.to_thread(print, "from a thread", n)
            print("unfinished", n, end="")

        @task(retries=1)
        def flaky(n, ti):
            if n == 3 and ti.try_number == 1:
                raise ValueError("not yet")
            return n

        @task
        def plain():
            pass

        fetch.iterate(n=range(200))
        talk.iterate(n=range(40))
        murmur.iterate(n=range(20))
        flaky.iterate(n=range(5))
        plain()

    mixed()


def test_the_log_opens_and_sums_up_without_a_line_per_item(runs):
    records = runs("mixed").log_records("fetch")
    log = runs("mixed").log("fetch")
    assert "Iterating fetch: 200 items, 4 at a time, ItemPolicy(label='user {n}')" in log
    assert re.search(r"fetch failed after .*: 200 items, 189 succeeded, 11 failed", log)
    assert re.search(r"10 x LookupError: no user \d+ \(at reported.py:\d+ in fetch\)", log)
    assert "fetch[7] (user 7), fetch[27] (user 27), fetch[47] (user 47) and 7 more" in log
    assert "Slowest items:" in log
    assert sum("error_detail" in record for record in records if record.get("logger") == "taskiter") == 3 + 1
    assert len(records) < 60


def test_what_an_item_logs_or_prints_carries_its_index_and_label(runs):
    events = [record["event"] for record in runs("mixed").log_records("talk")]
    for n in range(40):
        for said in (f"printed {n} a", f"second line {n}", f"complained {n}", f"logged {n}", f"structured {n}"):
            assert events.count(f"talk[{n}] ({n}%s): {said}") == 1
    log = runs("mixed").log("murmur")
    for n in range(20):
        assert re.search(rf"^murmur\[{n}\].*: from a thread {n}$", log, re.MULTILINE)
        assert re.search(rf"^murmur\[{n}\].*: unfinished {n}$", log, re.MULTILINE)


def test_a_secret_is_in_neither_the_report_nor_the_log(runs):
    stored = json.dumps(runs("mixed").xcom("fetch", "taskiter.report"))
    assert "the key *** was refused" in stored
    assert "swordfish-150" not in stored + runs("mixed").log("fetch")


def test_the_report_outlasts_a_retry_and_success_whatever_the_backend(runs):
    assert runs("mixed").states["flaky"] == "success"
    stored = runs("mixed").xcom("flaky", "taskiter.report")
    assert (stored["state"], stored["try_number"]) == ("success", 2)
    assert (stored["counts"]["kept"], stored["counts"]["success"]) == (4, 1)
    assert "4 outcomes stored by earlier tries" in runs("mixed").log("flaky", 2)


def test_metrics_count_and_time_the_items(runs, statsd):
    runs("mixed")
    sums = Counter()
    for line in statsd[1]:
        if found := re.fullmatch(r"airflow\.taskiter\.([\w.]+),.*task_id=fetch\b.*:([\d.]+)\|(c|ms)", line):
            sums[found[1], found[3]] += float(found[2])
    assert (sums["items.success", "c"], sums["items.failed", "c"]) == (189, 11)
    assert sums["iteration.duration", "ms"] > 0
    assert ("item.duration", "ms") in sums


def test_the_command_prints_text_or_json(runs, report):
    code, text, _ = report(runs("mixed"), "fetch")
    assert code == 1
    assert "200/200 done (100%), 11 failed" in text
    assert "runs at least the 11 failed items" in text
    assert json.loads(report(runs("mixed"), "fetch", "--json")[1])["failed_indexes"] == FAILED
    assert report(runs("mixed"), "talk")[0] == 0


def test_an_item_shows_what_a_backend_leaves_within_reach(runs, stack, capsys, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CLI_TOKEN", stack.login("viewer"))
    assert main(["item", "mixed", runs("mixed").run_id, "fetch", "user 150", "--url", stack.url]) == 1
    text = capsys.readouterr().out
    assert "Its input is not shown: the XCom backend keeps it where REST can't read." in text
    assert "Input (preview):\n  {'n': 150}" in text
    assert ("the key *** was refused" in text, "swordfish-150" in text) == (True, False)


if in_dag_file("reported.py"):

    @dag
    def spread():
        @task
        def split(n):
            if n in (0, 27):
                raise ValueError(f"no {n}")

        split.spread(across=3).iterate(n=range(30))

    spread()


def test_the_shares_of_a_spread_task_add_up(runs, report):
    whole = json.loads(report(runs("spread"), "split", "--json")[1])
    assert (whole["task_state"], whole["failed_indexes"]) == ("failed", [0, 27])
    assert whole["report"]["counts"]["success"] == 28
    assert [cause["count"] for cause in whole["report"]["causes"]] == [2]
    assert [share["task_state"] for share in whole["shares"]] == ["failed", "success", "failed"]
    last = json.loads(report(runs("spread"), "split__shares", "--map-index", "2", "--json")[1])
    assert (last["report"]["own"]["count"], last["failed_indexes"]) == (10, [27])
    times = [(each["number"], each["done"], each["seconds"] > 0) for each in whole["report"]["shares"]]
    assert times == [(number, 10, True) for number in range(3)]


if in_dag_file("reported.py"):

    @dag
    def private():
        @task
        def secret(n):
            return n

        secret.iterate(n=range(3))

    private()


def test_the_command_says_why_it_has_nothing_to_show(runs, report, monkeypatch):
    assert report(runs("mixed"), "plain")[:2] == (
        2,
        "There are no items to show: this task doesn't iterate, or its XComs have been deleted.\n",
    )
    assert "no task instance nope" in report(runs("mixed"), "nope")[2]
    assert "403" in report(runs("private"), "secret")[2]
    monkeypatch.setenv("TASKITER_PASSWORD", "wrong")
    assert "refused the login of viewer" in report(runs("mixed"), "fetch")[2]
    monkeypatch.delenv("TASKITER_USERNAME")
    assert "set AIRFLOW_CLI_TOKEN" in report(runs("mixed"), "fetch")[2]


@pytest.mark.parametrize("route", ["tab.html", "overview.json", "failures.csv"])
def test_the_tabs_routes_need_a_login_and_permission_on_the_dag(runs, stack, route):
    def status(dag_id, task_id, user):
        headers = {"Authorization": f"Bearer {stack.login(user)}"} if user else {}
        query = {"run_id": runs(dag_id).run_id, "task_id": task_id}
        address = f"{stack.url}/taskiter/dags/{dag_id}/{route}"
        return httpx.get(address, params=query, headers=headers, timeout=60, trust_env=False).status_code

    assert status("private", "secret", None) == 401
    assert status("private", "secret", "viewer") == 403
    assert status("private", "secret", "admin") == status("mixed", "fetch", "viewer") == 200


if in_dag_file("reported.py"):

    @dag(tags=["steered"])
    def waiting():
        @task(retries=1, retry_delay=3600, task_concurrency=1)
        def gated(n):
            while n == 3 and Variable.get("gate", "shut") == "shut":
                time.sleep(0.1)
            if n == 4:
                raise ValueError("always")

        gated.iterate(n=range(5))

    waiting()


def test_a_task_can_be_followed_through_its_run_its_wait_for_a_retry_and_a_clear(dags, report, monkeypatch):
    run = dags.trigger("waiting")
    token = dags.login("viewer")

    def overview():
        return fetch(dags.url, token, Task(run.dag_id, run.run_id, "gated"))

    dags.wait_until(lambda: (live := overview().report) and live.counts.done == 3 and live.counts.running == 1)

    dags.set_variable("gate", "open")
    run.wait_for("gated", "up_for_retry")
    assert list(overview().report.failed_indexes()) == [4]
    assert overview().on_clear.startswith("The retry runs at least the 1 failed item.")

    dags.sql("UPDATE dag SET is_paused = true WHERE dag_id = 'waiting'")
    run.clear("gated")
    assert overview().report is None

    def end_it(_):
        run.mark("gated", "failed")

    monkeypatch.setattr("taskiter_runner.cli.report.sleep", end_it)
    code, text, progress = report(run, "gated", "--watch")
    assert (code, progress.splitlines()[0][:24]) == (2, "This try hasn't started.")
    assert "ended before its first item" in text
