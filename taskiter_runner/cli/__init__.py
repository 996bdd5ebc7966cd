"""
The ``taskiter`` command.

A sub-command is a row of `COMMANDS` and the module of that name in this package, imported only when it is chosen.
The module has ``add_arguments(parser)``, and ``run(arguments)``, which returns the exit code.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

COMMANDS: dict[str, str] = {
    "demo": "Start a temporary Airflow, and index documents on it: all at first, and then what has changed.",
    "doctor": "Check that iteration would work in this environment.",
    "conformance": "Prove the channel and the supervisor against the Airflow that is installed here.",
    "report": "Show the progress and the failed items of an iterated task.",
    "item": "Show one item of an iterated task: its input, its result or error, and its log lines.",
    "rerun": "Run chosen items of an iterated task again, and keep the other outcomes.",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="taskiter", description="Tools for Airflow tasks that use .iterate().")
    parser.add_argument("--version", action="version", version=f"airflow-taskiter {version('airflow-taskiter')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
