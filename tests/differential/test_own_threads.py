DAGS = ["dags/both_ways.py", "dags/own_threads.py"]


def test_workers_can_use_polars_after_the_dag_file_has(same):
    seen = same("polars_at_the_top")
    assert seen.results == {"total": "[[0, 4000, 'EUR', 'asked'], [1, 2000, 'EUR', 'asked']]"}
    assert "total[1]: adding up" in seen.run.log("total").splitlines()


def test_workers_can_use_a_grpc_channel_that_the_dag_file_has_opened(same):
    assert same("grpc_at_the_top").results == {"shout": "['A', 'B']"}


def test_execution_timeout_ends_a_regular_expression_that_backtracks(same):
    assert same("backtracking").states == {"in_a_thread": "failed", "in_a_process": "failed"}
