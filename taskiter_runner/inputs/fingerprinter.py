"""`Fingerprinter`, which knows Airflow's values too: references, Dags, and the lazy results of upstream tasks."""

from __future__ import annotations

from typing import Any

from airflow.sdk import DAG

from taskiter_runner.core.canonical_text import Outline
from taskiter_runner.core.fingerprint import PlainFingerprinter, name_of
from taskiter_runner.inputs.calls import GeneratorCall
from taskiter_runner.inputs.resources import Supply
from taskiter_runner.sdk.xcom_args import LAZY_SEQUENCES, Node, Reference, callables_under
from taskiter_runner.storage.results.sequence import StoredSequence


class Fingerprinter(PlainFingerprinter):
    lazy_types = (StoredSequence, *LAZY_SEQUENCES)

    def _other(self, value: Any) -> Outline | str:
        if isinstance(value, GeneratorCall):
            return Outline(ascii(value.of), [tuple(value.arguments)])
        if isinstance(value, Supply):
            return f"resource({value.digest()})"
        if isinstance(value, Reference):
            return self._references(value)
        if isinstance(value, DAG):
            return f"dag({value.dag_id!a})"
        if isinstance(value, Node):
            return f"node({value.node_id!a})"
        return super()._other(value)

    def _references(self, value: Reference) -> Outline:
        tasks = [(operator.task_id, key) for operator, key in value.iter_references()]
        maps = [] if self._counted == "ignored" else callables_under(value)
        if maps and self._counted == "item":  # They make the items, and are not the items.
            maps = [Fingerprinter("name", lenient=self._lenient, on_read=self._on_read).digest(maps)]
        return Outline(name_of(type(value)), [(tasks, getattr(value, "value", None), *maps)])
