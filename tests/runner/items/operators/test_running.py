from importlib.metadata import version

from taskiter_conformance.stack import in_dag_file


def events_of(run):
    found = run.stack.api("GET", "/assets/events", params={"source_run_id": run.run_id})["asset_events"]
    return sorted([(event["partition_key"], event["extra"]) for event in found], key=repr)


if in_dag_file():
    # Dags about how an item's operator is run, and what it leaves.

    import os
    import signal
    import sys
    import time
    from datetime import timedelta
    from pathlib import Path

    from airflow.listeners import hookimpl
    from airflow.providers.standard.operators.bash import BashOperator
    from airflow.sdk import Asset, dag, task, task_group
    from airflow.sdk.exceptions import AirflowSkipException, DownstreamTasksSkipped
    from airflow.sdk.listener import get_listener_manager

    HOME = os.environ["AIRFLOW_HOME"]

    @task
    def listed(values):
        return list(values)

    @dag
    def the_task_instance_decides_on_the_environment_and_the_timeout():
        def mark(context):
            exported.append(os.environ["AIRFLOW_CTX_TASK_ID"])
            os.environ["AIRFLOW_CTX_TASK_ID"] = "untouched"

        def seen(x):
            return [exported, os.environ["AIRFLOW_CTX_TASK_ID"], signal.getitimer(signal.ITIMER_REAL)[0] > 0]

        async def awaited(x):
            return seen(x)

        def answers(ti):
            os.environ["AIRFLOW_CTX_TASK_ID"] = "untouched"
            ti.export_context_to_env()
            return [os.environ["AIRFLOW_CTX_TASK_ID"], ti.enforces_execution_timeout()]

        @task
        def collect(*results):
            return [each[-1] for each in results]

        exported = []
        options = {"pre_execute": mark, "task_concurrency": 1}
        limit = {"execution_timeout": timedelta(minutes=5)}
        task(answers, task_id="plain", **limit)()
        collect(
            task(seen, task_id="unbounded", **options).iterate(x=[0, 1]),
            task(seen, task_id="sync", **options, **limit).iterate(x=[0, 1]),
            task(awaited, **options, **limit).iterate(x=[0, 1]),
        )

    the_task_instance_decides_on_the_environment_and_the_timeout()


def test_the_task_instance_decides_on_the_environment_and_the_timeout(run):
    # The iterated task has exported its variables and armed its timer. No item has done either again, and what
    # an item sets is its own.
    assert run.xcom("collect") == [
        [["unbounded", "unbounded"], "untouched", False],
        [["sync", "sync"], "untouched", True],
        [["awaited", "awaited"], "untouched", True],
    ]
    assert run.xcom("plain") == ["plain", True]


if in_dag_file():

    @dag
    def subprocesses_run_side_by_side():
        def meet(folder, name):
            import pathlib
            import time

            pathlib.Path(folder).mkdir(exist_ok=True)
            pathlib.Path(folder, name).touch()
            while len(list(pathlib.Path(folder).iterdir())) < 3:
                time.sleep(0.05)

        options = {"task_concurrency": 3, "execution_timeout": timedelta(minutes=2)}
        python = {"python": getattr(sys, "_base_executable", sys.executable), "expect_airflow": False}
        venv = {"venv_cache_path": f"{HOME}/venvs", "system_site_packages": False, "expect_airflow": False}
        for name, decorator in (
            ("external", task.external_python(**python, **options)),
            ("venv", task.virtualenv(**venv, **options)),
        ):
            decorator(meet).override(task_id=name).partial(folder=f"{HOME}/{name}-{{{{ run_id }}}}").iterate(
                name=["a", "b", "c"]
            )
        command = 'cat; mkdir -p "$0"; touch "$0/{{ ti.index }}"; until [ $(ls "$0" | wc -l) = 3 ]; do sleep 0.05; done'
        command = command.replace("$0", HOME + "/bash-{{ run_id }}")
        BashOperator.partial(task_id="bash", **options).iterate(bash_command=[command] * 3)

    subprocesses_run_side_by_side()


def test_subprocesses_run_side_by_side(run):
    assert run.states == {"external": "success", "venv": "success", "bash": "success"}


if in_dag_file():

    @dag
    def a_virtualenv_task_is_given_the_values():
        @task
        def square(x):
            return x * x

        @task.virtualenv(venv_cache_path=f"{HOME}/venvs", system_site_packages=False, expect_airflow=False)
        def total(squares):
            return [type(squares).__name__, sum(squares)]

        total(square.iterate(x=[1, 2, 3]))

    a_virtualenv_task_is_given_the_values()


def test_a_virtualenv_task_is_given_the_values(run):
    assert run.xcom("total") == ["list", 14]


if in_dag_file():

    @dag
    def each_instance_of_a_mapped_group_iterates():
        @task
        def letters(word):
            return list(word)

        @task
        def place(letter, word, ti):
            if letter == "-":
                raise AirflowSkipException
            return f"{letter} {ti.index} of {word} {ti.map_index}"

        @task_group
        def spell(word):
            places = place.partial(word=word).iterate(letter=letters(word))
            listed(places)
            return places

        @task(trigger_rule="none_failed")
        def after(words, ti):
            return [list(map(list, words)), list(ti.xcom_pull("spell.place", map_indexes=1))]

        after(spell.expand(word=["ab", "-c"]))

    each_instance_of_a_mapped_group_iterates()


