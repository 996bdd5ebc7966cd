import signal

import psutil
import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = "dags/diary.py"

each_way = pytest.mark.parametrize("way", ["sigterm", "timeout"])
CAUSES = {"sigterm": "was told to stop", "timeout": "AirflowTaskTimeout"}


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


if in_dag_file():
    # Tasks that bring a stop on themselves, in their first try, at a chosen moment.

    import asyncio
    import os
    import signal
    import threading
    from datetime import timedelta

    import diary
    from airflow.providers.standard.operators.bash import BashOperator
    from airflow.sdk import BaseOperator, Variable, dag, get_parsing_context, task

    # Long where a busy machine must not cut the work short, and short where the test waits for all of it.
    os.environ["AIRFLOW__TASKITER__KILL_GRACE_SECONDS"] = "1" if get_parsing_context().dag_id == "hangs" else "60"

    WAYS = ("sigterm", "timeout")
    LIMITED = {"execution_timeout": timedelta(hours=1)}

    def stop(name):
        if name.endswith("timeout"):
            signal.setitimer(signal.ITIMER_REAL, 0.001)  # The hour is over.
        else:
            os.kill(os.getpid(), signal.SIGTERM)

    def stop_and_hang(name):
        stop(name)
        threading.Event().wait()

    class Waits(BaseOperator):
        """In the first try, items 0 and 1 finish, and the next three wait for their on_kill()."""

        def __init__(self, *, x, **kwargs):
            super().__init__(**kwargs)
            self.x = x
            self.killed = None

        def execute(self, context):
            if context["ti"].try_number > 1 or self.x < 2:
                return context["ti"].try_number
            self.killed = threading.Event()
            diary.write(f"{self.task_id} started", self.x)
            if self.x == 4:
                diary.wait_for(f"{self.task_id} started", 3)
                stop(self.task_id)
            self.killed.wait()
            diary.write(f"{self.task_id} returned")
            return "cut short"

        def on_kill(self):
            self.killed.set()
            diary.wait_for(f"{self.task_id} returned", 3)
            is_main = threading.current_thread() is threading.main_thread()
            diary.write(f"{self.task_id} killed", f"{self.x} {is_main} {Variable.get('unset', 'default')}")

    class StopsWhenFingerprinted:
        def __init__(self, name):
            self.name = name

        def __deepcopy__(self, memo):
            return self

        def __reduce_ex__(self, protocol):
            if threading.current_thread() is not threading.main_thread():
                stop_and_hang(self.name)
            return str, ()

    @dag(default_args=LIMITED)
    def moments():
        @task
        def source():
            return [0, 1]

        @task
        def noted(x, ti, shared=None):
            diary.write(ti.task_id, x)

        @task(task_concurrency=2, retries=1)
        async def coroutines(x, ti):
            if ti.try_number == 1 and x:
                try:
                    diary.write(f"{ti.task_id} started", x)
                    if len(diary.lines(f"{ti.task_id} started")) == 2:
                        stop(ti.task_id)
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    diary.write(f"{ti.task_id} cancelled", x)
                    return "cut short"
            return ti.try_number

        def stop_once(context):
            if not diary.lines(name := f"stopped {context['ti'].task_id}"):
                diary.write(name)
                stop(name)
                while signal.getitimer(signal.ITIMER_REAL)[0] and name.endswith("timeout"):
                    pass

        items = source()
        for way in WAYS:
            name = f"input_{way}"
            noted.override(task_id=name).iterate(x=items.map(lambda _, name=name: stop_and_hang(name)))
            name = f"fingerprint_{way}"
            noted.override(task_id=name).partial(shared=StopsWhenFingerprinted(name)).iterate(x=[0])
            Waits.partial(task_id=f"operators_{way}", task_concurrency=3, retries=1).iterate(x=range(6))
            coroutines.override(task_id=f"coroutines_{way}").iterate(x=range(4))
            noted.override(task_id=f"after_last_{way}", on_success_callback=stop_once, retries=1).iterate(x=[0])

    moments()


@each_way
@pytest.mark.parametrize("moment", ["input", "fingerprint"])
def test_a_stop_before_the_first_item_runs_none(runs, diary, moment, way):
    run, task = runs("moments"), f"{moment}_{way}"
    assert run.states[task] == "failed"
    assert CAUSES[way] in run.log(task)
    assert not diary(task)


