"""``airflow dag-processor``, which also notes what each parse produced, whether or not Airflow then stored it."""

import gc
import importlib
import json
import os
import time
from pathlib import Path
from typing import Any


def observe(notes: Path) -> None:
    from airflow.dag_processing.manager import DagFileProcessorManager as Manager

    handle, wait = Manager.handle_parsing_result, Manager._service_processor_sockets

    def handle_and_note(self: Any, file: Any, process: Any) -> None:
        handle(self, file, process)
        result = process.parsing_result
        note = {"file": file.rel_path.as_posix(), "started": process.start_time, "hashes": None, "errors": []}
        if result is not None:
            note["hashes"] = {dag.dag_id: dag.hash for dag in result.serialized_dags}
            note["errors"] = list((result.import_errors or {}).values())
        elif not process.had_callbacks:
            note["errors"] = ["the parsing process ended without a result"]
        with (notes / "parses").open("a") as parses:
            print(json.dumps(note), file=parses)

    def wait_unless_needed(self: Any, timeout: float) -> None:
        until = time.monotonic() + timeout
        wait(self, 0.05)
        while time.monotonic() < until and not self._processors and not (notes / "publishing").exists():
            wait(self, 0.05)

    Manager.handle_parsing_result = handle_and_note  # type: ignore[method-assign, assignment]
    Manager._service_processor_sockets = wait_unless_needed  # type: ignore[method-assign, assignment]


def main() -> None:
    gc.disable()  # Start-up makes millions of objects that all stay.
    from airflow.__main__ import main as airflow

    observe(Path(os.environ["STACK_NOTES"]))
    importlib.import_module("airflow.providers.standard.decorators.python")  # Or every parse would.
    gc.enable()
    airflow()


if __name__ == "__main__":
    main()
