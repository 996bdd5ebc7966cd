"""The rows of the patch table that particular operators and Dag shapes need."""

from taskiter_runner.patches.patch import Patch

OPERATORS: tuple[Patch, ...] = ()
