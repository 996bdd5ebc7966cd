"""
Scores many events, and writes the scores to a few large files, in place of a small one for each.

The items hand their rows to one writer, which holds them until it has enough. A row that is only in its memory would
be lost in a crash, although its item has succeeded. So the writer says that it buffers.
"""

import json
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy, iterate, resource

ROWS_IN_A_FILE = 1000


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows: list[dict[str, int]] = []
        self._lock = threading.Lock()  # Items use it at the same time.

    def add(self, row: dict[str, int]) -> None:
        with self._lock:
            self._rows.append(row)
            if len(self._rows) >= ROWS_IN_A_FILE:
                self.write()

    def write(self) -> None:
        # A new name each time, so that a retry overwrites nothing, and a rename, so that no file is half written.
        draft = self._folder / f"{uuid.uuid4()}.draft"
        draft.write_text("".join(json.dumps(row) + "\n" for row in self._rows))
        draft.rename(draft.with_suffix(".jsonl"))
        self._rows = []


# With buffered=True, an item's outcome counts only once the teardown has run. If that fails, or a kill skips it, the
# retry runs that try's items again.
@resource(buffered=True)
def writer(folder: str) -> Iterator[Writer]:
    yield (made := Writer(Path(folder)))
    made.write()


@task(task_concurrency=8, retries=2, do_xcom_push=False, item_policy=ItemPolicy(key="{event}"))
def score(event: int, output: Writer) -> None:
    output.add({"event": event, "score": event % 7})


@task
def total(folder: str) -> int:
    """After a retry a row may be there twice, so rows are told apart by their key."""
    rows = (json.loads(line) for file in Path(folder).glob("*.jsonl") for line in file.read_text().splitlines())
    return sum({row["event"]: row["score"] for row in rows}.values())


@dag(schedule=None)
def buffered_writer(folder: str = "/data/scores") -> None:
    iterate(score.partial(output=writer(folder)), event=range(2500)) >> total(folder)


buffered_writer()
