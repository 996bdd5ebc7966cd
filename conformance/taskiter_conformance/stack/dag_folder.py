"""
Publishing Dag files, so that a changed Dag never runs as its previous version.

Airflow may parse a file and put off storing the result, so neither a parse time nor the stored source says that a
change has arrived. Only the stored hash does. That hash is noted before writing; a parse that began after the write
tells which hashes have to change; and the file is parsed again until they have.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import PurePosixPath
from typing import Any

from taskiter_conformance.stack.notes import Notes
from taskiter_conformance.stack.processes import Processes, StackError

_STORED = """
    SELECT dag.dag_id, dag.relative_fileloc, serialized_dag.dag_hash, dag.is_stale FROM dag
    JOIN dag_version ON dag_version.dag_id = dag.dag_id
    JOIN serialized_dag ON serialized_dag.dag_version_id = dag_version.id
    ORDER BY dag_version.version_number
"""
_ASK = "INSERT INTO dag_priority_parsing_request (id, bundle_name, relative_fileloc) VALUES (:id, 'dags-folder', :file)"


class DagImportError(StackError):
    """Published files failed to import. The other files are published."""

    def __init__(self, errors: dict[str, str]) -> None:
        super().__init__("\n".join(f"{file}: {error}" for file, error in errors.items()))
        self.errors = errors


class DagFolder:
    """The stack's Dag folder. One thread at a time may publish."""

    def __init__(
        self,
        processes: Processes,
        sql: Callable[..., list[Any]],
        dag_processor: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.path = processes.home / "dags"
        self.path.mkdir()
        self.files: dict[str, str] = {}
        self._processes = processes
        self._sql = sql
        self._dag_processor = dag_processor
        self._parses = Notes(processes.home / "notes" / "parses")
        self._dag_ids: dict[str, list[str]] = {}
        self._errors: dict[str, str] = {}
        self._unsettled: set[str] = set()

    def publish(self, files: Mapping[str, str], timeout: float) -> dict[str, list[str]]:
        for name in files:
            if not (self.path / name).resolve().is_relative_to(self.path) or str(PurePosixPath(name)) != name:
                raise ValueError(f"{name!r} is not a plain path inside the Dag folder, such as 'etl/load.py'")
        changed = {name for name in {*files, *self.files} if files.get(name) != self.files.get(name)}
        self._unsettled |= self._affected_by(changed, files)
        before = {dag_id: dag_hash for dag_id, _, dag_hash, _ in self._sql(_STORED)}
        for name in changed:
            self._write(name, files.get(name))
        self.files = dict(files)
        if self._unsettled:
            with self._dag_processor():
                self._settle(before, timeout)
        if self._errors:
            raise DagImportError(dict(self._errors))
        return dict(self._dag_ids)

    def _affected_by(self, changed: set[str], files: Mapping[str, str]) -> set[str]:
        """Return the Dag files, past and present, that the changed files can alter."""
        parsed = {name for name, text in [*files.items(), *self.files.items()] if _is_parsed(name, text)}
        if any(name not in parsed or self._dag_ids.get(name) == [] for name in changed):
            return parsed  # Any Dag may import a helper, or read a data file.
        affected, newest = set(changed), changed
        while newest:
            stems = {PurePosixPath(name).stem for name in newest}
            newest = {name for name, text in files.items() if any(stem in text for stem in stems)} - affected
            affected |= newest
        return affected & parsed

    def _write(self, name: str, text: str | None) -> None:
        target = self.path / name
        if text is None:
            target.unlink()
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        # Python would take cached bytecode for an edit of the same size and second. A file here keeps the cache out.
        (target.parent / "__pycache__").touch()
        draft = self._processes.home / "draft"
        draft.write_text(text)
        draft.replace(target)

    def _settle(self, before: dict[str, str], timeout: float) -> None:
        written, seen = time.monotonic(), len(self._parses.read())
        for name in self._unsettled:
            self._errors.pop(name, None)
            self._dag_ids.pop(name, None)
            self._ask_to_parse(name)
        awaited = {name for name in self._unsettled if _is_parsed(name, self.files.get(name, ""))}

        def settled() -> bool:
            nonlocal seen
            parses = self._parses.read()[seen:]
            seen += len(parses)
            stored = {dag_id: (file, dag_hash) for dag_id, file, dag_hash, stale in self._sql(_STORED) if not stale}
            for parse in parses:
                if parse["file"] not in awaited:
                    continue
                if parse["started"] > written and self._has_arrived(parse, before, stored):
                    awaited.remove(parse["file"])
                else:
                    self._ask_to_parse(parse["file"])
            left = (dag_id for dag_id, (file, _) in stored.items() if dag_id not in self._dag_ids.get(file, ()))
            return not awaited and not any(stored[dag_id][0] not in self._errors for dag_id in left)

        self._processes.wait_until(settled, f"the Dag processor to store {sorted(self._unsettled)}", timeout)
        self._unsettled.clear()

    def _has_arrived(self, parse: dict[str, Any], before: dict[str, str], stored: dict[str, tuple[str, str]]) -> bool:
        name, hashes = parse["file"], parse["hashes"]
        errors = parse["errors"] or [
            error for (error,) in self._sql("SELECT stacktrace FROM import_error WHERE filename = :file", file=name)
        ]
        if errors:
            self._errors[name] = "\n".join(errors)
            return True
        if hashes is None:  # That process only ran callbacks.
            return False
        for dag_id, parsed in hashes.items():
            if dag_id not in stored or stored[dag_id][1] == before.get(dag_id) != parsed:
                return False
        self._dag_ids[name] = list(hashes)
        return True

    def _ask_to_parse(self, name: str) -> None:
        self._sql(_ASK, id=uuid.uuid4().hex, file=name)


def _is_parsed(name: str, text: str) -> bool:
    """Say whether the Dag processor takes this for a Dag file."""
    text = text.lower()
    return name.endswith(".py") and "airflow" in text and ("dag" in text or "asset" in text)
