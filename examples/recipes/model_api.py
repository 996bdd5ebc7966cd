"""
Gets an embedding for each line of a text file from a model API, in batches, within a budget of tokens.

It uses the HTTP connection ``model``, and writes one line of JSON for each text to a file beside the first.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy, XComIterable, iterate, source


@source
def lines_of(path: str) -> Iterator[str]:
    with open(path, encoding="utf-8") as file:
        yield from (line.strip() for line in file)


def tokens(text: list[str]) -> int:
    """Use your model's tokenizer here. This API counts words."""
    return sum(len(each.split()) for each in text)


policy = ItemPolicy(
    batch_size=20,
    rate_limit="{{ params.budget }}",
    cost=tokens,
    adaptive=True,
    timeout=120,
    retries=3,
    reuse_hooks=True,
)


@task(task_concurrency=4, retries=2, item_policy=policy)
def embed(text: list[str]) -> list[list[float]]:
    response = HttpHook("POST", "model").run("embeddings", json={"texts": text})
    return list(response.json()["embeddings"])


@task
def save(embeddings: XComIterable[list[float]], path: str) -> None:
    with Path(path).with_suffix(".embeddings.jsonl").open("w") as file:
        for index, embedding in embeddings.items():
            print(json.dumps({"line": index + 1, "embedding": embedding}), file=file)


@dag(params={"budget": "90,000 tokens per minute"})
def model_api(path: str = "/data/texts.txt") -> None:
    save(iterate(embed, text=lines_of(path)), path)


model_api()
