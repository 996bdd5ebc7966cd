"""How reports are judged against Airflow's states, on a REST API that the test makes up."""

import asyncio

import httpx
import pytest

from taskiter_runner.report.format import encode
from taskiter_runner.report.items.listing import Listing
from taskiter_runner.report.items.search import Search
from taskiter_runner.report.overview import read
from taskiter_runner.report.rest import Rest, RestError, Task
from taskiter_runner.report.tries import find_try


class Server:
    def __init__(self):
        self.version = "3.3.2"
        self.instances = {}
        self.stored = {}

    def add(self, task_id, state, report=None, map_index=-1, place="xcomEntries", **fields):
        known = {"dag_id": "d", "dag_run_id": "r", "task_id": task_id, "map_index": map_index, "state": state}
        self.instances[task_id, map_index] = {**known, "id": report and report.ti_id, "try_number": 1, **fields}
        if report:
            self.stored[task_id, map_index, place] = {"value": encode(report)}

    def overview(self, task_id):
        return self.ask(read, task_id)

    def ask(self, reader, task_id):
        client = httpx.AsyncClient(transport=httpx.MockTransport(self._answer), base_url="http://127.0.0.1")
        return asyncio.run(reader(Rest(client), Task("d", "r", task_id)))

    def _answer(self, request):
        query = request.url.params
        match request.url.path.removeprefix("/api/v2/dags/d/dagRuns/r/taskInstances/").split("/"):
            case [*_, "version"]:
                body = {"version": self.version}
            case [task_id]:
                body = self.instances.get((task_id, -1))
            case [task_id, "listMapped"]:
                found = [instance for (name, _), instance in self.instances.items() if name == task_id]
                body = {"task_instances": found[int(query["offset"]) :][:2], "total_entries": len(found)}
            case [task_id, place, key]:
                body = key == "taskiter.report" and self.stored.get((task_id, int(query["map_index"]), place))
        return httpx.Response(200 if body else 404, json=body)


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def failed(rig):
    return rig.finish(10, [*map(rig.outcome, range(6)), rig.failure(6, ValueError())])


@pytest.mark.parametrize(("state", "try_number"), [(None, 1), ("queued", 2), ("running", 2), ("up_for_retry", 2)])
def test_an_earlier_tries_report_is_not_shown(server, failed, state, try_number):
    server.add("t", state, failed, id="another", try_number=try_number)
    assert server.overview("t").report is None


@pytest.mark.parametrize(("place", "try_number"), [("xcomEntries", 1), ("state-store", 2)])
def test_a_task_waiting_for_its_retry_shows_the_try_that_failed(server, failed, place, try_number):
    server.add("t", "up_for_retry", failed, place=place, id="another", try_number=try_number)
    overview = server.overview("t")
    assert (overview.report, overview.finished) == (failed, False)
    assert overview.notes[0].startswith("Try 1 failed and Airflow will retry it")
    server.instances["t", -1]["try_number"] += 1
    assert server.overview("t").report is None


def test_what_a_clear_reruns_depends_on_the_ending_and_on_airflow(server, rig, failed):
    server.add("t", "failed", failed)
    assert server.overview("t").on_clear.startswith("A clear runs the 1 failed and 3 unfinished items")
    server.version = "3.4.0"
    assert server.overview("t").on_clear.endswith("without it, all 10 items run again.")
    server.add("t", "success", rig.finish(2, [rig.outcome(0), rig.failure(1, ValueError())], "success"))
    assert server.overview("t").on_clear == "A clear runs all 2 items again."


def test_a_report_left_running_by_a_dead_process_is_not_shown_as_running(server, failed):
    failed.state, failed.counts.running = "running", 3
    server.add("t", "running", failed)
    assert "its worker may be lost" in server.overview("t").notes[0]
    server.add("t", "failed", failed)
    overview = server.overview("t")
    assert (overview.report.state, overview.report.counts.running, overview.finished) == ("stopped", 0, True)
    assert "without a final report" in overview.notes[0]


@pytest.mark.parametrize("task_id", ["t", "t__shares"])
def test_shares_add_up_to_the_report_of_one_task(server, rig, task_id):
    outcomes = [
        rig.failure(n, ValueError(f"row {n}"), seconds=n) if n % 97 == 3 else rig.outcome(n, seconds=n)
        for n in range(2503)
    ]
    whole = rig.finish(2503, outcomes)
    server.add("t", "upstream_failed")
    for number, window in enumerate([range(834), range(834, 1669), range(1669, 2503)]):
        server.add("t__shares", "failed", rig.finish(2503, outcomes[window.start : window.stop], window=window), number)
    overview = server.overview(task_id)
    for field in ("state", "size", "counts", "map", "latency", "slowest", "causes", "failures"):
        assert getattr(overview.report, field) == getattr(whole, field), field
    assert list(overview.report.failed_indexes()) == list(range(3, 2503, 97))
    assert sum(overview.report.timeline.ended) == 2503
    assert [share.items for share in overview.shares] == [834, 835, 834]
    assert "failed instances of t__shares, with downstream tasks, runs the 26 failed items" in overview.on_clear


def test_the_items_of_a_share_that_has_not_reported_are_unfinished(server, rig):
    server.add("t", None)
    server.add("t__shares", "success", rig.finish(10, map(rig.outcome, range(5)), "success", range(5)), 0)
    server.add("t__shares", "queued", rig.finish(10, map(rig.outcome, range(5, 10)), window=range(5, 10)), 1, id="new")
    overview = server.overview("t")
    assert (overview.report.state, overview.report.counts.done, overview.report.size) == ("running", 5, 10)
    assert not overview.finished


def test_a_clear_of_failed_shares_leaves_tolerated_failures_alone(server, rig):
    outcomes = [rig.failure(0, ValueError()), *map(rig.outcome, range(1, 5))]
    server.version = "3.4.0"
    server.add("t", "failed")
    server.add("t__shares", "success", rig.finish(10, outcomes, "success", range(5)), 0)
    server.add("t__shares", "failed", None, 1)
    assert "runs the 5 unfinished items" in server.overview("t").on_clear
    assert "all 5 items run again" in server.overview("t").on_clear


def test_a_missing_task_is_named(server):
    with pytest.raises(RestError, match="no task instance nope in run r of d"):
        server.overview("nope")


def test_a_task_that_was_marked_as_a_success_has_no_tolerated_failures(server, failed):
    server.add("t", "success", failed)
    overview = server.overview("t")
    assert (overview.status, overview.are_failures_tolerated) == ("success", False)
    assert overview.notes == ["Try 1 did not succeed by itself: it was marked as a success."]


def test_without_records_the_failures_are_listed_from_the_report_and_an_absent_share_is_unfinished(server, rig):
    async def listed(rest, task):
        return await Listing(rest, await find_try(rest, task)).find(Search(), None, 10)

    outcomes = [rig.outcome(0), rig.failure(1, ValueError("bad"), label="one")]
    server.add("t__shares", "failed", rig.finish(4, outcomes, window=range(2)), 0)
    server.add("t__shares", "queued", None, 1)
    found = server.ask(listed, "t")
    assert [(row.index, row.state, row.label, row.error_message) for row in found.rows] == [
        (1, "failed", "one", "bad"),
        (2, "unfinished", None, None),
        (3, "unfinished", None, None),
    ]
    assert (found.next, found.has_only_failures) == (None, True)
