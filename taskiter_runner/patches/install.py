"""Applies the patch table as the SDK's modules are imported, and remembers how each patch fared."""

from __future__ import annotations

import importlib
import logging
from functools import partial
from types import ModuleType

import wrapt

from taskiter_runner import options
from taskiter_runner.patches import patch as machinery
from taskiter_runner.patches.features import ITERATION, Feature
from taskiter_runner.patches.patch import SUPPORTED_VERSIONS, Patch
from taskiter_runner.patches.table import PATCHES

WAITING = "waiting for its module"
APPLIED = "applied"
ASIDE = "not applied, as this Airflow has .iterate() of its own"

states: dict[str, str] = {}
"""By patch name: `WAITING`, `APPLIED`, `ASIDE`, or why the patch does not fit."""

_warned_of: set[Feature] = set()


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


def obstacle(feature: Feature = ITERATION) -> str | None:
    """Say why a feature would not work, as far as the modules imported so far show."""
    if machinery.stepped_aside:
        return "this Airflow has .iterate() of its own, so airflow-taskiter has stepped aside"
    if (version := airflow_version()) not in SUPPORTED_VERSIONS:
        return f"airflow-taskiter needs Airflow {' or '.join(SUPPORTED_VERSIONS)}, and this is {version}"
    if not states:
        return f"{options.enabled} is False" if not options.enabled() else "Airflow did not load its entry point"
    for patch in PATCHES:
        if patch.needed_for is feature and (state := states.get(patch.name, WAITING)) not in (WAITING, APPLIED):
            remedy = (
                "upgrade that provider, or airflow-taskiter" if patch.is_for_a_provider else "upgrade airflow-taskiter"
            )
            return f"the patch {patch.name} does not fit this Airflow: {state}; {remedy}"
    return None


def require(feature: Feature = ITERATION) -> None:
    """Raise if there is an `obstacle`."""
    if cause := obstacle(feature):
        raise RuntimeError(f"{feature.loss}: {cause}")


def _apply(patch: Patch, module: ModuleType) -> None:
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
        if patch.needed_for is not ITERATION:
            machinery.lost.add(patch.needed_for)
        _warn_once(patch.needed_for)
    if airflow_version() not in SUPPORTED_VERSIONS:
        _warn_once(ITERATION)


def _warn_once(feature: Feature) -> None:
    if feature not in _warned_of:
        _warned_of.add(feature)
        logging.getLogger("taskiter").warning("%s: %s. Other tasks are not affected.", feature.loss, obstacle(feature))


def _has_own_iterate(patch: Patch, module: ModuleType) -> bool:
    return hasattr(getattr(module, patch.target.partition(":")[2].partition(".")[0], None), "iterate")
