"""A cluster on one machine: CeleryExecutor, PostgreSQL, Redis and two workers."""

import secrets
import sys

import pytest

from taskiter_conformance.stack import Stack, copy_environment, find_program
from taskiter_conformance.stack.processes import free_port


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    bare = copy_environment(tmp_path_factory.mktemp("bare"), with_package=False)
    port, password = str(free_port()), secrets.token_hex(16)
    config = {
        "core.executor": "CeleryExecutor",
        "celery.broker_url": f"redis://:{password}@127.0.0.1:{port}/0",
        "celery.operation_timeout": 30,
        "celery.sync_parallelism": 1,
        "scheduler.task_instance_heartbeat_timeout": 30,
        "scheduler.task_instance_heartbeat_timeout_detection_interval": 2,
    }
    python = {"scheduler": bare, "api-server": bare}
    with Stack(components=["api-server", "scheduler"], database="postgresql", config=config, python=python) as stack:
        address = ["--bind", "127.0.0.1", "--port", port, "--requirepass", password]
        stack.spawn("redis", find_program("redis-server"), *address, "--save", "")
        stack.wait_until(lambda: "Ready to accept" in stack.output("redis"), "Redis to start", 30)
        yield stack


@pytest.fixture(scope="session")
def workers(stack):
    """By name. Each has two slots, and a queue of that name beside the default one."""

    def start(name):
        options = ["--concurrency", "2", "--queues", f"default,{name}", "--celery-hostname", name, "--skip-serve-logs"]
        command = [sys.executable, "-m", "airflow", "celery", "worker", "--pid", stack.home / f"{name}.pid"]
        return stack.spawn(name, *command, *options, "--without-mingle", "--without-gossip", env={"WORKER": name})

    started = {name: start(name) for name in ("first", "second")}

    def are_ready():
        for name, worker in started.items():
            assert worker.poll() is None, stack.output(name)
        return all(f"{name} ready." in stack.output(name) for name in started)

    stack.wait_until(are_ready, "the workers to start")
    return started
