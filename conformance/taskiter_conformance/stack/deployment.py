"""A throwaway Airflow: what starts, in which environment, and the ways in."""

from __future__ import annotations

import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import httpx
import sqlalchemy

from taskiter_conformance.stack import database, settings
from taskiter_conformance.stack.dag_folder import DagFolder
from taskiter_conformance.stack.notes import Notes
from taskiter_conformance.stack.processes import SCRIPTS, Processes, StackError, free_port

T = TypeVar("T")

_COMMANDS: dict[str, list[str | Path]] = {
    "api-server": [SCRIPTS / "api_server.py", "api-server"],
    "scheduler": [SCRIPTS / "scheduler.py", "scheduler", "--skip-serve-logs"],
    "dag-processor": [SCRIPTS / "dag_processor.py", "dag-processor"],
    "triggerer": ["-m", "airflow", "triggerer", "--skip-serve-logs"],
}


class Deployment:
    """
    Airflow in a temporary home, running for the length of a ``with`` block.

    It ignores the caller's ``AIRFLOW*`` variables, and a janitor removes its processes and folders even if the caller
    is killed. ``[workers] execution_api_timeout`` is Airflow's own 5 s, so that a request that is too slow shows. On
    SQLite its API server writes REST's audit log on a thread, as Airflow's own way can deadlock with a task's write.

    :param components: Which of ``api-server``, ``scheduler``, ``dag-processor`` and ``triggerer`` run.
    :param config: Airflow options, named ``section.key``. ``{home}`` in a value stands for the stack's home.
    :param env: More environment variables for every process.
    :param python: The interpreter by component, and for ``worker``; this one where none is given.
    :param tuned: False leaves scheduling and the start of a task as slow as they are in a stock Airflow.
    """

    def __init__(
        self,
        *,
        components: Collection[str] = ("api-server", "scheduler", "dag-processor"),
        database: Literal["sqlite", "postgresql", "mysql"] = "sqlite",
        config: Mapping[str, object] | None = None,
        env: Mapping[str, str] | None = None,
        python: Mapping[str, str | Path] | None = None,
        tuned: bool = True,
    ) -> None:
        if unknown := {*components, *(python or {}).keys() - {"worker"}} - _COMMANDS.keys():
            raise ValueError(f"unknown components {sorted(unknown)}; there are {list(_COMMANDS)}")
        if database not in ("sqlite", "postgresql", "mysql"):
            raise ValueError(f"database is {database!r}, but must be 'sqlite', 'postgresql' or 'mysql'")
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.passwords = {"admin": secrets.token_hex(8), "viewer": secrets.token_hex(8)}
        chosen = {**dict.fromkeys([*_COMMANDS, "worker"], sys.executable), **(python or {})}
        self.python = {name: os.path.abspath(path) for name, path in chosen.items()}
        self.components = tuple(components)
        self._database = database
        self._config = settings.as_environment(
            {**settings.ALWAYS, **(settings.TUNED if tuned else {}), **settings.for_server(port), **(config or {})}
        )
        self._extra_env = {
            "STACK_KEY": secrets.token_hex(16),
            "STACK_TUNED": "1" if tuned else "",
            "STACK_WORKER_PYTHON": self.python["worker"],
            **(env or {}),
        }

    def __enter__(self) -> Self:
        with ExitStack() as on_stop:
            self._processes = Processes()
            on_stop.callback(self._processes.close)
            self._make_home()
            self._make_database(on_stop)
            self._dags = DagFolder(self._processes, self.sql, self._dag_processor)
            self.http = on_stop.enter_context(httpx.Client(base_url=self.url, timeout=120, trust_env=False))
            for component in self.components:
                self._start(component)
            if "api-server" in self.components:
                token = self.wait_until(self._try_login, "the API server to start", 240)
                self.http.headers["Authorization"] = f"Bearer {token}"
            self._on_stop = on_stop.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._on_stop.close()

    # -- Dags and runs

    def publish(self, files: Mapping[str, str], timeout: float = 240) -> dict[str, list[str]]:
        """Make these the only files in the Dag folder, wait until Airflow has them, and return each one's Dag ids."""
        return self._dags.publish(files, timeout)

    def add(self, files: Mapping[str, str]) -> dict[str, list[str]]:
        """Publish these files and keep the others."""
        return self.publish({**self._dags.files, **files})

    def set_variable(self, key: str, value: str) -> None:
        self._upsert("/variables", {"key": key, "value": value})

    def set_connection(self, conn_id: str, conn_type: str, **fields: Any) -> None:
        """Create or replace a connection. ``fields`` are REST's: ``host``, ``port``, ``login``, ``extra``, ..."""
        if isinstance(fields.get("extra"), dict):
            fields["extra"] = json.dumps(fields["extra"])
        self._upsert("/connections", {"connection_id": conn_id, "conn_type": conn_type, **fields})

    # -- Lower-level ways in

    def api(self, method: str, path: str, **options: Any) -> Any:
        """Call the REST API as ``admin`` and return its JSON. ``path`` follows ``/api/v2``; options are httpx's."""
        response = self.http.request(method, f"/api/v2{path}", **options)
        if response.is_error:
            raise StackError(f"{method} {path} answered {response.status_code}: {response.text}")
        return response.json() if response.content else None

    def login(self, user: str) -> str:
        """Log in as ``admin`` or ``viewer`` and return the token."""
        response = self.http.post("/auth/token", json={"username": user, "password": self.passwords[user]})
        return str(response.raise_for_status().json()["access_token"])

    def sql(self, statement: str, /, **parameters: Any) -> list[Any]:
        """Run one statement, with ``:name`` parameters, on the metadata database and return its rows."""
        with self.engine.begin() as connection:
            result = connection.execute(sqlalchemy.text(statement), parameters)
            return list(result) if result.returns_rows else []

    def spawn(
        self, name: str, *command: str | Path, env: Mapping[str, str] | None = None, **options: Any
    ) -> subprocess.Popen[bytes]:
        """Start a process in the stack's environment, with Popen's ``options``. It ends with the stack."""
        return self._processes.start(name, command, {**self.env, **(env or {})}, **options)

    def serve(self, name: str, *command: str | Path) -> str:
        """Start a server whose standard input is a listening loopback socket, and return its URL."""
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            self._processes.services[name] = self.spawn(name, *command, stdin=listener)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def serve_postgresql(self) -> sqlalchemy.URL:
        """Start a PostgreSQL server for tasks to use, and return the address of its empty database."""
        if self._database == "postgresql":
            with self.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
                connection.exec_driver_sql("CREATE DATABASE work")
            return self.engine.url.set(database="work")
        return sqlalchemy.make_url(database.postgresql_server(self._processes, self.env, self._on_stop))

    def output(self, name: str) -> str:
        """Return what a component, or the processes spawned under this name, have printed."""
        return self._processes.log(name).read_text(errors="replace")

    def wait_until(self, check: Callable[[], T | None], what: str = "a condition", timeout: float = 180) -> T:
        """Return the first true value of ``check``, which is called ten times a second."""
        return self._processes.wait_until(check, what, timeout)

    # -- Starting

    def _make_home(self) -> None:
        self.home = self._processes.home
        self.notes = self.home / "notes"
        (self.notes / "supervisors").mkdir(parents=True)
        (self.notes / "news").touch()
        self.requests = Notes(self.notes / "requests")
        """Every Execution API request so far, as ``[task instance's id, route, bytes in the body]``."""
        (self.home / "airflow.cfg").touch()
        (self.home / "simple_auth_manager_passwords.json.generated").write_text(json.dumps(self.passwords))
        self.env = {
            **settings.inherited_environment(),
            **{name: value.replace("{home}", str(self.home)) for name, value in self._config.items()},
            "AIRFLOW_HOME": str(self.home),
            "STACK_NOTES": str(self.notes),
            **self._extra_env,
        }

    def _make_database(self, on_stop: ExitStack) -> None:
        if self._database == "sqlite":
            url = database.sqlite(self._processes, self.python["api-server"], self.env)
        elif self._database == "mysql":
            url = database.mysql(self._processes, self.python["api-server"], self.env)
        else:
            url = database.postgresql(self._processes, self.python["api-server"], self.env, on_stop)
        self.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = url
        self.engine = sqlalchemy.create_engine(url)
        on_stop.callback(self.engine.dispose)

    def _start(self, component: str) -> None:
        # The option belongs to the scheduler too, but it is how soon the Dag processor notices a Dag that has gone.
        env = {"AIRFLOW__SCHEDULER__PARSING_CLEANUP_INTERVAL": "0"} if component == "dag-processor" else {}
        command = [self.python[component], "-P", *_COMMANDS[component]]
        self._processes.services[component] = self.spawn(component, *command, env=env)

    def _try_login(self) -> str | None:
        try:
            return self.login("admin")
        except httpx.TransportError:
            return None

    @contextmanager
    def _dag_processor(self) -> Iterator[None]:
        """Keep a Dag processor alert. A stack without one gets one for the time being."""
        with ExitStack() as afterwards:
            (self.notes / "publishing").touch()
            afterwards.callback((self.notes / "publishing").unlink)
            if "dag-processor" not in self.components:
                self._start("dag-processor")
                afterwards.callback(lambda: _end(self._processes.services.pop("dag-processor")))
            yield

    def _upsert(self, path: str, entity: dict[str, Any]) -> None:
        action = {"action": "create", "entities": [entity], "action_on_existence": "overwrite"}
        if errors := self.api("PATCH", path, json={"actions": [action]})["create"]["errors"]:
            raise StackError(f"PATCH {path} failed: {errors}")


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
