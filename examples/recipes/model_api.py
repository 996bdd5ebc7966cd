"""
Gets an embedding for each row of a CSV file from a paid API, on behalf of several tenants, within all its limits.

The file has the columns ``tenant`` and ``text``, and each tenant an HTTP connection, ``model_TENANT``. It writes one
line of JSON for each text to a file beside the first.

- One limit counts the calls of all tenants. The other counts tokens, and each tenant has it to itself. So a tenant that
  has to wait holds no other up, and a batch has the texts of one tenant.
- The budget is a variable, so it can be changed while the task runs. 0 pauses the task.
- Someone else may be spending the same budget. If the API then answers 429, ``adaptive=True`` waits and tries again.
- If a tenant's key is revoked, ``stop_after`` ends its calls. The others finish, and the retry runs only its items.
"""

import csv
import json
from collections.abc import Iterator
from pathlib import Path

from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy, Limit, XComIterable, iterate_kwargs, source


@source
def rows_of(path: str) -> Iterator[dict[str, str]]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        yield from csv.DictReader(file)


def tokens(text: list[str]) -> int:
    """Use your model's tokenizer here. This API counts words."""
    return sum(len(each.split()) for each in text)


budget = Limit("{{ var.value.get('token_budget', '90,000 tokens per minute') }}", cost=tokens, per="{tenant}")
policy = ItemPolicy(
    batch_size=20, rate_limit=["3,000/min", budget], adaptive=True, stop_after=100, timeout=120, retries=3
)


@task(task_concurrency=8, retries=2, item_policy=policy)
def embed(tenant: list[str], text: list[str]) -> list[list[float]]:
    response = HttpHook("POST", f"model_{tenant[0]}").run("embeddings", json={"texts": text})
    return list(response.json()["embeddings"])


@task
def save(embeddings: XComIterable[list[float]], path: str) -> None:
    with Path(path).with_suffix(".embeddings.jsonl").open("w") as file:
        for index, embedding in embeddings.items():
            print(json.dumps({"row": index + 1, "embedding": embedding}), file=file)


@dag(schedule=None)
def model_api(path: str = "/data/texts.csv") -> None:
    save(iterate_kwargs(embed, rows_of(path)), path)


model_api()
