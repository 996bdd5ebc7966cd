"""``taskiter doctor``: whether iteration would work in this environment. It needs no database and no server."""

from __future__ import annotations

import argparse
import importlib
import platform
from collections.abc import Iterable
from importlib import metadata

from taskiter_runner import options
from taskiter_runner.patches import install
from taskiter_runner.patches.patch import Patch
from taskiter_runner.patches.table import PATCHES
from taskiter_runner.sdk import features
from taskiter_runner.sdk.features import ITERATION

_PACKAGES = ("airflow-taskiter", "apache-airflow-core", "apache-airflow-task-sdk", "msgspec", "structlog", "wrapt")
_WHEN_IT_FITS = {
    "wrap": "applied",
    "add": "applied",
    "use": "fits; Airflow is not changed",
    "change": "fits; changes Airflow in a process that needs it",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if iteration would not work. A patch that only some tasks need is reported, with 0."


def run(arguments: argparse.Namespace) -> int:
    _section("Versions", [("Python", platform.python_version()), *((name, _version(name)) for name in _PACKAGES)])
    problems: list[str] = []
    try:
        importlib.import_module("airflow")  # Its entry point installs the patches, as in a worker.
        _section("Patches", _patches(problems))
        print(_count(), end="\n\n")
        _section("Options", _options(problems))
        _section("Backends", _backends(problems))
        if obstacle := features.known_obstacle(ITERATION):
            problems.insert(0, obstacle)
        elif limits := _limits():
            print("Limits", *(f"  {limit}" for limit in limits), "", sep="\n")
    except Exception as error:
        problems.append(f"{type(error).__name__}: {error}")
    if not problems:
        print(f"Iteration works in this environment{', within those limits' if _limits() else ''}.")
        return 0
    print("Iteration would not work:", *(f"  {problem}" for problem in dict.fromkeys(problems)), sep="\n")
    return 1


def _section(title: str, rows: Iterable[tuple[str, str]]) -> None:
    rows = list(rows)
    width = max((len(name) for name, _ in rows), default=0)
    print(title, *(f"  {name:{width}}  {value}" for name, value in rows), "", sep="\n")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _patches(problems: list[str]) -> Iterable[tuple[str, str]]:
    for patch in PATCHES:
        if patch.name not in install.states:
            if patch.versions and not patch.is_for_this_airflow:
                yield patch.name, f"only for Airflow {', '.join(patch.versions)}"
            else:
                yield patch.name, "off"
            continue
        try:
            yield patch.name, _state_once_loaded(patch)
        except Exception as error:
            if patch.needed_for is ITERATION:
                problems.append(f"{type(error).__name__}: {error}")
            else:
                install.note_misfit(patch, f"{type(error).__name__}: {error}")
            yield patch.name, "can't be loaded"


def _state_once_loaded(patch: Patch) -> str:
    try:
        importlib.import_module(patch.module)  # Which applies the patch.
    except ModuleNotFoundError as error:
        if patch.is_for_a_provider and f"{patch.module}.".startswith(f"{error.name}."):
            return "not needed, as that provider is not installed"
        raise
    if (state := install.states[patch.name]) != install.APPLIED:
        return state
    importlib.import_module(patch.ours.partition(":")[0])  # A worker would, at the first call.
    return _WHEN_IT_FITS[patch.kind]


def _count() -> str:
    needs = [patch.needed_for for patch in PATCHES if patch.is_for_this_airflow]
    of_all, refused = needs.count(ITERATION), sum(feature.is_refused for feature in needs)
    return (
        f"Of the {len(needs)} patches for this Airflow, {of_all} are needed by every iterated task, "
        f"{refused - of_all} only by tasks that use one feature, and {len(needs) - refused} by none."
    )


def _limits() -> list[str]:
    needs = dict.fromkeys(patch.needed_for for patch in PATCHES)
    return [f"{feature.loss}: {cause}" for feature in needs if (cause := features.known_obstacle(feature))]


def _options(problems: list[str]) -> Iterable[tuple[str, str]]:
    for option in options.ALL:
        try:
            yield str(option), str(option())
        except ValueError as error:
            problems.append(str(error))
            yield str(option), "invalid"


def _backends(problems: list[str]) -> Iterable[tuple[str, str]]:
    from airflow.configuration import conf

    backend = conf.get("core", "xcom_backend")
    try:
        importlib.import_module("airflow.sdk.execution_time.xcom")  # Which loads the backend.
    except Exception as error:
        problems.append(f"[core] xcom_backend {backend} can't be loaded: {error}")
    yield "[core] xcom_backend", str(backend)
    for section, key in (("workers", "state_store_backend"), ("state_store", "clear_on_success")):
        yield f"[{section}] {key}", conf.get(section, key, fallback="") or "none"
