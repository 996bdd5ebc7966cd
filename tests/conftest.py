"""The fixtures of the end-to-end tests; docs/development.md shows how to use them."""

import base64
import json
import os
import shutil
import tempfile

import pytest

from taskiter_conformance.stack import Run, Stack, dag_files_in, find_program

# Before anything imports Airflow, so that no test can reach the developer's own.
_HOME = tempfile.TemporaryDirectory(prefix="taskiter-pytest-")
for _name in [name for name in os.environ if name.startswith(("AIRFLOW", "_AIRFLOW"))]:
    del os.environ[_name]
os.environ.update(AIRFLOW_HOME=_HOME.name, AIRFLOW__CORE__LOAD_EXAMPLES="False")

# These need an environment of their own, or start many Airflows. The Makefile has a target for each.
collect_ignore = ["conformance", "distributed", "providers", "release", "runner/ui"]


def pytest_addoption(parser):
    parser.addoption("--database", choices=["sqlite", "postgresql", "mysql"], default="sqlite", help="of the stack")
    parser.addoption("--remote", action="store_true", help="for the tab: XComs in object storage, and remote logs")
    parser.addoption("--require-programs", action="store_true", help="fail, not skip, where a program is missing")


def pytest_configure(config):
    config.addinivalue_line("markers", "e2e: runs a real Airflow; set on every test that uses the stack fixture")
    config.addinivalue_line("markers", "each_airflow: a test of the tab that CI also runs on the newer Airflow")
    config.addinivalue_line("markers", "needs(*programs): skipped unless these programs are installed")
    config.add_cleanup(_HOME.cleanup)


def pytest_itemcollected(item):
    if "stack" in item.fixturenames:
        item.add_marker("e2e")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for program in marker.args:
            if not find_program(program):
                end = pytest.fail if item.config.getoption("require_programs") else pytest.skip
                end(f"needs the program {program}, which is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call":
        for run in {*_runs_seen(item, call)}:
            report.sections.append((repr(run), run.explain()))
    return report


@pytest.fixture(scope="session")
def stack(request):
    with Stack(database=request.config.getoption("database")) as stack:
        yield stack


@pytest.fixture(scope="module")
def dags(request, stack):
    """The stack, holding exactly the Dag files that stand in the test module, and those that it lists in ``DAGS``."""
    patterns, files = getattr(request.module, "DAGS", []), dag_files_in(request.path)
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [path for path in request.path.parent.glob(pattern) if path.is_file()]
        assert found, f"DAGS names {pattern!r}, which matches no file beside {request.path}"
        files |= {path.name: path.read_text() for path in found}
    shutil.rmtree(stack.home / "diary", ignore_errors=True)  # Another module may have used the same names.
    stack.publish(files)
    return stack


@pytest.fixture(scope="module")
def _started(request, dags):
    """One run, by Dag id, of each Dag that the module's selected tests may ask for. They all start here."""
    tests = [item for item in request.session.items if item.path == request.path]
    if any("runs" in test.fixturenames for test in tests):
        steered = "SELECT dag_id FROM dag_tag WHERE name = 'steered'"
        wanted = [dag_id for (dag_id,) in dags.sql(f"SELECT dag_id FROM dag WHERE NOT is_stale EXCEPT {steered}")]
    else:
        wanted = [_dag_id_of(test) for test in tests if "run" in test.fixturenames]
    loaded = {dag_id for (dag_id,) in dags.sql("SELECT dag_id FROM dag WHERE NOT is_stale")}
    started = {dag_id: dags.trigger(dag_id) for dag_id in dict.fromkeys(wanted) if dag_id in loaded}
    yield started
    for run in started.values():  # The next module takes their files away.
        run.wait()


@pytest.fixture(scope="module")
def runs(_started):
    """``runs(dag_id)`` is that Dag's finished run."""
    return lambda dag_id: _started[dag_id].wait()


@pytest.fixture
def run(request, _started):
    """The finished run of the Dag named like the test: ``test_empty_input_skips`` gets ``empty_input_skips``."""
    return _started[_dag_id_of(request.node)].wait()


def _dag_id_of(test):
    return test.originalname.removeprefix("test_")


def _runs_seen(item, call):
    frames = [entry.frame.f_locals for entry in call.excinfo.traceback] if call.excinfo else []
    values = [*item.funcargs.values(), *(value for frame in frames for value in frame.values())]
    return [value for value in values if isinstance(value, Run) and not value.stack.http.is_closed]


@pytest.fixture
def checkpoint_rows(stack):
    """``checkpoint_rows(run)`` is the records and inputs in the run's small checkpoints, a block for each."""
    from taskiter_runner.storage import segments

    statement = "SELECT value FROM task_state_store WHERE run_id = :run_id AND key LIKE 'taskiter.checkpoint.%.0'"

    def rows(run):
        chunks = [json.loads(value)["stored"]["segments"] for (value,) in stack.sql(statement, run_id=run.run_id)]
        streams = [bytearray(segments.decompressed(base64.b64decode(chunk))) for chunk in chunks]
        found = [segment for stream in streams for segment in segments.take_framed(stream)]
        return [segment.decode(part) for segment in found for part in ("records", "inputs")]

    return rows
