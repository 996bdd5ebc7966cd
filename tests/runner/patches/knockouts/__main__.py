"""
Takes rows of the patch table away, tries the probes without them, and writes what they did as JSON.

Airflow is imported once, unpatched. For each case a fork imports the package anew, and installs it with a table in
which those rows' targets have other names than Airflow's. The package's own code gets the same wrong names, so it can
no more reach the originals than if a release had renamed them.

Its argument is a folder with ``cases.json``: by name, the rows to take away and whether to try every probe.
"""

import dataclasses
import gc
import importlib.util
import json
import multiprocessing
import os
import pkgutil
import re
import sys
import traceback
from pathlib import Path
from types import CodeType
from typing import ClassVar

os.environ.update(AIRFLOW__TASKITER__ENABLED="False", AIRFLOW__LOGGING__LOGGING_LEVEL="CRITICAL")

import worker
from airflow.sdk import serde

from taskiter_runner.patches.table import PATCHES

SUFFIX = "_as_was"
PACKAGES = ("taskiter_runner", "taskiter_comms", "taskiter_supervisor")


def renamed(value, names):
    """Return compiled code, or a constant in it, with these names changed wherever they stand alone."""
    if isinstance(value, CodeType):
        parts = ("co_names", "co_varnames", "co_cellvars", "co_freevars", "co_consts")
        return value.replace(**{part: renamed(getattr(value, part), names) for part in parts})
    if type(value) in (tuple, frozenset):
        return type(value)(renamed(each, names) for each in value)
    return value + SUFFIX if type(value) is str and value in names else value


class Renaming:
    """Finds and loads the package's modules, from what `warm_up` has compiled."""

    modules: ClassVar = {}

    def __init__(self, names):
        self._names = names

    def find_spec(self, module, path, target=None):
        if module in self.modules:
            return importlib.util.spec_from_file_location(module, self.modules[module][0], loader=self)

    def is_package(self, module):
        return self.modules[module][0].endswith("__init__.py")

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        _, source, code = self.modules[module.__name__]
        is_of_the_table = module.__name__.endswith("_rows")
        names = [] if is_of_the_table else [name for name in self._names if name in source]
        exec(renamed(code, names) if names else code, vars(module))


def missing(row):
    owner, _, method = row.target.rpartition(".")
    return dataclasses.replace(row, target=f"{owner}{SUFFIX}.{method}" if row.kind == "add" else row.target + SUFFIX)


def install_without(row_names):
    """Return the features of those rows."""
    used = [row.target for row in PATCHES if row.name in row_names and row.kind in ("use", "change")]
    sys.meta_path.insert(0, Renaming({re.split("[:.]", target)[-1] for target in used} - {"__init__"}))
    from taskiter_runner.patches import install

    install.PATCHES = [missing(row) if row.name in row_names else row for row in install.PATCHES]
    os.environ["AIRFLOW__TASKITER__ENABLED"] = "True"
    install.install()
    return {row.needed_for for row in install.PATCHES if row.name in row_names}


def try_without(row_names, tries_all, report):
    lost = install_without(row_names)
    import probes

    outcomes = {}
    for probe in probes.ALL:
        if tries_all or not probe.features or lost.intersection(probe.features):
            features = [feature.loss for feature in probe.features]
            outcome = outcomes[probe.name] = {"features": features, "airflows_words": probe.airflows_words}
            try:
                probe.run()
            except Exception as error:
                is_wrong = isinstance(error, AssertionError)
                outcome.update(error=str(error), is_wrong=is_wrong, traceback=traceback.format_exc())
    misfits = {feature.loss: feature.misfit for feature in lost}
    report.write_text(json.dumps({"misfits": misfits, "probes": outcomes, "xcoms": worker.XCOMS}))


def warm_up():
    """Import all that the package and the probes import, and then forget the package."""
    for row in PATCHES:
        if row.is_for_this_airflow:
            importlib.import_module(row.module)
    for package in PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            if not module.name.startswith(("taskiter_runner.cli", "taskiter_runner.ui")):
                importlib.import_module(module.name)
    worker.warm_up()
    for name, module in list(sys.modules.items()):
        if name.startswith(PACKAGES):
            Renaming.modules[name] = (
                module.__file__,
                Path(module.__file__).read_text(),
                module.__loader__.get_code(name),
            )
    for table in (sys.modules, serde._serializers):
        for name in [name for name in table if name.startswith(PACKAGES)]:
            del table[name]


def main(folder):
    gc.disable()  # A collection in a fork would copy most of its pages.
    warm_up()

    def start(name, row_names, tries_all):
        arguments = row_names, tries_all, folder / f"{name}.json"
        (process := multiprocessing.get_context("fork").Process(target=try_without, args=arguments)).start()
        return process

    start("nothing", [], True).join()
    worker.XCOMS.update(json.loads((folder / "nothing.json").read_text())["xcoms"])  # As stored before an upgrade.
    running = []
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        if len(running) == 2:
            running.pop(0).join()
        running.append(start(name, *case))
    for process in running:
        process.join()


main(Path(sys.argv[1]))
