"""A real, disposable Airflow on loopback ports, shared by the demo, the tests and the benchmarks."""

from taskiter_conformance.stack.dag_folder import DagImportError
from taskiter_conformance.stack.environments import copy_environment
from taskiter_conformance.stack.inline import dag_files_in, in_dag_file
from taskiter_conformance.stack.processes import StackError, find_program
from taskiter_conformance.stack.run import Run
from taskiter_conformance.stack.stack import Stack

__all__ = [
    "DagImportError",
    "Run",
    "Stack",
    "StackError",
    "copy_environment",
    "dag_files_in",
    "find_program",
    "in_dag_file",
]