def test_each_instance_of_a_mapped_group_iterates(run):
    first, second = ["a 0 of ab 0", "b 1 of ab 0"], ["c 1 of -c 1"]
    assert run.xcom("spell.listed[0]") == first
    assert run.states["spell.listed[1]"] == "skipped"
    assert run.xcom("after") == [[first, second], second]
    assert run.clear("spell.listed").wait().xcom("spell.listed[0]") == first
    is_remembered = not version("apache-airflow").startswith("3.3.")  # See docs/differences.md.
    assert run.states["spell.listed[1]"] == ("skipped" if is_remembered else "success")


if in_dag_file():

    @dag
    def items_pull_by_index_without_a_request_each():
        @task
        def padded(x):
            if x % 7 == 0:
                raise AirflowSkipException
            return [x, "-" * 3000]

        @task(trigger_rule="none_failed")
        def check(x, ti):
            assert ti.xcom_pull("padded", map_indexes=x, default=["gap"])[0] == (x if x % 7 else "gap")

        padded.iterate(x=range(1000)) >> check.iterate(x=range(1000))

    items_pull_by_index_without_a_request_each()


def test_items_pull_by_index_without_a_request_each(run):
    assert run.states["check"] == "success"
    assert run.requests("check").total() < 100


if in_dag_file():
    REGIONS = Asset("regions")

    @dag
    def kept_items_emit_their_events_with_the_rest():
        @task(outlets=[REGIONS], retries=1)
        def load(region, day, ti, outlet_events):
            assert ti.try_number == (2 if region == "south" else 1)
            outlet_events[REGIONS].extra = {"region": region}
            outlet_events[REGIONS].add_partitions(region)

        load.iterate(region=["north", "south"], day=[1, 2])

    kept_items_emit_their_events_with_the_rest()


def test_kept_items_emit_their_events_with_the_rest(run):
    assert run.tries == {"load": 2}
    assert events_of(run) == [("north", {"region": "north"}), ("south", {"region": "south"})]


if in_dag_file():

    @dag
    def too_many_asset_events_fail_the_task_at_once():
        @task(outlets=[REGIONS], retries=1, task_concurrency=1)
        def load(n, outlet_events):
            outlet_events[REGIONS].extra = {"n": n}
            if n > 1000:
                time.sleep(1)

        load.iterate(n=range(2000))

    too_many_asset_events_fail_the_task_at_once()


def test_too_many_asset_events_fail_the_task_at_once(run):
    assert (run.states, run.tries, events_of(run)) == ({"load": "failed"}, {"load": 1}, [])
    assert "more than 1,000 distinct asset events" in run.log("load")


if in_dag_file():

    def write(ti, line):
        with Path(HOME, ti.run_id).open("a") as file:
            file.write(f"{line}\n")

    @dag
    def a_failure_of_no_item_calls_back_once_and_listeners_hear_once():
        def alert(context):
            write(context["ti"], f"alert {context['ti'].task_id} {context['ti'].map_index}")

        class Listener:
            @hookimpl
            def on_task_instance_failed(self, task_instance):
                write(task_instance, f"listener {task_instance.task_id}")

        @task
        def text():
            return "no list"

        @task(on_failure_callback=alert, task_concurrency=1)
        def work(n):
            if n == 0:
                get_listener_manager().add_listener(Listener())
            time.sleep(n)
            raise ValueError(n)

        work.override(task_id="bad_input").iterate(n=text())
        work.override(task_id="too_slow", execution_timeout=timedelta(seconds=1)).iterate(n=[600, 600])
        work.override(task_id="items").iterate(n=[0, 0.01])

    a_failure_of_no_item_calls_back_once_and_listeners_hear_once()

    @dag
    def a_success_callback_fires_only_once_the_outcome_is_safe():
        def crash(context):
            write(context["ti"], "callback")
            if context["ti"].try_number == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        @task(retries=1, on_success_callback=crash)
        def work(n, ti):
            write(ti, "ran")

        work.iterate(n=[0])

    a_success_callback_fires_only_once_the_outcome_is_safe()

    @dag
    def an_item_that_skips_downstream_tasks_fails():
        @task
        def sneaky(n):
            raise DownstreamTasksSkipped(tasks=["listed"])

        listed(sneaky.iterate(n=[0]))

    an_item_that_skips_downstream_tasks_fails()

    @dag
    def only_the_first_hundred_failures_call_back():
        def note(context):
            write(context["ti"], f"{context['ti'].state.value} {context['ti'].index}")

        @task(retries=1, on_success_callback=note, on_retry_callback=note, on_failure_callback=note)
        def check(n):
            assert n < 2

        check.iterate(n=range(150))

    only_the_first_hundred_failures_call_back()


def test_only_the_first_hundred_failures_call_back(run):
    notes = (run.stack.home / run.run_id).read_text().splitlines()
    assert sorted(notes[:2]) == ["success 0", "success 1"]
    assert notes[2:] == [f"{state} {index}" for state in ("up_for_retry", "failed") for index in range(2, 102)]


def test_a_failure_of_no_item_calls_back_once_and_listeners_hear_once(run):
    assert sorted((run.stack.home / run.run_id).read_text().splitlines()) == [
        "alert bad_input -1",
        "alert items 0",
        "alert items 1",
        "alert too_slow -1",
        "listener items",
    ]


def test_a_success_callback_fires_only_once_the_outcome_is_safe(run):
    assert (run.states, run.tries) == ({"work": "success"}, {"work": 2})
    assert (run.stack.home / run.run_id).read_text().split() == ["ran", "callback", "callback"]


def test_an_item_that_skips_downstream_tasks_fails(run):
    assert run.states == {"sneaky": "failed", "listed": "upstream_failed"}
    assert "can't branch or wait for a person (DownstreamTasksSkipped); use .expand()" in run.log("sneaky")
