import pytest
import sqlalchemy

from taskiter_conformance.proxy import Fault, Proxy, Response


@pytest.fixture
def largest(stack):
    """``largest(run)`` is the size of the largest value that its tasks have sent, or that the database holds."""
    is_mysql = stack.engine.dialect.name == "mysql"
    xcoms = "xcom_v2" if sqlalchemy.inspect(stack.engine).has_table("xcom_v2") else "xcom"
    ours = "WHERE run_id = :run_id"
    owned = f"WHERE task_instance_id IN (SELECT id FROM task_instance {ours})" if xcoms == "xcom_v2" else ours
    size = "GREATEST(JSON_STORAGE_SIZE(value), LENGTH(value))" if is_mysql else "LENGTH(CAST(value AS TEXT))"
    before = len(stack.requests.read())

    def largest(run):
        stored = stack.sql(f"SELECT {size} FROM {xcoms} {owned}", run_id=run.run_id)
        stored += stack.sql(f"SELECT LENGTH(value) FROM task_state_store {ours}", run_id=run.run_id)
        sent = [size for _, route, size in stack.requests.read()[before:] if "/xcoms/" in route or "/store/" in route]
        return max(*sent, *(size for (size,) in stored))

    return largest


@pytest.fixture
def state_keys(stack):
    statement = "SELECT stored_value.key FROM task_state_store AS stored_value WHERE run_id = :run_id"
    return lambda run: [key for (key,) in stack.sql(statement, run_id=run.run_id)]


@pytest.fixture
def proxy(stack):
    with Proxy(stack.url) as proxy:
        yield proxy


@pytest.fixture
def refuse(proxy):
    """``refuse(check)`` has the proxy answer as nginx does to a body that is too large, where ``check(exchange)``."""
    refusal = Response(413, b"<html><h1>413 Request Entity Too Large</h1></html>", {"content-type": "text/html"})
    return lambda check: proxy.add(Fault(answer=lambda exchange: refusal if check(exchange) else None))
