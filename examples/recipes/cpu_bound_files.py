"""
Counts the HTTP statuses in a folder of compressed access logs, with one worker process for each CPU.

- Threads would take turns at Python code. ``run_in="process"`` uses every CPU, and a file that crashes or hangs the
  parser fails alone.
- The function does not use ``modified``. It is in the item so that a retry reads a changed file again.
- Airflow takes a ``dict`` annotation for ``multiple_outputs=True``, which would store every status as an XCom.
"""

import gzip
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy, XComIterable, iterate_kwargs, source

STATUS = re.compile(rb'" (\d{3}) ')


@source
def logs_in(folder: str) -> Iterator[dict[str, Any]]:
    for path in sorted(Path(folder).glob("*.log.gz")):
        yield {"path": str(path), "modified": path.stat().st_mtime}


policy = ItemPolicy(run_in="process", key="{path}", timeout=600, tolerated_failures=3)


@task(retries=1, multiple_outputs=False, item_policy=policy)
def count_statuses(path: str, modified: float) -> dict[str, int]:
    with gzip.open(path) as lines:
        return dict(Counter(match[1].decode() for line in lines if (match := STATUS.search(line))))


@task(multiple_outputs=False)
def add_up(counts: XComIterable[dict[str, int]]) -> dict[str, Any]:
    total = Counter[str]()
    for count in counts:
        total.update(count)
    return {"statuses": dict(total), "broken": [each.key for each in counts.records("failed")]}


@dag(schedule=None)
def cpu_bound_files(folder: str = "/data/logs") -> None:
    add_up(iterate_kwargs(count_statuses, logs_in(folder)))


cpu_bound_files()
