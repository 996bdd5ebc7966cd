import gzip

import pytest

DAGS = "../../examples/*.py"

pytestmark = pytest.mark.usefixtures("users")


def test_users_from_an_api(dags):
    assert dags.trigger("users_from_an_api").wait().xcom("count_names") == 1000


def test_tolerant_lookups(dags):
    run = dags.trigger("tolerant_lookups", conf={"ids": list(range(-1, 40))}).wait()
    assert run.xcom("summarize") == {"found": 40, "missing": ["user -1"]}


def test_compress_exports(dags, tmp_path):
    names = ["a.csv", "it's {{ b }}.csv", "c d.csv"]
    for name in names:
        (tmp_path / name).write_text(name)
    run = dags.trigger("compress_exports", conf={"folder": str(tmp_path)}).wait()
    assert [gzip.decompress((tmp_path / f"{name}.gz").read_bytes()).decode() for name in names] == names
    assert dags.api("GET", "/assets/events", params={"source_run_id": run.run_id})["total_entries"] == 1
