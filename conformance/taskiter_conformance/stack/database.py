"""A stack's metadata database: SQLite copied from a cached template, or a PostgreSQL or MySQL server of its own."""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import sqlite3
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from taskiter_conformance.stack.processes import Processes, StackError, find_program, free_port


def migrate(processes: Processes, python: str, env: Mapping[str, str], url: str) -> None:
    env = {**env, "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url}
    processes.run("migrate", [python, "-m", "airflow", "db", "migrate"], env)


def sqlite(processes: Processes, python: str, env: Mapping[str, str]) -> str:
    """Make a migrated SQLite database and return its URL. Each Airflow version is migrated once per machine."""
    file = processes.home / "airflow.db"
    url = f"sqlite:///{file}?timeout=60"
    ask = "from importlib.metadata import version; print(version('apache-airflow-core'))"
    answer = subprocess.run([python, "-c", ask], capture_output=True, text=True, env=env)
    if answer.returncode:
        raise StackError(f"{python} has no Airflow; install apache-airflow there")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "airflow-taskiter")
    template = cache / f"airflow-{answer.stdout.strip()}.db"
    if template.exists():
        shutil.copyfile(template, file)
        return url
    migrate(processes, python, env, url)
    draft = cache / f"{processes.home.name}.db"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(draft)) as copy:
            source.backup(copy)
        draft.replace(template)
    except (OSError, sqlite3.OperationalError):
        pass  # Images often have a read-only home; the next start migrates again.
    return url


def postgresql(processes: Processes, python: str, env: Mapping[str, str], on_stop: ExitStack) -> str:
    """Start a PostgreSQL server with a migrated database and return its URL."""
    migrate(processes, python, env, url := postgresql_server(processes, env, on_stop))
    return url


def postgresql_server(processes: Processes, env: Mapping[str, str], on_stop: ExitStack) -> str:
    """Start a PostgreSQL server and return the URL of its empty database."""
    if not (initdb := find_program("initdb")):
        raise StackError("PostgreSQL's initdb was not found; install the server (on Debian: apt install postgresql)")
    programs = Path(initdb).resolve().parent
    folder, password, port = processes.temporary_folder(), secrets.token_hex(16), str(free_port())
    (folder / "password").write_text(password)
    options: dict[str, Any] = {"cwd": folder}
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        options["user"] = "nobody"
        for path in (folder, folder / "password"):
            shutil.chown(path, "nobody")
    create = ["-D", "data", "-U", "airflow", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--locale=C"]
    processes.run("initdb", [programs / "initdb", *create, "--no-sync"], env, **options)
    address = ["-h", "127.0.0.1", "-p", port]
    server = processes.start("postgres", [programs / "postgres", "-D", "data", "-k", "", *address], env, **options)
    processes.services["postgres"] = server
    on_stop.callback(server.wait)
    on_stop.callback(server.send_signal, signal.SIGQUIT)  # Unlike SIGKILL, this frees its shared memory.
    ready = [str(programs / "pg_isready"), "-q", *address]
    processes.wait_until(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL to start", 60)
    return f"postgresql+psycopg2://airflow:{password}@127.0.0.1:{port}/postgres"


def mysql(processes: Processes, python: str, env: Mapping[str, str]) -> str:
    """Start a MySQL server with stock settings and a migrated database, and return its URL."""
    if not (mysqld := find_program("mysqld")):
        raise StackError("MySQL's mysqld was not found; install the server (conda-forge has mysql-server)")
    folder, password, port = processes.temporary_folder(), secrets.token_hex(16), free_port()
    (folder / "first.sql").write_text(
        f"ALTER USER root@localhost IDENTIFIED BY '{password}';\n"
        "CREATE DATABASE airflow CHARACTER SET utf8mb4 COLLATE utf8mb4_unicode_ci;\n"
    )
    stock = [mysqld, "--no-defaults", f"--datadir={folder / 'data'}", *(["--user=root"] if os.geteuid() == 0 else [])]
    processes.run("mysqld", [*stock, "--initialize-insecure"], env)
    address = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder / 'socket'}", "--mysqlx=OFF"]
    command = [*stock, *address, f"--init-file={folder / 'first.sql'}"]
    processes.services["mysqld"] = processes.start("mysqld", command, env)
    processes.wait_until(lambda: "ready for connections" in processes.log("mysqld").read_text(), "MySQL to start", 120)
    url = f"mysql+mysqldb://root:{password}@127.0.0.1:{port}/airflow"
    migrate(processes, python, env, url)
    return url
