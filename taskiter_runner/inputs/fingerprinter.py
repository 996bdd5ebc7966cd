"""`Fingerprinter`, which knows Airflow's values too: references, Dags, and the lazy results of upstream tasks."""

from __future__ import annotations

from typing import Any

from airflow.sdk import DAG, XComArg

from taskiter_runner.core.fingerprint import PlainFingerprinter, name_of
from taskiter_runner.core.outlines import Outline
from taskiter_runner.inputs.calls import GeneratorCall
from taskiter_runner.inputs.resources import Supply
from taskiter_runner.sdk.xcom_args import LAZY_SEQUENCES, Node, Reference
from taskiter_runner.storage.results.sequence import StoredSequence


class Fingerprinter(PlainFingerprinter):
    lazy_types = (StoredSequence, *LAZY_SEQUENCES)

    def _other(self, value: Any) -> Outline | str:
        if isinstance(value, GeneratorCall):
            return Outline(ascii(value.of), [tuple(value.arguments)])
        if isinstance(value, Supply):
            return f"resource({value.digest()})"
        if isinstance(value, XComArg):
            return f"reference({value!r})" if self._callables != "ignored" else self._references(value)
        if isinstance(value, Reference):
            return self._references(value)
        if isinstance(value, DAG):
            return f"dag({value.dag_id!a})"
        if isinstance(value, Node):
            return f"node({value.node_id!a})"
        return super()._other(value)

    def _references(self, value: Reference) -> Outline:
        tasks = [(operator.task_id, key) for operator, key in value.iter_references()]
        return Outline(name_of(type(value)), [(tasks, getattr(value, "value", None))])