@each_way
def test_a_stop_kills_each_running_operator_once_and_keeps_only_what_had_finished(runs, diary, values, way):
    task = f"operators_{way}"
    assert values(runs("moments"), task) == [1, 1, 2, 2, 2, 2]
    assert sorted(diary(f"{task} started")) == ["2", "3", "4"]
    assert sorted(diary(f"{task} killed")) == [f"{x} False default" for x in (2, 3, 4)]


@each_way
def test_a_stop_cancels_coroutines(runs, diary, values, way):
    task = f"coroutines_{way}"
    assert values(runs("moments"), task) == [1, 2, 2, 2]
    assert sorted(diary(f"{task} started")) == sorted(diary(f"{task} cancelled")) == ["1", "2"]


@each_way
def test_a_stop_after_the_last_item_fails_the_try_and_the_retry_runs_nothing(runs, diary, way):
    run, task = runs("moments"), f"after_last_{way}"
    assert (run.states[task], run.tries[task]) == ("success", 2)
    assert diary(task) == ["0"]


if in_dag_file():

    class NeverEnds(BaseOperator):
        def __init__(self, *, x, **kwargs):
            super().__init__(**kwargs)

        def execute(self, context):
            threading.Thread(target=threading.Event().wait, daemon=False).start()
            diary.write(self.task_id, os.getpid())
            stop_and_hang(self.task_id)

        def on_kill(self):
            threading.Event().wait()

    # None of these heeds SIGTERM. The first is an orphan, and the second has a session of its own.
    NESTED = """
trap '' TERM
(sleep 600 & echo $! >> {file})
setsid sleep 600 & echo $! >> {file}
bash -c 'sleep 600 & echo $! >> {file}; echo $$ >> {file}; kill -TERM {task}; wait'
"""

    @dag
    def hangs():
        for way in WAYS:
            NeverEnds.partial(task_id=f"on_kill_{way}", **LIMITED).iterate(x=[0])

        @task(on_failure_callback=lambda context: threading.Event().wait())
        def callback_sigterm(x):
            diary.write("callback_sigterm", os.getpid())
            stop_and_hang("sigterm")

        @task(execution_timeout=timedelta(seconds=1), task_concurrency=1)
        def each_within_the_timeout(x):
            threading.Event().wait(0.1)

        callback_sigterm.iterate(x=[0])
        each_within_the_timeout.iterate(x=range(100))
        command = NESTED.format(file=diary.path("children"), task=os.getpid())
        BashOperator.partial(task_id="nested", bash_command=command).iterate(cwd=[None])

    hangs()


@pytest.mark.parametrize("task", ["on_kill_sigterm", "on_kill_timeout", "callback_sigterm"])
def test_the_process_ends_whatever_hangs(runs, diary, task):
    assert runs("hangs").states[task] == "failed"
    (pid,) = diary(task)
    assert is_gone(pid)


def test_execution_timeout_bounds_the_whole_task(runs):
    assert runs("hangs").states["each_within_the_timeout"] == "failed"
    assert "AirflowTaskTimeout" in runs("hangs").log("each_within_the_timeout")


def test_no_child_process_is_left_however_it_was_started(runs, diary):
    run = runs("hangs")
    assert run.states["nested"] == "failed"
    children = diary("children")
    assert len(children) == 4
    run.stack.wait_until(lambda: all(map(is_gone, children)), "the children to end", 20)


if in_dag_file():

    @dag(tags=["steered"])
    def waits():
        class Waiting(NeverEnds):
            def execute(self, context):
                diary.write(f"{context['run_id']} started", os.getpid())
                self.run_id = context["run_id"]
                threading.Event().wait()

            def on_kill(self):
                diary.write(f"{self.run_id} killed")

        Waiting.partial(task_id="work", task_concurrency=1).iterate(x=[0, 1])

    waits()


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "dead"])
def test_the_run_stops_with_its_supervisor(dags, diary, signum):
    run = dags.trigger("waits", held=True)
    supervisor = run.execute("work")
    (pid,) = dags.wait_until(lambda: diary(f"{run.run_id} started"))
    supervisor.send_signal(signum)
    dags.wait_until(lambda: is_gone(pid), "the task to end", 40)
    supervisor.wait()
    assert len(diary(f"{run.run_id} killed")) == len(diary(f"{run.run_id} started")) == 1
    assert run.states["work"] == ("failed" if signum == signal.SIGTERM else "running")
    if signum == signal.SIGKILL:
        run.mark("work")  # Or the scheduler would wait minutes for its heartbeat.
