import asyncio
import json

import pytest
from airflow import __version__

from taskiter_conformance.stack import in_dag_file
from taskiter_runner.cli import main
from taskiter_runner.core.indexes import parse_indexes
from taskiter_runner.report.rerun.asking import carry_out
from taskiter_runner.report.rerun.plan import Choice, make_plan
from taskiter_runner.report.rest import Task, with_rest

DAGS = "dags/reruns.py"
KEEPING_STATE = {} if __version__.startswith("3.3") else {"keep_task_state": True}


def tries(run):
    """By item, the try that gave its value."""
    return dict(run.wait().xcom("read")["values"])


if in_dag_file():
    import json

    from airflow.sdk import DAG, Asset, task
    from reruns import HOME, define, items, plan, work

    from taskiter_runner import ItemPolicy, source

    with DAG("succeeded", tags=["steered"]) as dag:
        define(dag, tolerated_failures=5)


def test_only_the_chosen_items_of_a_task_that_succeeded_run_again(dags, steer, rerun, calls, leftovers):
    steer("succeeded", fail=[2, 7], skip=[4])
    run = dags.trigger("succeeded").wait()
    assert calls(run) == list(range(10))
    steer("succeeded")

    for options, user, refusal in [
        (["--index", "3,9-10"], "admin", "work has no record of an item 10; its last is 9"),
        (["--key", "ten"], "admin", "work has no item with the key 'ten'"),
        ([], "admin", "choose the items"),
        (["--failed"], "viewer", "403"),
    ]:
        code, said = rerun(run, "work", *options, user=user)
        assert code == 2 and refusal in said
    assert "items in run" in rerun(run, "items", "--failed")[1]
    code, said = rerun(run, "work", "--failed", "--dry-run")
    assert code == 0 and "2 items of work will run again:\n  work[2], failed\n  work[7], failed\n" in said
    assert "Also cleared: read." in said and "At least" not in said
    assert run.states["work"] == "success" and not leftovers(run)

    assert rerun(run, "work", "--index", "2, 5-6", "--key", "9")[0] == 0
    assert tries(run) == {0: 1, 1: 1, 2: 2, 3: 1, 5: 2, 6: 2, 8: 1, 9: 2}
    assert calls(run) == [2, 5, 6, 9]
    assert run.xcom("read")["others"] == [[4, "skipped", 1, {"x": 4}], [7, "failed", 1, {"x": 7}]]
    report = run.xcom("work", "taskiter.report")
    assert [report["counts"][name] for name in ("success", "kept", "failed")] == [4, 5, 1]
    assert report["failures"][0]["message"] == "7 is bad"
    extras = dags.sql("SELECT extra FROM asset_event WHERE source_run_id = :run", run=run.run_id)
    assert sum('"x"' in str(extra).replace("'", '"') for (extra,) in extras) == 4

    assert rerun(run, "work", "--failed", "--no-downstream")[0] == 0
    run.wait()
    assert (calls(run), run.tries["read"], leftovers(run)) == ([7], 2, [])
    assert rerun(run, "work", "--failed") == (0, "No item of work has failed or is unfinished, so nothing runs.\n")

    run.clear("work")
    assert calls(run.wait()) == list(range(10))


if in_dag_file():
    with DAG("failed", tags=["steered"]) as dag:
        define(dag, key="k{x}")


def test_a_task_that_failed_keeps_the_failures_that_were_not_chosen(dags, steer, rerun, calls, stack):
    steer("failed", fail=[2, 7])
    run = dags.trigger("failed").wait()
    calls(run)
    steer("failed")
    assert rerun(run, "work", "--key", "k2", "--index", "0")[0] == 0
    assert (calls(run.wait()), run.states["work"]) == ([0, 2], "failed")
    assert "1 of 10 items failed; 1 of them in earlier tries" in run.log("work", 2)
    assert rerun(run, "work", "--failed")[0] == 0
    assert tries(run) == {x: {0: 2, 2: 2, 7: 3}.get(x, 1) for x in range(10)}
    assert calls(run) == [7]

    async def failures(rest):
        instance = await rest.instance(Task("failed", run.run_id, "work"))
        past = [await rest.past_try(instance, number) for number in (1, 2, 3)]
        return [each and [(one.key, str(one.fault)) for one in each.failed_entries()] for each in past]

    two, seven = ("k2", "ValueError: 2 is bad"), ("k7", "ValueError: 7 is bad")
    assert with_rest(stack.url, stack.login("admin"), failures) == [[two, seven], [seven], []]


