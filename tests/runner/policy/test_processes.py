import os
import signal
from contextlib import suppress

import psutil
import pytest

DAGS = ["dags/kit.py", "dags/clock.py", "dags/processes.py", "dags/parsed_once.py", "dags/gil.py"]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def contexts(runs):
    return runs("items_in_processes_have_their_context")


def values(run, name):
    return [value for _, value in run.xcom("seen")[name]["values"]]


def test_items_run_in_as_many_processes_as_the_concurrency_and_none_is_left(contexts, notes):
    pids = {each["pid"] for each in notes(contexts, "work", "start")}
    assert len(pids) == 2
    assert contexts.instances["work"]["pid"] not in pids
    assert not any(map(is_alive, pids))


def test_workers_are_forked_from_a_task_that_has_no_other_threads(contexts):
    assert contexts.log("work").count("Filling up the DagBag") == 1


def test_an_item_has_its_index_params_state_store_and_variables(contexts):
    assert values(contexts, "work") == [[index, "kg", x, "asked"] for index, x in enumerate([2, 4, 6])]


def test_pushed_xcoms_and_asset_events_come_back(contexts):
    assert values(contexts, "half") == [1, 2, 3]
    events = contexts.stack.api("GET", "/assets/events", params={"source_run_id": contexts.run_id})["asset_events"]
    assert sorted(event["extra"]["x"] for event in events) == [2, 4, 6]


def test_callbacks_see_the_arguments_and_what_was_pushed(contexts, notes):
    assert sorted((each["x"], each["pushed"]) for each in notes(contexts, "work", "callback")) == [
        (2, 1),
        (4, 2),
        (6, 3),
    ]


def test_logs_and_prints_carry_the_index_and_label(contexts):
    lines = contexts.log("work").splitlines()
    for index, x in enumerate([2, 4, 6]):
        assert lines.count(f"work[{index}] (x={x}): printed") == 1
        assert lines.count(f"work[{index}] (x={x}): logged") == 1


def test_an_operator_from_the_dag_file_is_rendered_and_its_long_lines_stay_whole(contexts):
    assert values(contexts, "greet") == [f"{index} kg {name}" for index, name in enumerate("abcdefgh")]
    logged = {record["event"] for record in contexts.log_records("greet")}
    assert all(f"greet[{index}]: greeting {name * 100_000}" in logged for index, name in enumerate("abcdefgh"))


def test_async_items_run_on_their_workers_one_loop(contexts):
    (first, *where), (second, *where_too) = values(contexts, "awaited")
    assert (first, second) == (0, 1)
    assert where == where_too
    assert where[0] != contexts.instances["awaited"]["pid"]


def test_a_deferring_item_waits_and_resumes_in_its_worker(contexts, notes):
    assert values(contexts, "deferring") == [each["pid"] for each in notes(contexts, "deferring", "waiting")]
    assert values(contexts, "deferring") != [contexts.instances["deferring"]["pid"]]


def test_a_variable_that_one_process_writes_is_seen_by_the_next_item_of_another(run, notes):
    ((before,), (after,)) = (notes(run, "work", what) for what in ("read", "read again"))
    assert (after["pid"], after["value"]) == (before["pid"], "new")


def test_a_crashed_process_fails_its_item_only(runs, notes):
    run = runs("failures_in_processes")
    result = run.xcom("seen")["work"]
    assert result["values"] == [[0, "a"], [4, "flaky"], [7, "z"]]
    errors = {index: error for index, _, error in result["failures"]}
    assert errors.keys() == {1, 2, 5, 6}
    assert errors[1].startswith("WorkerDied: the worker process was ended by signal 11")
    assert "in string_at" in run.log("work")
    assert errors[2] == "WorkerDied: the worker process exited with code 7"
    assert not is_alive(notes(run, "work", "forked")[0]["child"])


def test_retry_on_knows_a_class_that_is_defined_inside_the_dag(runs, notes):
    starts = [each["index"] for each in notes(runs("failures_in_processes"), "work", "start")]
    assert sorted(starts) == [0, 1, 2, 3, 4, 4, 5, 7]


def test_a_failure_has_the_label_and_the_masks_that_the_worker_made(runs):
    failures = runs("failures_in_processes").xcom("seen")["work"]["failures"]
    assert [5, "is secret", "ValueError: the password is ***"] in failures


def test_an_item_that_cannot_be_pickled_fails_with_the_way_out(runs):
    index, _, error = runs("failures_in_processes").xcom("seen")["work"]["failures"][-1]
    assert index == 6
    assert "_thread.lock" in error
    assert "partial()" in error


def test_an_error_from_a_process_keeps_its_meaning(run, notes):
    assert (run.states, run.tries) == ({"work": "failed"}, {"work": 1})
    assert len(notes(run, "work", "start")) == 1
    assert [each["error"] for each in notes(run, "work", "policy")] == ["AirflowFailException('for good')"]
    assert [(each["error"], each["cause"]) for each in notes(run, "work", "callback")] == [
        ("AirflowFailException('for good')", "KeyError('k')")
    ]
    assert any("processes.py" in line and line.endswith("in work") for line in run.log("work").splitlines())


