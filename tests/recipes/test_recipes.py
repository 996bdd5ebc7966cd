"""tests/providers runs the two that need S3 and PostgreSQL, and tests/runner/storage/records the chain."""

import gzip
import json
import sqlite3
import threading
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from taskiter_conformance.crm import Crm

DAGS = [
    f"../../examples/recipes/{name}.py"
    for name in (
        *("paginated_api", "model_api", "cpu_bound_files", "several_machines", "document_pipeline", "nightly_sync"),
        "buffered_writer",
    )
]


@pytest.fixture(scope="module")
def account(dags):
    crm = Crm(dags)

    def account(conn_id, **settings):
        dags.set_connection(conn_id, "http", host=(opened := crm.account(**settings)).url)
        return opened

    return account


@pytest.fixture
def library(dags, tmp_path):
    """A folder that the connection ``library`` serves."""
    (folder := tmp_path / "library").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            dags.set_connection("library", "http", host=f"http://127.0.0.1:{server.server_port}")
            yield folder
        finally:
            server.shutdown()


def test_paginated_api(dags, account):
    # The pages alone take longer than a token lasts.
    api = account("crm", customers=400, page_latency=0.4, token_seconds=1, lost_every=200, cap=8, latency=0.01)
    orders = sum(number % 7 for number in range(400) if number not in (100, 300))
    run = dags.trigger("paginated_api").wait()
    assert run.xcom("summarize") == {"customers": 398, "orders": orders, "lost": ["100", "300"]}
    usage = api.usage()
    assert (run.tries["count_orders"], usage["served"]) == (1, 400)
    assert 2 <= usage["logins"] <= usage["unauthorized"] + 1
    assert usage["connections"] <= 64 + 1


def test_model_api(dags, account, tmp_path):
    # The API has room for the budget, and for the calls that a slow machine can bunch up: 8 of at most 110 tokens.
    apis = [account(f"model_{tenant}", budget=2000, budget_seconds=1) for tenant in "ab"]
    words = [number % 10 + 1 for number in range(800)]
    rows = [f"{'ab'[number // 400]},{'word ' * count}" for number, count in enumerate(words)]
    (path := tmp_path / "texts.csv").write_text("\n".join(["tenant,text", *rows]))
    dags.set_variable("token_budget", "1,000 tokens per second")
    dags.trigger("model_api", conf={"path": str(path)}).wait()
    saved = map(json.loads, (tmp_path / "texts.embeddings.jsonl").read_text().splitlines())
    assert list(saved) == [{"row": row, "embedding": [count]} for row, count in enumerate(words, 1)]
    assert [(api.usage()["tokens"], api.usage()["refused"]) for api in apis] == [(2200, 0)] * 2


def test_document_pipeline(dags, account, library, tmp_path):
    api = account("model")
    words = {f"{number}.txt": [number + 1 + each for each in range(number % 3 + 1)] for number in range(30)}
    for name, counts in words.items():
        (library / name).write_text("\n\n".join("word " * count for count in counts))
    (library / "binary.txt").write_bytes(b"\xff")
    (library / "blank.txt").write_text("\n")
    (library / "index.txt").write_text("\n".join(["binary.txt", "blank.txt", *words]))
    run = dags.trigger("document_pipeline", conf={"folder": str(tmp_path)}).wait()
    assert run.xcom("summarize") == {"paragraphs": 60, "failed": {"binary.txt": "split"}}
    stored = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert stored == {name: [[count] for count in counts] for name, counts in words.items()}
    assert sorted(run.states) == ["documents", "index", "summarize"]
    assert api.usage()["served"] < len(words)  # Documents have shared batches.


def test_cpu_bound_files(dags, tmp_path):
    line = b'127.0.0.1 - - [05/Jan/2026:10:00:00 +0000] "GET / HTTP/1.1" %d 512\n'
    for day in range(5):
        (tmp_path / f"{day}.log.gz").write_bytes(gzip.compress(line % 200 * 1000 + line % 404 * day))
    (broken := tmp_path / "cut short.log.gz").write_bytes(gzip.compress(line % 500 * 1000)[:-20])
    run = dags.trigger("cpu_bound_files", conf={"folder": str(tmp_path)}).wait()
    assert run.xcom("add_up") == {"statuses": {"200": 5000, "404": 10}, "broken": [str(broken)]}


def test_several_machines(dags, account):
    api = account("crm", customers=150)
    run = dags.trigger("several_machines", conf={"machines": 2}).wait()
    assert run.xcom("total") == sum(number % 7 for number in range(150))
    assert [name for name in sorted(run.states) if "[" in name] == [f"count_orders__shares[{n}]" for n in (0, 1)]
    assert api.usage()["served"] == 150
    assert api.usage()["connections"] <= 2 * 16


def test_nightly_sync(dags, tmp_path):
    def night(**pages):
        for name, text in pages.items():
            (folder / name).write_text(text) if text else (folder / name).unlink()
        run = dags.trigger("nightly_sync", conf={"folder": str(folder), "database": str(tmp_path / "db")}).wait()
        assert run.state == "success"
        with closing(sqlite3.connect(tmp_path / "db")) as db:
            return run.xcom("index", "taskiter.report")["counts"]["success"], dict(db.execute("SELECT * FROM pages"))

    (folder := tmp_path / "pages").mkdir()
    # Otherwise the scheduler would start last night's run, over the default folder.
    dags.sql("UPDATE dag SET next_dagrun_create_after = NULL WHERE dag_id = 'nightly_sync'")
    assert night(a="one", b="two", c="three") == (3, {"a": "one", "b": "two", "c": "three"})
    assert night(a="first", b=None, d="four") == (2, {"a": "first", "c": "three", "d": "four"})


def test_buffered_writer(dags, tmp_path):
    run = dags.trigger("buffered_writer", conf={"folder": str(tmp_path)}).wait()
    assert run.xcom("total") == sum(event % 7 for event in range(2500))
    assert sorted(len(file.read_text().splitlines()) for file in tmp_path.glob("*.jsonl")) == [500, 1000, 1000]
