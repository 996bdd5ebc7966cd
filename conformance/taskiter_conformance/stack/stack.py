"""`Stack`: a throwaway Airflow on which Dag runs can be started."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from taskiter_conformance.stack.deployment import Deployment
from taskiter_conformance.stack.run import Run


class Stack(Deployment):
    def trigger(self, dag_id: str, conf: Mapping[str, Any] | None = None, *, held: bool = False, **body: Any) -> Run:
        """
        Start a run. ``body`` adds to the REST request, for instance ``logical_date``.

        ``held`` pauses the Dag, so that the scheduler leaves its runs to `Run.execute`; without, it is unpaused.
        """
        self.sql("UPDATE dag SET is_paused = :held WHERE dag_id = :dag_id", held=held, dag_id=dag_id)
        body = {"dag_run_id": f"run_{secrets.token_hex(5)}", "logical_date": None, "conf": conf or {}, **body}
        return Run(self, dag_id, self.api("POST", f"/dags/{dag_id}/dagRuns", json=body)["dag_run_id"])
