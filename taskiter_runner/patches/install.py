"""Applies the patch table as the SDK's modules are imported, and remembers how each patch fared."""

from __future__ import annotations

import importlib
import logging
from functools import partial
from types import ModuleType

import wrapt

from taskiter_runner import options
from taskiter_runner.patches.patch import Patch
from taskiter_runner.patches.table import PATCHES
from taskiter_runner.sdk import features
from taskiter_runner.sdk.features import ITERATION, SUPPORTED_VERSIONS, Feature, airflow_version, known_obstacle

WAITING = "waiting for its module"
APPLIED = "applied"
ASIDE = "not applied, as this Airflow has .iterate() of its own"

states: dict[str, str] = {}
"""By patch name: `WAITING`, `APPLIED`, `ASIDE`, or why the patch does not fit."""

_warned_of: set[Feature] = set()


def install() -> None:
    """Register every patch, once. Imports nothing from the SDK."""
    if states or not options.enabled():
        return
    features.is_installed = True
    wanted = [patch for patch in PATCHES if patch.is_for_this_airflow]
    states.update(dict.fromkeys((patch.name for patch in wanted), WAITING))
    for patch in wanted:
        # Only a task that needs a provider asks for a feature that is refused without it.
        if patch.needed_for.is_refused or not patch.is_for_a_provider:
            patch.needed_for.unchecked[patch.name] = partial(_load, patch)
        wrapt.register_post_import_hook(partial(_apply, patch), patch.module)


def note_misfit(patch: Patch, cause: str) -> None:
    states[patch.name], feature = cause, patch.needed_for
    remedy = "upgrade that provider, or airflow-taskiter" if patch.is_for_a_provider else "upgrade airflow-taskiter"
    feature.misfit = feature.misfit or f"the patch {patch.name} does not fit this Airflow: {cause}; {remedy}"


def _load(patch: Patch) -> None:
    """A row's hook never runs if a release has moved its module."""
    try:
        importlib.import_module(patch.module)
    except Exception as error:
        note_misfit(patch, f"{type(error).__name__}: {error}")
        patch.needed_for.unchecked.pop(patch.name, None)
        _warn_once(patch.needed_for)


def _apply(patch: Patch, module: ModuleType) -> None:
    try:
        if patch.target.endswith(".iterate") and _has_own_iterate(patch, module):
            features.has_stepped_aside = True
        if features.has_stepped_aside:
            states[patch.name] = ASIDE
            return
        patch.check(module)
        patch.apply(module)
        states[patch.name] = APPLIED
    except Exception as error:  # Anything raised here would break the import of the SDK's module.
        note_misfit(patch, str(error))
        _warn_once(patch.needed_for)
    finally:
        patch.needed_for.unchecked.pop(patch.name, None)
    if airflow_version() not in SUPPORTED_VERSIONS:
        _warn_once(ITERATION)


def _warn_once(feature: Feature) -> None:
    if feature not in _warned_of:
        _warned_of.add(feature)
        logging.getLogger("taskiter").warning(
            "%s: %s. Other tasks are not affected.", feature.loss, known_obstacle(feature)
        )


def _has_own_iterate(patch: Patch, module: ModuleType) -> bool:
    return hasattr(getattr(module, patch.target.partition(":")[2].partition(".")[0], None), "iterate")
