"""Applies the patch table as the SDK's modules are imported, and remembers how each patch fared."""

from __future__ import annotations

import importlib
import logging
import sys
from functools import partial
from types import ModuleType

import wrapt

from taskiter_runner import options
from taskiter_runner.patches.patch import Patch
from taskiter_runner.patches.table import PATCHES

SUPPORTED_VERSIONS = ("3.3", "3.4")
WAITING = "waiting for its module"
APPLIED = "applied"

log = logging.getLogger("taskiter")

states: dict[str, str] = {}
"""By patch name: `WAITING`, `APPLIED`, or why the patch does not fit."""


def airflow_version() -> str:
    """Return Airflow's major and minor version, such as ``3.3``."""
    return ".".join(importlib.import_module("airflow").__version__.split(".")[:2])


def install() -> None:
    """Register every patch, once. Imports nothing from the SDK."""
    if states or not options.enabled():
        return
    version = airflow_version()
    if version not in SUPPORTED_VERSIONS:
        return
    for patch in PATCHES:
        if not patch.versions or version in patch.versions:
            states[patch.name] = WAITING
            wrapt.register_post_import_hook(partial(_apply, patch), patch.module)


def _apply(patch: Patch, module: ModuleType) -> None:
    try:
        patch.check(module)
        patch.apply(module)
    except Exception as error:  # Anything raised here would break the import of the SDK's module.
        states[patch.name] = str(error)
        print(f"airflow-taskiter: the patch {patch.name} does not fit: {error}", file=sys.stderr)
    else:
        states[patch.name] = APPLIED
