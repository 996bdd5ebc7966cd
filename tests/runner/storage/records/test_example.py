import json
import sqlite3
from contextlib import closing

DAGS = "../../../../examples/recipes/dead_letters.py"


def test_a_chain_writes_its_dead_letters_and_reruns_make_its_result_whole(dags, rerun):
    def letters():
        with closing(sqlite3.connect(dags.home / "dead_letters.db")) as database:
            found = database.execute("SELECT stage, key, input, error FROM dead_letters WHERE run = ?", [run.run_id])
            return {key: (stage, json.loads(arguments)["order"], error) for stage, key, arguments, error in found}

    def ran(stage):
        return run.xcom(stage, "taskiter.report")["counts"]["success"]

    run = dags.trigger("dead_letters").wait()
    unreadable, closed, large = range(7, 5000, 1000), range(13, 5000, 500), (4996, 4997, 4998)
    assert (run.states["reserve"], run.states["charge"]) == ("success", "failed")
    assert {key: stage for key, (stage, _, _) in letters().items()} == {
        f"order-{number}": stage
        for stage, numbers in (("parse", unreadable), ("reserve", closed), ("charge", large))
        for number in numbers
    }
    order = {"id": "order-513", "cents": 513, "warehouse": 13}
    assert letters()["order-513"] == ("reserve", order, "ConnectionError: warehouse 13 is closed")

    dags.set_variable("closed_warehouses", "[]")
    assert rerun(run, "reserve", "--failed")[0] == 0
    run.wait()
    assert (ran("reserve"), ran("charge")) == (len(closed), len(closed))  # A task that failed resumes, by key.

    dags.set_variable("most_cents", "5000")
    assert rerun(run, "charge", "--failed")[0] == 0
    run.wait()
    charged = [number for number in range(5, 5000) if number not in unreadable and number % 500 != 499]
    assert (ran("charge"), run.xcom("total")) == (len(large), {"orders": len(charged), "cents": sum(charged)})
    assert set(letters()) == {f"order-{number}" for number in unreadable}


def test_a_run_whose_source_has_failed_is_red(dags):
    dags.set_variable("shop_is_down", "true")
    run = dags.trigger("dead_letters").wait()
    dags.set_variable("shop_is_down", "false")
    assert (run.state, run.states["parse"], run.states["write_letters"]) == ("failed", "failed", "success")
