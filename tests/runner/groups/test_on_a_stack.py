"""What only a real Airflow shows of an iterated task group: tries, processes, other tasks, and the commands."""

import base64
import re
import sys
import zlib
from collections import Counter
from contextlib import suppress

import pytest
import sqlalchemy

from taskiter_conformance.stack import Run
from taskiter_runner.cli import main
from taskiter_runner.storage import segments

DAGS = "dags/pipelines.py"


def calls_in(run, group):
    """Return how often each step has begun for each item, as ``{"step item": count}``."""
    lines = (run.stack.home / f"steps-{run.run_id}").read_text().splitlines()
    return Counter(line.removeprefix(f"{group}.") for line in lines if line.startswith(f"{group}."))


def once_each(steps, items):
    return Counter(f"{step} {x}" for step in steps for x in items)


def all_text_in(stack, table):
    """Return the values of its rows, and what is compressed inside them."""
    table = "xcom_v2" if table == "xcom" and sqlalchemy.inspect(stack.engine).has_table("xcom_v2") else table
    text = " ".join(str(value) for (value,) in stack.sql(f"SELECT value FROM {table}"))
    found = [text]
    for encoded in re.findall(r"[\w+/]{16,}=*", text):
        for unpack in (bytes, zlib.decompress, segments.decompressed):
            with suppress(ValueError, zlib.error):
                found.append(unpack(base64.b64decode(encoded)).decode("latin-1"))
    return " ".join(found)


@pytest.fixture
def command(stack, monkeypatch, capsys):
    """``command(name, run, *arguments)`` is the exit code and all that it printed."""

    def command(name, run, *arguments):
        monkeypatch.setenv("AIRFLOW_CLI_TOKEN", stack.login("admin"))
        code = main([name, run.dag_id, run.run_id, *arguments, "--url", stack.url])
        return code, "".join(capsys.readouterr())

    return command


def test_a_retry_runs_only_the_steps_left_and_those_that_hand_them_a_value_in_memory(runs):
    run = runs("retried")
    assert (run.states["failing"], run.tries["failing"]) == ("success", 2)
    first_try = once_each(["fetch", "peek", "measure", "load", "store"], range(3))
    assert calls_in(run, "failing") == first_try + once_each(["load", "store"], [1])
    found = run.xcom("describe")["failing"]
    assert [each["value"] for each in found] == [[x, "16 characters"] for x in range(3)]
    assert [found[1]["steps"][name] for name in ("measure", "store")] == [["success", 1], ["success", 2]]
    assert "failing[1] (step store)" in run.log("failing", 1)


def test_a_stop_in_the_middle_of_an_item_keeps_its_finished_steps(runs):
    run = runs("retried")
    assert (run.states["stopped"], run.tries["stopped"]) == ("success", 2)
    assert calls_in(run, "stopped") == once_each(["first", "second", "last"], range(3)) + once_each(["last"], [1])
    assert [each["value"] for each in run.xcom("describe")["stopped"]] == [0, 10, 20]


def test_items_of_a_source_go_through_a_process_and_a_deferral(runs):
    found = runs("mixed").xcom("describe")["work"]
    assert [(each["key"], each["value"]) for each in found] == [("k0", "resumed 0"), ("k1", None), ("k2", "resumed 2")]


def test_a_step_that_crashes_its_process_fails_only_its_item_and_is_named(runs):
    run = runs("mixed")
    found = run.xcom("describe")["work"]
    assert [(each["state"], each["step"]) for each in found] == [
        ("success", None),
        ("failed", "parse"),
        ("success", None),
    ]
    assert re.search(r"work\[1\] \(.*step parse\).* 3\b", run.log("work"))


def test_a_record_keeps_its_steps_through_an_xcom(runs):
    run = runs("mixed")
    [received] = run.xcom("receive")["failed"]
    assert received == run.xcom("describe")["work"][1]
    states = {name: state for name, (state, _) in received["steps"].items()}
    assert states == {"load": "success", "parse": "failed"} | dict.fromkeys(
        ["check", "never", "wait"], "upstream_failed"
    )


def test_a_steps_outlet_has_events_only_if_that_step_succeeded(runs):
    run = runs("mixed")
    events = run.stack.api("GET", "/assets/events", params={"source_run_id": run.run_id})["asset_events"]
    assert {each["name"] for each in events} == {"checked"}


