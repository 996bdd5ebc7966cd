"""`multiprocessing` keeps one list of children, and whoever starts one collects those of the others that have ended."""

import multiprocessing
import os
import sys
import threading
import time
from multiprocessing import forkserver

import pytest
from airflow.sdk import task

from taskiter_runner.testing import run_task


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_an_item_gets_its_childs_exit_code_though_another_item_collects_it(method, monkeypatch):
    started, collected, joined = threading.Event(), threading.Event(), threading.Event()
    module, name = (forkserver, "read_signed") if method == "forkserver" else (os, "waitstatus_to_exitcode")
    read = getattr(module, name)

    def slow_to_note(status):
        code = read(status)
        if started.is_set() and not collected.is_set():
            collected.set()
            joined.wait(0.3)
        return code

    monkeypatch.setattr(module, name, slow_to_note)

    @task(task_concurrency=2)
    def work(role):
        if role == "collector":
            assert started.wait(30)
            while not collected.is_set():
                multiprocessing.active_children()
                time.sleep(0.01)
            return "collected"
        process = multiprocessing.get_context(method).Process(target=sys.exit, args=[3])
        process.start()
        started.set()
        assert collected.wait(30)
        process.join()
        code = process.exitcode
        joined.set()
        return code

    assert list(run_task(work, {"role": ["parent", "collector"]}).result) == [3, "collected"]


def test_an_item_that_waits_for_its_child_holds_up_no_other_items_child(monkeypatch):
    forks, waiting, waitpid = multiprocessing.get_context("fork"), threading.Event(), os.waitpid
    other_has_run = forks.Event()

    def noted(pid, flag):
        if flag != os.WNOHANG:
            waiting.set()
        return waitpid(pid, flag)

    monkeypatch.setattr(os, "waitpid", noted)

    @task(task_concurrency=2)
    def work(is_first):
        assert is_first or waiting.wait(30)
        process = forks.Process(
            target=(lambda: sys.exit(not other_has_run.wait(10))) if is_first else other_has_run.set
        )
        process.start()
        process.join()
        return process.exitcode

    assert list(run_task(work, {"is_first": [True, False]}).result) == [0, 0]
