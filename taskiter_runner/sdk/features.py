"""What the rows of the patch table are for, and which of it works. A row that doesn't fit costs only its feature."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from functools import partial

from taskiter_runner import options

SUPPORTED_VERSIONS = ("3.3", "3.4")

is_installed = False
has_stepped_aside = False
"""Once true, every wrapper calls straight through to Airflow's own code."""


class Feature:
    """
    :param loss: What a user must do without, as a sentence with no full stop.
    :param is_refused: Whether a task that uses it fails once it is lost. If not, the task does as well without it.
    """

    def __init__(self, loss: str, *, is_refused: bool) -> None:
        self.loss = loss
        self.is_refused = is_refused
        self.misfit: str | None = None
        """Which of its rows was first found not to fit, why, and the way out."""
        self.unchecked: dict[str, Callable[[], None]] = {}
        """By the name of each row whose module has yet to be imported, a function that imports it."""


_refused = partial(Feature, is_refused=True)
_done_without = partial(Feature, is_refused=False)

# Once a feature is lost, all its wrappers call straight through, since half of one could be worse than none.
ITERATION = _refused(".iterate() is unavailable")

ASSET_EVENTS = _refused("Items can't emit asset events")
ASYNC_SEQUENCES = _refused("A mapped upstream's values have no aget(), async for or chunk_size")
CALLBACKS = _refused("Iterated tasks can't have callbacks")
CLASSIC_OPERATORS = _refused("Only decorated functions can iterate, and no operator's partial()")
DAG_TEST = _refused("Iterated tasks can't run under dag.test()")
EXPANDING = _refused(".expand() can't take an iterated task's result")
GROUPS = _refused("Task groups can't iterate")
INCREMENTAL = _refused("Tasks can't be incremental")
ITERATE_KWARGS = _refused(".iterate_kwargs() is unavailable")
LATE_WIPE = _refused("Iterated tasks can't run with both clear_on_success and a worker's state_store_backend")
MAPPED_VALUES = _refused("Iterated tasks can't take a mapped task's values, or be in a mapped task group or a loop")
PASSING_ON = _refused("A task can't return a result or a record that it was given")
PODS = _refused("Kubernetes pod operators can't iterate")
PROCESSES = _refused('run_in="process" is unavailable')
SPREADING = _refused(".spread() is unavailable")
STREAM = _refused(".stream(), the other name of .iterate(), is unavailable")
TEARDOWNS = _refused("Setup tasks can't iterate")
TEMPLATED_CONCURRENCY = _refused("A task decorator's task_concurrency can't be a template")
UNIT_TESTS = _refused("taskiter_runner.testing.run_task() is unavailable")
VIRTUALENVS = _refused("Virtualenv and external-Python operators can't iterate")
XCOM_BACKENDS = _refused("Iterated tasks can't use a custom XCom backend")

CHANNEL_FOR_ALL = _done_without("[taskiter] channel = all has no effect")
CONCURRENT_SUPERVISOR = _done_without("The supervisor serves an iterated task's requests one at a time")
DAG_DEPENDENCIES = _done_without("The dependency graph omits the Dags that iterated tasks trigger or wait for")
HOOKS = _done_without("Items don't reuse what their hooks build")
LINEAGE = _done_without("OpenLineage doesn't get the items' datasets")
LONG_CLEAN_UP = _done_without("Part of the checkpoint of very large results may be left to expire")
NAMES = _done_without("The UI may show this package as an operator's module, and a policy can't rename items' loggers")
PAGED_COPIES = _done_without("A result that a task passes on with axcom_push() is stored as one XCom")
POLICIES = _done_without("Cluster policies can't test an iterated task's class, or read a spread task's partial_kwargs")
QUICK_OPERATORS = _done_without("Airflow builds each item's operator whole, which is slower")
QUICK_RENDERING = _done_without("Airflow renders every templated field of each item, which is slower")
QUICK_START = _done_without("A short task may take a full garbage collection longer")
SHARED_LOOKUPS = _done_without("Items don't share connection and variable lookups")
SHARED_MASKING = _done_without("Each item asks the supervisor to mask its secrets")
SINGLE_READS = _done_without("A mapped task instance may fetch more of its upstream's values than it needs")


_BY_OPERATOR = {"_BasePythonVirtualenvOperator": VIRTUALENVS, "KubernetesPodOperator": PODS}


def needed_by(operator_class: type) -> list[Feature]:
    return [_BY_OPERATOR[base.__name__] for base in operator_class.__mro__ if base.__name__ in _BY_OPERATOR]


def airflow_version(parts: int = 2) -> str:
    """Return the first parts of Airflow's version, such as ``3.3``."""
    return ".".join(re.findall(r"\d+", importlib.import_module("airflow").__version__)[:parts])


def known_obstacle(feature: Feature) -> str | None:
    """Say why a feature would not work, as far as the modules imported so far show."""
    if has_stepped_aside:
        return "this Airflow has .iterate() of its own, so airflow-taskiter has stepped aside"
    if (version := airflow_version()) not in SUPPORTED_VERSIONS:
        return f"airflow-taskiter needs Airflow {' or '.join(SUPPORTED_VERSIONS)}, and this is {version}"
    if not is_installed:
        return f"{options.enabled} is False" if not options.enabled() else "Airflow did not load its entry point"
    return feature.misfit


def works(feature: Feature) -> bool:
    """Say whether all its rows fit. The first call imports their modules, as only that shows; later ones are cheap."""
    for check in list(feature.unchecked.values()):
        check()
    return feature.misfit is None


def require(*wanted: Feature) -> None:
    """Raise unless these work; with no argument, unless iteration does."""
    for feature in wanted or (ITERATION,):
        if known_obstacle(feature) or not works(feature):
            raise RuntimeError(f"{feature.loss}: {known_obstacle(feature)}")