@pytest.mark.parametrize("table", ["xcom", "task_state_store"])
def test_a_value_in_memory_never_reaches_the_database(runs, table):
    text = all_text_in(runs("mixed").stack, table)
    assert "16 characters" in text and "only-in-memory" not in text.lower()


def test_other_steps_outputs_are_read_outside_and_an_outside_task_inside(runs):
    run = runs("outside")
    shifted, doubled, negated = [101, 102, 103], [202, 204, 206], [-1, -2, -3]
    of_every_item = {"shifted": shifted, "doubled": doubled, "negated": negated, "again": [102, 103, 104]}
    assert run.xcom("show") == of_every_item | {"odd": [1, 3], "none": []}
    assert run.xcom("pull") == [shifted, doubled, negated]


def test_a_task_is_skipped_only_by_the_step_that_it_follows(runs):
    states = runs("outside").states
    assert [states[f"after_{name}"] for name in ("shifted", "odd", "none")] == ["success", "skipped", "skipped"]


def test_a_spread_group_gives_its_steps_outputs_and_records_in_order(runs, command):
    run = runs("spread")
    assert {"two_steps__shares[0]", "two_steps__shares[1]"} < run.states.keys()
    assert run.xcom("show") == {"result": [2, 4, 6, 8], "first": [1, 2, 3, 4]}
    steps = {"first": ["success", 1], "second": ["success", 1]}
    assert [each["steps"] for each in run.xcom("describe")["two_steps"]] == [steps] * 4
    assert re.search(r"first +4 succeeded", command("report", run, "two_steps")[1])


def test_in_a_mapped_task_group_each_instance_has_its_own_items(runs):
    run = runs("nested")
    assert run.xcom("outer.show[0]") == {"result": [4, 6], "first": [2, 3]}
    assert run.xcom("outer.show[1]") == {"result": [22], "first": [11]}


def test_the_commands_show_the_steps_and_rerun_from_one(dags, command):
    run = dags.trigger("rerun").wait()
    for text in (run.log("work"), command("report", run, "work")[1]):
        assert re.search(r"render +3 succeeded; \d+ wide; .*the bottleneck", text)
        assert re.search(r"send +2 succeeded, 1 failed", text)

    shown = command("item", run, "work", "1")[1]
    assert re.search(r"fetch: success in try 1, 1 attempt.*\n  render: success.*\n  send: failed", shown)
    assert "Error in the step send:" in shown and "ConnectionError: nobody answers" in shown
    assert re.findall(r"(?m)(?:rendering|sending) \d$", shown) == ["rendering 1", "sending 1"]

    code, said = command("rerun", run, "work", "--failed", "--step", "post")
    assert code == 2 and "work has no step 'post'; its steps are fetch, render, send" in said

    for options, again in [
        (["--failed", "--step"], ["send 1"]),
        (["--index", "2", "--step", "render"], ["render 2", "send 2"]),
        (["--index", "0"], ["fetch 0", "render 0", "send 0"]),
    ]:
        before = calls_in(run, "work")
        assert command("rerun", run, "work", *options)[0] == 0
        assert calls_in(run.wait(), "work") - before == Counter(again)
        assert run.states["work"] == "success"
    assert re.findall(r"success in try (\d)", command("item", run, "work", "2")[1]) == ["1", "3", "3"]


def test_dag_test_runs_and_resumes_a_group(dags):
    dags.sql("UPDATE dag SET is_paused = :paused WHERE dag_id = 'tested'", paused=True)  # Against the scheduler.
    process = dags.spawn("dag-test", sys.executable, dags.home / "dags" / "pipelines.py")
    assert process.wait(240) == 0, dags.output("dag-test")[-6000:]
    [(run_id,)] = dags.sql("SELECT run_id FROM dag_run WHERE dag_id = 'tested'")
    run = Run(dags, "tested", run_id)
    assert run.xcom("show") == {"result": [[x, "16 characters"] for x in (0, 1)]}, dags.output("dag-test")[-6000:]
    assert {call for call, count in calls_in(run, "failing").items() if count > 1} == {"load 1", "store 1"}
