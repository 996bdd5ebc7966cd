"""
Dag files that stand in a test's own file, so that each Dag is beside what is expected of it.

Linters see them as ordinary code. The test's process never runs them, and Airflow gets nothing else.
"""

from __future__ import annotations

import ast
from pathlib import Path


def in_dag_file(name: str | None = None) -> bool:
    """
    For ``if in_dag_file():`` at the top level of a module. The blocks with one name make one file, in their order.

    :param name: The file's, if a test needs to know it.
    """
    return False


def dag_files_in(path: Path) -> dict[str, str]:
    """Return the text of each by its name. A line keeps its number, so a task's traceback points into the module."""
    lines = (text := path.read_text()).split("\n")
    files: dict[str, list[str]] = {}
    for node in ast.parse(text).body:
        match node:
            case ast.If(test=ast.Call(func=ast.Name(id="in_dag_file"), args=given)):
                name = ast.literal_eval(given[0]) if given else f"dags_of_{path.name.removeprefix('test_')}"
                block = ["if True:", *lines[node.lineno : node.end_lineno]]
                files.setdefault(name, [""] * len(lines))[node.lineno - 1 : node.end_lineno] = block
    return {name: "\n".join(own) for name, own in files.items()}
