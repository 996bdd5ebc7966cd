import subprocess
import sys
from pathlib import Path

import pytest
from airflow.providers.amazon.aws.hooks.s3 import S3Hook

DAGS = [f"../../examples/recipes/{name}.py" for name in ("bucket_files", "batched_load", "index_a_bucket")]


def test_bucket_files(s3, dags):
    hook = S3Hook("s3")
    hook.create_bucket("recipe")
    files = {f"incoming/{rows} {{{{ rows }}}}.csv": b"a,b\n" + b'1,"two\nlines"\n' * rows for rows in range(12)}
    for name, data in {**files, "incoming/bad.csv": b"\xff", "incoming/a.txt": b"", "other/a.csv": b"a\n1"}.items():
        hook.load_bytes(data, name, "recipe")
    run = dags.trigger("bucket_files", conf={"bucket": "recipe"}).wait()
    assert run.xcom("summarize") == {"files": 12, "rows": 66, "unreadable": ["incoming/bad.csv"]}
    archived = {name: hook.read_key(name, "recipe").encode() for name in hook.list_keys("recipe", "archive/")}
    assert archived == {f"archive/{name}": data for name, data in files.items()}


@pytest.mark.needs("initdb")
def test_batched_load(database, dags, tmp_path):
    cents = {number: number for number in range(1200)} | {17: -1, 1100: "many"}
    (path := tmp_path / "products.csv").write_text(
        "id,name,cents\n" + "".join(f"{number},it's {number},{each}\n" for number, each in cents.items())
    )
    run = dags.trigger("batched_load", conf={"path": str(path)}).wait()
    assert set(run.states.values()) == {"success"}
    good = [(number, f"it's {number}", number) for number in range(1200) if number not in (17, 1100)]
    assert database("SELECT * FROM products ORDER BY id") == good
    assert database(
        "SELECT id, input->'row'->>'cents', split_part(error, ':', 1) FROM refused_products ORDER BY 1"
    ) == [
        ("1100", "many", "InvalidTextRepresentation"),
        ("17", "-1", "CheckViolation"),
    ]
    assert database("SELECT count(DISTINCT xmin::text) FROM products")[0][0] < 50  # Transactions.


@pytest.mark.needs("initdb")
def test_index_a_bucket(s3, database, dags):
    def night(**pages):
        for name, text in pages.items():
            hook.load_string(text, name, "manuals", replace=True) if text else hook.delete_objects("manuals", [name])
        run = dags.trigger("index_a_bucket").wait()
        return run.xcom("index", "taskiter.report")["counts"]["success"], dict(database("SELECT * FROM pages"))

    (hook := S3Hook("s3")).create_bucket("manuals")
    database("CREATE TABLE pages (key text PRIMARY KEY, text text)")
    assert night(a="one", b="it's two", c="three") == (3, {"a": "one", "b": "it's two", "c": "three"})
    assert night(a="first", c=None) == (1, {"a": "first", "b": "it's two"})


@pytest.mark.parametrize(
    "checker", [["mypy", "--cache-dir", f"{sys.prefix}/mypy-cache"], ["pyright", "--pythonpath", sys.executable]]
)
def test_the_recipe_whose_provider_make_lint_lacks_passes_the_type_checkers(checker):
    command = [sys.executable, "-m", *checker, "examples/recipes/bucket_files.py"]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
