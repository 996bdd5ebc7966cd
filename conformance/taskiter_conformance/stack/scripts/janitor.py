"""
Ends a stack's processes and removes its folders, however the stack's owner ends.

Standard input names them, one a line: ``process PID`` (a session leader) or ``folder PATH``. An empty line, or the
end of input that the owner's death brings, starts the clean-up.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil


def survivors(leaders: dict[int, psutil.Process]) -> set[psutil.Process]:
    """Return the live members of the leaders' sessions and their descendants, and forget the empty sessions."""
    sessions: dict[int, list[psutil.Process]] = {
        pid: [] for pid, leader in leaders.items() if leader.is_running() or not psutil.pid_exists(pid)
    }
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if (session := os.getsid(pid)) in sessions and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                sessions[session].append(psutil.Process(pid))
    for pid in list(leaders):
        if not sessions.get(pid):  # The system may now give this number to a stranger.
            del leaders[pid]
    return {member for members in sessions.values() for member in members}


def kill_all(leaders: dict[int, psutil.Process]) -> None:
    while members := survivors(leaders):
        for member in list(members):
            with suppress(psutil.Error):
                members.update(member.children(recursive=True))
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        time.sleep(0.02)


def main() -> None:
    leaders: dict[int, psutil.Process] = {}
    folders = []
    while line := sys.stdin.readline().rstrip("\n"):
        kind, _, value = line.partition(" ")
        if kind == "folder":
            folders.append(value)
        else:
            survivors(leaders)
            with suppress(psutil.NoSuchProcess):
                leaders[int(value)] = psutil.Process(int(value))
    try:
        kill_all(leaders)
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
