"""What the rows of the patch table are for, and which of it works. A row that doesn't fit costs only its feature."""

from __future__ import annotations

import importlib
import re

from taskiter_runner import options

SUPPORTED_VERSIONS = ("3.3", "3.4")

is_installed = False
has_stepped_aside = False
"""Once true, every wrapper calls straight through to Airflow's own code."""


class Feature:
    """:param loss: What a user must do without, as a sentence with no full stop."""

    def __init__(self, loss: str) -> None:
        self.loss = loss
        self.misfit: str | None = None
        """Which of its rows was first found not to fit, why, and the way out."""


# Refused, with the cause, where a Dag asks for one that is lost.
ITERATION = Feature(".iterate() is unavailable")
SPREADING = Feature(".spread() is unavailable")
DAG_TEST = Feature("Iterated tasks can't run under dag.test()")
PODS = Feature("Kubernetes pod operators can't iterate")
PROCESSES = Feature('run_in="process" is unavailable')
UNIT_TESTS = Feature("taskiter_runner.testing.run_task() is unavailable")
VIRTUALENVS = Feature("Virtualenv and external-Python operators can't iterate")

# Done without. Their wrappers then all call straight through, since half of one could be worse than none.
CHANNEL_FOR_ALL = Feature("[taskiter] channel = all has no effect")
CONCURRENT_SUPERVISOR = Feature("The supervisor serves an iterated task's requests one at a time")
DAG_DEPENDENCIES = Feature("The dependency graph omits the Dags that iterated tasks trigger or wait for")
GROUP_ADVICE = Feature("A task group's .iterate() doesn't say what to write instead")
HOOKS = Feature("Items don't reuse what their hooks build")
LINEAGE = Feature("OpenLineage doesn't get the items' datasets")
POLICIES = Feature("Cluster policies can't test an iterated task's class, or read a spread task's partial_kwargs")
QUICK_START = Feature("A short task may take a full garbage collection longer")
SHARED_LOOKUPS = Feature("Items don't share connection and variable lookups")
SHARED_MASKING = Feature("Each item asks the supervisor to mask its secrets")
TEARDOWNS = Feature("A teardown that takes records() doesn't run once its iterated setup has failed")


_BY_OPERATOR = {"_BasePythonVirtualenvOperator": VIRTUALENVS, "KubernetesPodOperator": PODS}


def needed_by(operator_class: type) -> list[Feature]:
    return [_BY_OPERATOR[base.__name__] for base in operator_class.__mro__ if base.__name__ in _BY_OPERATOR]


def airflow_version(parts: int = 2) -> str:
    """Return the first parts of Airflow's version, such as ``3.3``."""
    return ".".join(re.findall(r"\d+", importlib.import_module("airflow").__version__)[:parts])


def obstacle(feature: Feature = ITERATION) -> str | None:
    """Say why a feature would not work, as far as the modules imported so far show."""
    if has_stepped_aside:
        return "this Airflow has .iterate() of its own, so airflow-taskiter has stepped aside"
    if (version := airflow_version()) not in SUPPORTED_VERSIONS:
        return f"airflow-taskiter needs Airflow {' or '.join(SUPPORTED_VERSIONS)}, and this is {version}"
    if not is_installed:
        return f"{options.enabled} is False" if not options.enabled() else "Airflow did not load its entry point"
    return feature.misfit


def require(feature: Feature = ITERATION) -> None:
    """Raise if there is an `obstacle`."""
    if cause := obstacle(feature):
        raise RuntimeError(f"{feature.loss}: {cause}")
