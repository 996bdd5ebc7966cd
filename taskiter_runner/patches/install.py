"""Applies the patch table as the SDK's modules are imported, and remembers how each patch fared."""

from __future__ import annotations

import importlib
import logging
from functools import partial
from types import ModuleType

import wrapt

from taskiter_runner import options
from taskiter_runner.patches import patch as machinery
from taskiter_runner.patches.patch import SUPPORTED_VERSIONS, Patch
from taskiter_runner.patches.table import PATCHES

WAITING = "waiting for its module"
APPLIED = "applied"
ASIDE = "not applied, as this Airflow has .iterate() of its own"

states: dict[str, str] = {}
"""By patch name: `WAITING`, `APPLIED`, `ASIDE`, or why the patch does not fit."""

_warned = False


def airflow_version() -> str:
    """Return Airflow's major and minor version, such as ``3.3``."""
    return ".".join(importlib.import_module("airflow").__version__.split(".")[:2])


def install() -> None:
    """Register every patch, once. Imports nothing from the SDK."""
    if states or not options.enabled():
        return
    version = airflow_version()
    wanted = [patch for patch in PATCHES if patch.versions is None or version in patch.versions]
    states.update(dict.fromkeys((patch.name for patch in wanted), WAITING))
    for patch in wanted:
        wrapt.register_post_import_hook(partial(_apply, patch), patch.module)


def obstacle() -> str | None:
    """Say why iteration would not work, as far as the modules imported so far show."""
    if machinery.stepped_aside:
        return "this Airflow has .iterate() of its own, so airflow-taskiter has stepped aside"
    if (version := airflow_version()) not in SUPPORTED_VERSIONS:
        return f"airflow-taskiter needs Airflow {' or '.join(SUPPORTED_VERSIONS)}, and this is {version}"
    if not states:
        return f"{options.enabled} is False" if not options.enabled() else "Airflow did not load its entry point"
    for name, state in states.items():
        if state not in (WAITING, APPLIED):
            return f"the patch {name} does not fit this Airflow: {state}; upgrade airflow-taskiter"
    return None


def require() -> None:
    """Raise if there is an `obstacle`."""
    if cause := obstacle():
        raise RuntimeError(f".iterate() is unavailable: {cause}")


def _apply(patch: Patch, module: ModuleType) -> None:
    global _warned
    try:
        if patch.target.endswith(".iterate") and _has_own_iterate(patch, module):
            machinery.stepped_aside = True
        if machinery.stepped_aside:
            states[patch.name] = ASIDE
            return
        patch.check(module)
        patch.apply(module)
        states[patch.name] = APPLIED
    except Exception as error:  # Anything raised here would break the import of the SDK's module.
        states[patch.name] = str(error)
    if not _warned and (states[patch.name] != APPLIED or patch.versions is None) and (cause := obstacle()):
        _warned = True
        logging.getLogger("taskiter").warning(".iterate() is unavailable: %s. Other tasks are not affected.", cause)


def _has_own_iterate(patch: Patch, module: ModuleType) -> bool:
    return hasattr(getattr(module, patch.target.partition(":")[2].partition(".")[0], None), "iterate")
