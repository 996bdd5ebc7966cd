"""
Keeps a search index in line with a folder. Each night it indexes the files that are new or changed, and deletes the
entries of those that are gone. SQLite stands in for the search service.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy, ItemRecord, iterate, iterate_kwargs, records, resource, source


@resource(per="thread")
def search_index(path: str) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=60)) as db:
        db.execute("CREATE TABLE IF NOT EXISTS pages (name PRIMARY KEY, text)")
        yield db


@source
def files(folder: str) -> Iterator[dict[str, object]]:
    # iterdir() raises if the folder is not there. glob() would give nothing, and so have everything deleted.
    for file in sorted(Path(folder).iterdir()):
        yield {"name": file.name, "version": (file.stat().st_mtime_ns, file.stat().st_size)}


# The key says which file it is. The function does not use `version`, which is in the item so that a change shows.
@task(task_concurrency=4, retries=2, item_policy=ItemPolicy(key="{name}", incremental=True))
def index(name: str, version: object, folder: str, db: sqlite3.Connection) -> None:
    with db:
        db.execute("INSERT OR REPLACE INTO pages VALUES (?, ?)", [name, Path(folder, name).read_text()])


# If this fails, the next run gives it the same keys again. So it must not mind an entry that is already gone.
@task(task_concurrency=1, retries=2)
def forget(record: ItemRecord[None], db: sqlite3.Connection) -> None:
    with db:
        db.execute("DELETE FROM pages WHERE name = ?", [record.key])


@dag(schedule="@daily", max_active_runs=1)
def nightly_sync(folder: str = "/data/pages", database: str = "/data/search.db") -> None:
    db = search_index(database)
    indexed = iterate_kwargs(index.partial(folder=folder, db=db), files(folder))
    iterate(forget.partial(db=db), record=records(indexed, state="removed"))


nightly_sync()
