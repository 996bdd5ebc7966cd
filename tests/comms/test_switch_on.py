import sys

from taskiter_conformance.stack import in_dag_file

if in_dag_file("switched_on.py"):
    import asyncio
    import multiprocessing
    import os
    import sys
    import threading
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

    from airflow.sdk import Variable, dag, task

    import taskiter_comms

    def switch_on():
        from airflow.sdk.execution_time import task_runner

        taskiter_comms.switch_on(task_runner.SUPERVISOR_COMMS)
        taskiter_comms.switch_on(task_runner.SUPERVISOR_COMMS)
        return task_runner.SUPERVISOR_COMMS

    @task
    def mixed_callers():
        from airflow.sdk.execution_time.comms import GetVariable

        comms = switch_on()
        keys = [f"{os.getpid()}_{number}" for number in range(6)]

        async def on_a_loop():
            replies = await asyncio.gather(*(comms.asend(GetVariable(key=key)) for key in keys))
            return [reply.value for reply in replies]

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(Variable.set, keys, keys))
            loops = [threads.submit(asyncio.run, on_a_loop()) for _ in range(2)]
            assert list(threads.map(Variable.get, keys)) == keys
            assert [loop.result() for loop in loops] == [keys, keys]
        assert Variable.get("missing", default="default") == "default"
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn, taskiter_comms.connect_child, (taskiter_comms.child_address(),)) as pool:
            assert pool.submit(Variable.get, keys[0]).result() == keys[0]

    @dag
    def threads_loops_and_a_spawned_child_share_the_channel():
        mixed_callers()

    shared = threads_loops_and_a_spawned_child_share_the_channel()

    if __name__ == "__main__":
        state = shared.test().state
        for thread in threading.enumerate():
            if thread.name.startswith("taskiter"):
                thread.join(30)
                assert not thread.is_alive(), thread
        sys.exit(state != "success")


def test_threads_loops_and_a_spawned_child_share_the_channel(run):
    assert run.states == {"mixed_callers": "success"}


def test_they_share_it_under_dag_test_too_and_leave_no_thread(dags):
    dags.sql("UPDATE dag SET is_paused = true")  # Or the scheduler would run the task too.
    process = dags.spawn("dag-test", sys.executable, dags.home / "dags" / "switched_on.py")
    assert process.wait(200) == 0, dags.output("dag-test")[-6000:]
