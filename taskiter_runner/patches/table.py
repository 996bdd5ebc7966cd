"""The patch table: every change that the package makes to Airflow. This module imports none of the code it names."""

from taskiter_runner.patches.patch import Patch

# -- Defining and running an iterated task

_ITERATION: tuple[Patch, ...] = ()

# -- The channel

_CHANNEL: tuple[Patch, ...] = ()

# -- The supervisor

_SUPERVISOR: tuple[Patch, ...] = ()

PATCHES = _ITERATION + _CHANNEL + _SUPERVISOR
