"""
Each night, index the documents that have changed, for many tenants, under a paid API's limits.

The bucket and the search index are folders. For comparison, ``expanded`` only downloads, with ``.expand()``.
"""

# mypy: ignore-errors
import asyncio
import json
from pathlib import Path
from urllib.request import Request, urlopen

from airflow.sdk import DAG, Variable, task, task_group

from taskiter_runner import ItemPolicy, Limit, records, source


@source
def documents(bucket):
    for file in sorted(Path(bucket).glob("*/*.txt")):
        found = file.stat()
        yield {"path": str(file), "etag": f"{found.st_mtime_ns}-{found.st_size}", "tenant": file.parent.name}


@task(task_concurrency=32, do_xcom_push=False)  # The bytes stay in memory.
async def download(doc):
    return await asyncio.to_thread(Path(doc["path"]).read_bytes)


@task(do_xcom_push=False, item_policy=ItemPolicy(run_in="process"))
def split(content):
    return content.decode().split("\n\n")


def tokens(chunk):  # It gets what the call gets, so chunk is a list.
    return sum(len(each.split()) for each in chunk)


@task(
    item_policy=ItemPolicy(
        batch_size=100,
        retries=3,
        stop_after=20,
        rate_limit=["3,000/min", Limit("{{ var.value.token_budget }}", cost=tokens, per="{tenant}")],
    )
)
def embed(chunk, tenant):  # Batches gather across one tenant's documents.
    request = Request(f"{Variable.get('model_api')}/{tenant}/embeddings", json.dumps({"texts": chunk}).encode())
    with urlopen(request, timeout=60) as response:
        return json.load(response)["embeddings"]


@task
def tenant_of(doc):
    return doc["tenant"]


@task
def store(doc, vectors):
    entry = Path(Variable.get("search_index"), f"{doc['tenant']}-{Path(doc['path']).stem}.json")
    entry.write_text(json.dumps(list(vectors)))
    return str(entry)


@task_group(task_concurrency=200, item_policy=ItemPolicy(key="{doc[path]}", incremental=True, tolerated_failures="1%"))
def index(doc):
    chunks = split(download(doc))
    return store(doc, embed.partial(tenant=tenant_of(doc)).iterate(chunk=chunks))


@task
def forget(record):
    Path(record.value).unlink(missing_ok=True)


@task
def dead_letters(failures):
    return [f"{Path(each.key).name} at the step {each.step}: {each.error}" for each in failures]


with DAG("nightly", params={"bucket": "documents"}):
    indexed = index.iterate(doc=documents("{{ params.bucket }}"))
    forget.iterate(record=records(indexed, state="removed"))
    dead_letters(records(indexed, state="failed"))


@task
def first_documents(params=None):
    return list(documents(params["bucket"]))[: params["count"]]


with DAG("expanded", params={"bucket": "documents", "count": 1}):
    task(download.function, do_xcom_push=False).expand(doc=first_documents())
