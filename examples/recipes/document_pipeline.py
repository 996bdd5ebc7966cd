"""
Takes each document of a list through four steps: download it, split it, embed its paragraphs, and store them.

It uses the HTTP connections ``library`` and ``model``, and writes one JSON file for each document to a folder.

- To port a mapped task group, change its ``.expand(`` to ``.iterate(``. It becomes one task instance, and each of its
  tasks a step.
- A document is stored as soon as its own steps are done. Up to 50 are in flight, and a step's own
  ``task_concurrency`` bounds that step.
- ``download`` and ``split`` have ``do_xcom_push=False``, so a document's contents pass in memory.
- ``embed`` iterates over one document's paragraphs, which a task in a mapped group can't do. Its batches gather
  paragraphs from several documents, and ``store`` gets its own document's embeddings, in order.
- The ``retries`` of ``download`` are for each document. A failed document's record names the step that failed.
- A document with no paragraphs is skipped, so ``summarize`` has ``trigger_rule="none_failed"``.
- The group's options are in ``.override()``, because type checkers refuse them in ``@task_group(...)``. Both work.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk import dag, task, task_group

from taskiter_runner import ItemPolicy, XComIterable, iterate


@task
def documents() -> list[str]:
    return list(HttpHook("GET", "library").run("index.txt").text.splitlines())


@task(task_concurrency=8, retries=2, retry_delay=5, do_xcom_push=False)
def download(name: str) -> bytes:
    return bytes(HttpHook("GET", "library").run(quote(name)).content)


@task(do_xcom_push=False)
def split(content: bytes) -> list[str]:
    return [each for each in content.decode().split("\n\n") if each.strip()]


@task(task_concurrency=4, item_policy=ItemPolicy(batch_size=20, reuse_hooks=True))
def embed(text: list[str]) -> list[list[float]]:
    response = HttpHook("POST", "model").run("embeddings", json={"texts": text})
    return list(response.json()["embeddings"])


@task
def store(name: str, embeddings: Sequence[list[float]], folder: str) -> int:
    Path(folder, f"{quote(name, safe='')}.json").write_text(json.dumps(list(embeddings)))
    return len(embeddings)


@task_group
def index(name: str, folder: str) -> Any:
    content: Any = download(name)  # Airflow types a result as XComArg, whatever the function returns.
    return store(name, iterate(embed, text=split(content)), folder)


@task(trigger_rule="none_failed", multiple_outputs=False)
def summarize(counts: XComIterable[int]) -> dict[str, Any]:
    return {"paragraphs": sum(counts), "failed": {each.key: each.step for each in counts.records("failed")}}


@dag(schedule=None)
def document_pipeline(folder: str = "/data/embeddings") -> None:
    each = index.override(task_concurrency=50, item_policy=ItemPolicy(key="{name}", tolerated_failures=3))
    summarize(iterate(each.partial(folder=folder), name=documents()))


document_pipeline()
