"""The rows of the patch table behind `.spread()`."""

from taskiter_runner.patches.patch import Patch

SPREADING: tuple[Patch, ...] = ()
