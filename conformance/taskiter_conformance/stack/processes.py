"""Starting a stack's processes, waiting on them, and making sure that none outlives it."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

SCRIPTS = Path(__file__).parent / "scripts"


class StackError(Exception):
    """The stack did not do what was asked of it."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def find_program(name: str) -> str | None:
    """Return the path of a program of this Python's, of PostgreSQL's (which Debian keeps apart) or on ``PATH``."""
    postgresql = map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))
    folders = [sysconfig.get_path("scripts"), *postgresql, *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(folders))


class Processes:
    """The processes and temporary folders of one stack. A janitor removes them, even if this process is killed."""

    def __init__(self) -> None:
        self._janitor = subprocess.Popen(
            [sys.executable, "-P", SCRIPTS / "janitor.py"], stdin=subprocess.PIPE, text=True, start_new_session=True
        )
        self._started: list[subprocess.Popen[bytes]] = []
        self.services: dict[str, subprocess.Popen[bytes]] = {}
        """The processes whose end makes every wait fail."""
        self.home = self.temporary_folder()

    def temporary_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="taskiter-")).resolve()
        self._tell_janitor(f"folder {folder}")
        return folder

    def start(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        """Start a process in a session of its own, adding its output to ``NAME.log`` in the home."""
        with self.log(name).open("ab") as log:
            options = {"cwd": self.home, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **options}
            process = subprocess.Popen(command, env=env, start_new_session=True, **options)
        self._tell_janitor(f"process {process.pid}")
        self._started.append(process)
        return process

    def run(self, name: str, command: Sequence[str | Path], env: Mapping[str, str], **options: Any) -> None:
        """Run a command to its end, which must be a success."""
        if code := self.start(name, command, env, **options).wait():
            raise self._ended(name, code)

    def log(self, name: str) -> Path:
        return self.home / f"{name}.log"

    def wait_until(self, check: Callable[[], T | None], what: str, timeout: float) -> T:
        """Return the first true value of ``check``. Fails at once if a service has ended."""
        until = time.monotonic() + timeout
        while not (value := check()):
            for name, service in list(self.services.items()):
                if (code := service.poll()) is not None:
                    raise self._ended(name, code)
            if time.monotonic() > until:
                raise TimeoutError(f"waited {timeout:g} s for {what}")
            time.sleep(0.1)
        return value

    def close(self) -> None:
        self._janitor.communicate("\n")
        for process in self._started:
            process.wait()

    def _tell_janitor(self, line: str) -> None:
        print(line, file=self._janitor.stdin, flush=True)

    def _ended(self, name: str, code: int) -> StackError:
        tail = self.log(name).read_text(errors="replace")[-4000:]
        return StackError(f"{name} ended with exit code {code}. Its last output:\n{tail}")
