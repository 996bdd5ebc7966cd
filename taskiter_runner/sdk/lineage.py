"""
The datasets that OpenLineage finds for each item, and their union, which is the task's lineage.

A dataset travels as ``[side, namespace, name, facets]``, in JSON's own types. Nothing here imports the provider unless
its listener is at work in this process.
"""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

log = logging.getLogger("taskiter")

MOST_DATASETS = 1000
MOST_FACET_BYTES = 50_000

_LISTENER = "airflow.providers.openlineage.plugins.listener"
_HOOK_COLLECTOR = "_taskiter_hook_lineage"


def is_on() -> bool:
    return _LISTENER in sys.modules and _is_enabled()


def hook_collector_of(operator: Any) -> Any:
    """Return the collector for one item's hooks. Airflow's own is one for the process."""
    from airflow.sdk.lineage import HookLineageCollector

    if _HOOK_COLLECTOR not in vars(operator):
        vars(operator).setdefault(_HOOK_COLLECTOR, HookLineageCollector())
    return vars(operator)[_HOOK_COLLECTOR]


def datasets_of(operator: Any, context: Any) -> list[list[Any]]:
    """Return the datasets of an item that has succeeded. As in Airflow, lineage never fails a task."""
    if not is_on():
        return []
    try:
        return _finder_for(operator.dag_id, operator.task_id).find(operator, context)
    except Exception as error:
        _warn_once(f"OpenLineage can't get the datasets of some items of {operator.task_id} ({type(error).__name__})")
        log.debug("The cause:", exc_info=True)
        return []


class Datasets:
    """The union of the items' datasets, within the limits. For one thread at a time."""

    def __init__(self) -> None:
        self._facets: dict[tuple[str, str, str], dict[str, Any]] = {}
        self._facet_bytes = 0

    def add(self, datasets: Iterable[list[Any]]) -> None:
        for side, namespace, name, facets in datasets:
            if (side, namespace, name) not in self._facets and len(self._facets) >= MOST_DATASETS:
                _warn_once(f"OpenLineage gets the first {MOST_DATASETS:,} datasets of the items, and no more")
                continue
            known = self._facets.setdefault((side, namespace, name), {})
            for key in facets.keys() - known.keys():
                if self._facet_bytes + (size := len(json.dumps(facets[key]))) <= MOST_FACET_BYTES:
                    known[key] = facets[key]
                    self._facet_bytes += size

    def to_stored(self) -> list[list[Any]]:
        return [[*identity, self._facets[identity]] for identity in sorted(self._facets)]

    def as_lineage(self) -> Any:
        from airflow.providers.openlineage.extractors import OperatorLineage
        from openlineage.client.event_v2 import Dataset

        sides: dict[str, list[Any]] = {"inputs": [], "outputs": []}
        for side, namespace, name, facets in self.to_stored():
            sides[side].append(Dataset(namespace=namespace, name=name, facets=facets))
        return OperatorLineage(inputs=sides["inputs"], outputs=sides["outputs"])


class _Finder:
    """Asks the provider about one task's items, as its listener would about mapped instances. For any thread."""

    def __init__(self) -> None:
        from airflow.providers.openlineage.extractors import ExtractorManager

        class ItemExtractors(ExtractorManager):
            def get_hook_lineage(self, task_instance: Any = None, task_instance_state: Any = None) -> Any:
                return _hook_lineage(task_instance.task)

        self._extractors = ItemExtractors()  # type: ignore[no-untyped-call,unused-ignore]
        self._controls: Any = None
        self._described: set[tuple[str, str, str]] = set()

    def find(self, operator: Any, context: Any) -> list[list[Any]]:
        from airflow.utils.state import TaskInstanceState

        has_own = operator.inlets or operator.outlets or context["outlet_events"] or _HOOK_COLLECTOR in vars(operator)
        if not (has_own or self._extractors.get_extractor_class(operator)):
            return []
        controls = self._controls = self._controls or _controls_for(operator)
        if not (controls.emit and controls.extract_operator_metadata):
            return []
        found = self._extractors.extract_metadata(
            context["dag_run"], operator, TaskInstanceState.SUCCESS, context["ti"], controls
        )
        return [self._entry(side, dataset) for side in ("inputs", "outputs") for dataset in getattr(found, side)]

    def _entry(self, side: str, dataset: Any) -> list[Any]:
        """A table's schema would be most of every row, so only the first item of a process to meet it has it."""
        from openlineage.client.serde import Serde

        identity = (side, str(dataset.namespace), str(dataset.name))
        if identity in self._described or len(self._described) >= MOST_DATASETS:
            return [*identity, {}]
        self._described.add(identity)
        return [*identity, json.loads(Serde.to_json(dataset)).get("facets") or {}]


@cache
def _finder_for(dag_id: str, task_id: str) -> _Finder:
    return _Finder()


def _controls_for(operator: Any) -> Any:
    from airflow.providers.openlineage.utils.emission_policy import resolve_task_emission_policy

    return resolve_task_emission_policy(operator=operator, dag_id=operator.dag_id, task_id=operator.task_id)


def _hook_lineage(operator: Any) -> Any:
    from airflow.providers.common.compat.openlineage.utils.utils import translate_airflow_asset
    from airflow.providers.openlineage.extractors import OperatorLineage

    if (collector := vars(operator).get(_HOOK_COLLECTOR)) is None:
        return None
    collected = collector.collected_assets
    inputs, outputs = (
        [dataset for each in side if (dataset := translate_airflow_asset(each.asset, each.context)) is not None]
        for side in (collected.inputs, collected.outputs)
    )
    return OperatorLineage(inputs=inputs, outputs=outputs) if inputs or outputs else None


@cache
def _is_enabled() -> bool:
    from airflow.providers.openlineage import conf

    return not conf.is_disabled()


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