def test_outcomes_that_are_gone_are_refused(dags, steer, rerun, calls):
    steer("failed", fail=[2])
    run = dags.trigger("failed").wait()
    dags.api("DELETE", f"/dags/failed/dagRuns/{run.run_id}/taskInstances/work/state-store/taskiter.checkpoint")
    code, said = rerun(run, "work", "--failed")
    assert (code, run.states["work"], len(calls(run))) == (2, "failed", 10) and "is no longer stored" in said


if in_dag_file():
    with DAG("spread", tags=["steered"]) as dag:
        define(dag, across=3, key="k{x}", tolerated_failures=5)


def test_only_the_shares_with_chosen_items_run_again(dags, steer, rerun, calls):
    steer("spread", fail=[1, 8])
    run = dags.trigger("spread").wait()
    calls(run)
    steer("spread")
    assert rerun(run, "work", "--failed", "--index", "9")[0] == 0
    assert tries(run) == {x: 2 if x in (1, 8, 9) else 1 for x in range(10)}
    assert (calls(run), [run.tries[f"work__shares[{number}]"] for number in range(3)]) == ([1, 8, 9], [1, 2, 2])


if in_dag_file():
    with DAG("crashing", tags=["steered"]) as dag:
        define(dag, retries=1, tolerated_failures=5)


def test_a_crash_resumes_the_rerun_and_a_running_task_is_refused(dags, steer, rerun, calls, checkpoint_rows):
    steer("crashing", fail=[0])
    run = dags.trigger("crashing").wait()
    calls(run)
    steer("crashing", wait=[5], kill=[5, 2])
    assert rerun(run, "work", "--index", "3,5,8")[0] == 0
    dags.wait_until(
        lambda: any((3, 1, 2) in zip(b.indexes, b.states, b.tries, strict=False) for b in checkpoint_rows(run))
    )
    code, said = rerun(run, "work", "--failed")
    assert code == 2 and "is running" in said
    steer("crashing")
    assert tries(run) == {x: {3: 2, 5: 3, 8: 3}.get(x, 1) for x in range(1, 10)}
    assert calls(run) == [3, 5, 5, 8]


if in_dag_file():

    @source
    def listing():
        yield from json.loads((HOME / "plan-growing").read_text())["items"]

    with DAG("growing", tags=["steered"]):
        task(work, task_concurrency=1, outlets=[Asset("growing")], item_policy=ItemPolicy(key="k{x}")).iterate(
            x=listing()
        )


def test_a_rerun_over_a_source_says_at_least_and_runs_what_is_new(dags, steer, rerun, calls):
    steer("growing", items=[0, 1, 2])
    run = dags.trigger("growing").wait()
    calls(run)
    steer("growing", items=[0, 1, 2, 3])
    code, said = rerun(run, "work", "--key", "k1")
    assert code == 0 and said.startswith("At least 1 item of work") and "a source may list other items" in said
    assert calls(run.wait()) == [1, 3]


if in_dag_file():
    with DAG("together", tags=["steered"]) as dag:
        define(dag, tolerated_failures=5)


@pytest.mark.parametrize("is_planned_late", [False, True])
def test_reruns_that_are_asked_for_at_once_all_run(dags, steer, calls, is_planned_late):
    steer("together")
    run = dags.trigger("together").wait()
    calls(run)
    task = Task("together", run.run_id, "work")

    async def ask(rest):
        async def one(index):
            plan = await make_plan(rest, task, Choice(indexes=parse_indexes(index)), downstream=True)
            await carry_out(rest, task, plan)

        await (one("7") if is_planned_late else asyncio.sleep(0))
        await asyncio.gather(*map(one, "123" if is_planned_late else "1237"))

    dags.api("PATCH", "/dags/together", json={"is_paused": True})
    with_rest(dags.url, dags.login("admin"), ask)
    dags.api("PATCH", "/dags/together", json={"is_paused": False})
    assert calls(run.wait()) == [1, 2, 3, 7]
    assert len(tries(run)) == 10