def test_a_timeout_kills_the_process_and_its_children(run, notes):
    assert values(run, "work") == ["times out", "holds the GIL", "quick"]
    stuck = notes(run, "work", "stuck")
    assert len(stuck) == 2
    assert not any(is_alive(each["pid"]) or is_alive(each["child"]) for each in stuck)
    assert [each["index"] for each in notes(run, "work", "on_kill")] == [0]


def test_an_attempt_begins_only_once_its_worker_is_up(run):
    assert run.states["work"] == "success"
    assert values(run, "work") == ["a", "b"]


def test_a_worker_that_dies_as_it_starts_fails_its_item_only(run):
    errors = [error for _, _, error in run.xcom("seen")["work"]["failures"]]
    assert errors == ["WorkerDied: the worker process exited with code 7"] * 2


def test_a_shared_value_that_a_process_changes_fails_the_task(run):
    assert run.states == {"work": "failed"}
    assert "an item of work tried to change the argument 'table'" in run.log("work")


def stuck_run(dags, notes):
    run = dags.trigger("stopped_processes")
    dags.wait_until(lambda: len(notes(run, "work", "stuck")) == 2)
    process = run.process("work")
    return run, process, [each.pid for each in process.children(recursive=True)]


@pytest.mark.parametrize("signalled", ["the task", "every process"])
def test_a_stop_calls_on_kill_once_where_the_operator_lives_and_keeps_finished_work(dags, notes, signalled):
    run, process, family = stuck_run(dags, notes)
    for pid in [process.pid, *(family if signalled == "every process" else [])]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    assert run.wait().tries == {"work": 2}
    assert run.states == {"work": "success"}
    killed, stuck = (notes(run, "work", what) for what in ("on_kill", "stuck"))
    assert sorted((each["pid"], each["child"], each["variable"]) for each in killed) == sorted(
        (each["pid"], each["child"], "answered") for each in stuck
    )
    starts = sorted((each["try"], each["index"]) for each in notes(run, "work", "start"))
    assert starts == [(1, 0), (1, 1), (1, 2), (2, 1), (2, 2), (2, 3)]
    assert not any(map(is_alive, family))


@pytest.mark.parametrize("killed", ["the task", "the task and the fork server"])
def test_no_process_outlives_a_task_that_is_killed_outright(dags, notes, killed):
    run, process, family = stuck_run(dags, notes)
    assert len(family) == 5
    if killed == "the task and the fork server":  # The workers are then on their own, as when they notice first.
        process.suspend()
        process.children()[0].kill()
    process.kill()
    dags.wait_until(lambda: not any(map(is_alive, family)), timeout=30)
    assert run.wait().states == {"work": "success"}
    assert not notes(run, "work", "on_kill")


def test_a_worker_that_alone_is_told_to_stop_takes_its_children_with_it(dags, notes):
    run, process, _ = stuck_run(dags, notes)
    stuck = notes(run, "work", "stuck")[0]
    os.kill(stuck["pid"], signal.SIGTERM)
    dags.wait_until(lambda: not is_alive(stuck["child"]), timeout=30)
    assert [each["child"] for each in notes(run, "work", "on_kill")] == [stuck["child"]]
    process.terminate()
    assert run.wait().states == {"work": "success"}


def test_the_loss_of_the_fork_server_fails_the_try_and_leaves_no_process(dags, notes):
    run, process, family = stuck_run(dags, notes)
    process.children()[0].kill()
    assert run.wait().tries == {"work": 2}
    assert "the process that starts the worker processes has died" in run.log("work", 1)
    assert not any(map(is_alive, family))


def test_a_stop_cancels_the_trigger_in_a_worker(dags, notes):
    run = dags.trigger("stopped_deferral")
    dags.wait_until(lambda: notes(run, "work", "waiting"))
    run.process("work").terminate()
    assert run.wait().states == {"work": "failed"}
    assert len(notes(run, "work", "trigger killed")) == 1


def test_a_dag_file_that_a_worker_cannot_parse_fails_the_task_with_the_cause(run):
    assert run.states == {"work": "failed"}
    assert "has to parse the Dag file again, as the task has threads (listener)" in run.log("work")


def test_an_item_that_holds_the_gil_past_its_timeout_ends_the_try(run, notes):
    assert (run.states, run.tries) == ({"work": "success"}, {"work": 2})
    assert [(each["try"], each["index"]) for each in notes(run, "work", "start")] == [(1, 0), (1, 1), (2, 1)]
    complaint = run.log("work", 1).partition("held the GIL past ItemPolicy.timeout (0.5 s)")[2]
    assert 'run_in="process"' in complaint
    assert "work[1]" in complaint
    assert not is_alive(notes(run, "work", "stuck")[0]["child"])


def test_an_item_that_holds_the_gil_past_the_execution_timeout_ends_the_task(run):
    assert run.states == {"work": "failed"}
    assert 'run_in="process"' in run.log("work").partition("held the GIL past the task's execution_timeout (600 s)")[2]
