"""A private name of Airflow that no row checks would fail in the middle of a task, and not in `taskiter doctor`."""

import ast
import re
from pathlib import Path

import taskiter_comms
import taskiter_runner.sdk
import taskiter_supervisor
from taskiter_runner.patches.table import PATCHES

PACKAGES = (taskiter_comms, taskiter_supervisor, taskiter_runner.sdk)
NOT_ATTRIBUTES = {
    "__AIRFLOW_SUPERVISOR_FD",  # An environment variable.
    "_airflow_from_mapped",  # A keyword argument. Without it, each item runs the whole constructor.
    "_BasePythonVirtualenvOperator",  # Only compared with, to refuse a Dag whose other rows don't fit.
    "_fields",  # A named tuple's.
    "_getframe",  # Python's.
    "_convert_",  # A prefix.
    "_prepared",  # psycopg's. The releases without it have no prepared statements to forget.
    "_session",  # boto3's. Without it, each client reads its service's description itself.
    *("_credentials", "_request_signer"),  # botocore's, as in tests/providers.
    *("_channels", "_forward_agent_handler", "_tcp_handler", "_x11_handler"),  # paramiko's, likewise.
    *("_conn_count", "_sftp_conn", "_ssh_conn"),  # Only compared with. Without them, a login is not reused.
    *("_bit_generator", "_inst", "_rand", "_seed_seq"),  # Those of random generators.
    *("__i", "_asyncio", "_Tabular", "_thread"),  # Parts of the names of other libraries' methods and classes.
    "_PythonDecoratedOperator",  # Only compared with. Without it, there is no fast path.
}


def is_private(name):
    return bool(re.fullmatch(r"_+[A-Za-z]\w*", name)) and not name.endswith("__") and "taskiter" not in name.lower()


def private_names_in(source):
    """Those that a module imports from Airflow, or reads off an object without defining them itself."""
    used, own = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=module) if module.startswith("airflow"):
                used.update(each.name for each in node.names if "._" in module or is_private(each.name))
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                own.add(node.attr)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                own.add(node.name)
            case ast.Assign(targets=[ast.Name("__slots__")]):
                own.update(ast.literal_eval(node.value))
            case ast.ClassDef():
                own.update(each.target.id for each in node.body if isinstance(each, ast.AnnAssign))
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) if is_private(name):
                used.add(name)
    return used - own


def test_the_search_finds_a_private_name_however_it_is_reached():
    source = "from airflow.a import _b\nfrom airflow._c import d\ne._f, getattr(e, '_g'), self._h\nself._h = 1"
    assert private_names_in(source) == {"_b", "d", "_f", "_g"}


def test_every_private_name_of_airflow_that_is_used_has_a_row():
    listed = {name for patch in PATCHES for name in patch.target.partition(":")[2].split(".")}
    files = [path for package in PACKAGES for path in Path(package.__file__).parent.rglob("*.py")]
    unlisted = {path.name: private_names_in(path.read_text()) - listed - NOT_ATTRIBUTES for path in files}
    assert {name: names for name, names in unlisted.items() if names} == {}