if in_dag_file():
    with DAG("shuffled", tags=["steered"]) as dag:
        define(dag, key="k{x}")


def test_keyed_items_that_are_added_removed_or_moved_cost_only_themselves(dags, steer, calls):
    steer("shuffled", fail=[3], count=[3])
    run = dags.trigger("shuffled").wait()
    calls(run)
    order = [20, 9, 3, 8, 0, 1, 2, 5, 4]
    steer("shuffled", items=order, count=[3], wait=[20])
    run.change_xcom("items", order).clear("work", "read", **KEEPING_STATE)
    dags.wait_until(lambda: calls(run) == [20])
    dags.wait_until(lambda: "taskiter.report" in run.xcom_keys("work"))
    counts = run.xcom("work", "taskiter.report")["counts"]
    assert counts["kept"] + counts["unchecked"] >= 7  # None of them need have been reached.
    steer("shuffled", items=order, count=[3])
    assert list(tries(run).items()) == [(x, 2 if x in (3, 20) else 1) for x in order]
    assert (calls(run), run.xcom("read")["calls"]) == ([3], [2])


if in_dag_file():

    def load(x, dag=None):
        print(f"loading {x}")
        return [ValueError(f"{each} is bad") if each in plan(dag).get("fail", ()) else each for each in x]

    with DAG("batched", tags=["steered"]):
        batches = {"key": "k{x}", "batch_size": 4}
        task(load, task_id="plain", item_policy=ItemPolicy(**batches)).iterate(x=(listed := items()))
        task(
            load,
            task_id="labelled",
            map_index_template="from {{ ti.index }}",
            item_policy=ItemPolicy(**batches, run_in="process"),
        ).iterate(x=listed)


def test_an_item_shows_the_log_lines_of_its_own_batch_wherever_it_has_moved(dags, steer, rerun, capsys, monkeypatch):
    def printed(task, key):
        main(["item", "batched", run.run_id, task, key, "--url", dags.url, "--json"])
        log = json.loads(capsys.readouterr().out)["log"]
        return log["try_number"], [
            line["text"].partition("loading ")[2] for line in log["lines"] if "loading [" in line["text"]
        ]

    monkeypatch.setenv("AIRFLOW_CLI_TOKEN", dags.login("admin"))
    steer("batched", fail=[1, 5, 6])
    run = dags.trigger("batched").wait()
    steer("batched")
    run.change_xcom("items", list(range(9, -1, -1))).clear("plain", "labelled", **KEEPING_STATE)
    assert "plain[3] (batch of 3) has the items 3-4,8" in run.wait().log("plain", 2)
    assert "labelled[3] (batch of 3, from 3): loading [6, 5, 1]" in run.log("labelled", 2)
    assert rerun(run, "plain", "--key", "k0")[0] == 0  # The notes now pass through the copy of a finished try.
    run.wait()
    for task in ("plain", "labelled"):
        assert printed(task, "k1") == (2, ["[6, 5, 1]"])
        assert printed(task, "k2") == (1, ["[0, 1, 2, 3]"])
        assert printed(task, "k9") == (1, ["[8, 9]"])
    assert printed("plain", "k0") == (3, ["[0]"])


@pytest.mark.parametrize("text", ["", "a", "5-2", "1-", "-1", "1.5"])
def test_a_list_of_indexes_is_read_or_refused(text):
    assert parse_indexes(" 3; 10 - 12,7..8 ") == (range(3, 4), range(10, 13), range(7, 9))
    with pytest.raises(ValueError, match="write it like 3,10-20"):
        parse_indexes(text)
