import json

from taskiter_conformance.stack import in_dag_file
from taskiter_runner.task.spread.dealing import in_runs

if in_dag_file():
    import time

    from airflow.sdk import Asset, BaseOperator, dag, get_current_context, task, task_group
    from airflow.sdk.exceptions import AirflowSkipException

    from taskiter_runner import ItemPolicy, iterate

    @task
    def listed(values):
        return list(values)

    def echo(x):
        return x

    def skip_below(x, limit):
        if x < limit:
            raise AirflowSkipException
        return x

    class Greet(BaseOperator):
        template_fields = ("greeting",)

        def __init__(self, *, greeting, name, **kwargs):
            super().__init__(**kwargs)
            self.greeting, self.name = greeting, name

        def execute(self, context):
            return f"{self.greeting} {self.name}"

    @dag
    def a_hundred_thousand_items_come_back_in_order():
        @task
        def numbers():
            return list(range(100_000))

        @task
        def placed(x):
            return [x, get_current_context()["ti"].index]

        @task
        def check(values):
            return [len(values), all(value == [at, at] for at, value in enumerate(values)), values[-1]]

        check(placed.spread(across=4).iterate(x=numbers()))

    a_hundred_thousand_items_come_back_in_order()


def test_a_hundred_thousand_items_come_back_in_order(run):
    assert run.xcom("check") == [100_000, True, [99_999, 99_999]]
    assert [task for task in sorted(run.states) if "[" in task] == [f"placed__shares[{n}]" for n in range(4)]
    assert len(json.dumps(run.xcom("placed"))) < 6000
    assert run.xcom_keys("placed") == ["return_value"]


if in_dag_file():

    @dag(params={"word": "hi"})
    def an_upstream_sets_the_number_of_shares_and_empty_ones_succeed():
        @task
        def three():
            return "3"

        @task_group
        def group(across):
            greeting = "{{ params.word }} {{ ti.index }}/{{ ti.map_index }}"
            return iterate(
                Greet.partial(task_id="greet", greeting=greeting).spread(across=across), name=["a", "b"]
            ).output

        listed(task(echo).expand(x=group(three())))

    an_upstream_sets_the_number_of_shares_and_empty_ones_succeed()


def test_an_upstream_sets_the_number_of_shares_and_empty_ones_succeed(run):
    assert run.xcom("listed") == ["hi 0/0 a", "hi 1/1 b"]
    assert set(run.states.values()) == {"success"}
    assert {"group.greet__across", "group.greet__shares[2]", "group.greet"} < run.states.keys()
    assert "hi 0/0" not in json.dumps(run.xcom("group.greet"))


if in_dag_file():

    @dag
    def keys_failures_and_assets_are_joined():
        asset = Asset("spread_rows")

        @task(
            outlets=[asset],
            multiple_outputs=True,
            item_policy=ItemPolicy(tolerated_failures="34%", label="row {number}"),
        )
        def load(number, outlet_events=None):
            assert get_current_context()["asset_state_store"]
            if number in (0, 1):
                raise ValueError("bad row")
            if number > 3:
                outlet_events[asset].extra = {"high": True}
            return {"square": number**2}

        @task
        def read(whole, squares):
            return [list(whole.items()), list(squares), [list(failure) for failure in whole.failures]]

        rows = load.spread(across=2).iterate_kwargs([{"number": number} for number in range(6)])
        read(rows, rows["square"])

    keys_failures_and_assets_are_joined()


def test_keys_failures_and_assets_are_joined(run):
    assert run.xcom("read")[1:] == [[4, 9, 16, 25], [[n, f"row {n}", "ValueError: bad row"] for n in (0, 1)]]
    assert [pair["__data__"] for pair in run.xcom("read")[0]] == [[n, {"square": n * n}] for n in range(2, 6)]
    events = run.stack.api("GET", "/assets/events", params={"source_run_id": run.run_id})["asset_events"]
    emitted = sorted((event["source_task_id"], json.dumps(event["extra"])) for event in events)
    assert emitted == [("load", '{"high": true}'), ("load", "{}")]


if in_dag_file():

    @dag
    def skips_count_over_all_shares():
        some = task(skip_below, task_id="some").partial(limit=2).spread(across=2).stream(x=range(4))
        listed.override(task_id="strict")(some)
        listed.override(task_id="lenient", trigger_rule="none_failed")(some)
        every = task(skip_below, task_id="every").partial(limit=9).spread(across=2).iterate(x=range(2))
        task(echo, task_id="after_every", trigger_rule="none_failed").expand(x=every)
        task(echo, task_id="after_some").spread(across=1).iterate(x=some)

    skips_count_over_all_shares()


def test_skips_count_over_all_shares(run):
    assert run.xcom("lenient") == [2, 3]
    skipped = {task for task, state in run.states.items() if state == "skipped"}
    assert skipped == {"strict", "every", "after_every", "after_some__shares[0]", "after_some"}
    assert set(run.states.values()) == {"success", "skipped"}


if in_dag_file():

    @dag
    def empty_input_skips_also_across_zero():
        @task(multiple_outputs=True)
        def plan():
            return {"items": [], "across": 0}

        planned = plan()
        nothing = task(echo).spread(across=planned["across"]).iterate(x=planned["items"])
        task(echo, task_id="after").expand(x=nothing)

    empty_input_skips_also_across_zero()


def test_empty_input_skips_also_across_zero(run):
    assert run.states == {
        **dict.fromkeys(["plan", "echo__across", "echo__shares[0]"], "success"),
        **dict.fromkeys(["echo", "after"], "skipped"),
    }


if in_dag_file():

    @dag
    def a_branch_chooses_a_spread_task_by_its_id():
        @task.branch
        def choose():
            return "left"

        choose() >> [task(echo, task_id=side).spread(across=1).iterate(x=[1]) for side in ("left", "right")]

    a_branch_chooses_a_spread_task_by_its_id()


def test_a_branch_chooses_a_spread_task_by_its_id(run):
    assert run.states == {
        **dict.fromkeys(["choose", "left__shares[0]", "left"], "success"),
        **dict.fromkeys(["right__shares[0]", "right"], "skipped"),
    }


if in_dag_file():

    @dag
    def limits_are_divided_among_the_shares(across=2):
        @task(max_active_tis_per_dag=6, item_policy=ItemPolicy(rate_limit="20/s"))
        def started(a, b):
            return time.monotonic()

        mapped, iterated = (
            task(echo, task_id="mapped").expand(x=[1]),
            task(echo, task_id="iterated").iterate(x=range(48)),
        )
        listed(started.spread(across=across).iterate(a=mapped, b=iterated))

    limits_are_divided_among_the_shares()


def test_limits_are_divided_among_the_shares(run):
    starts = run.xcom("listed")
    for number in range(2):
        share = [starts[index] for index in in_runs(number, 2, 48)]
        # However late a start is noted, 21 follow the first item's end. At ten a second, they take two windows.
        assert max(share) - min(share) >= 2
        assert "3 at a time" in run.log(f"started__shares[{number}]")


if in_dag_file():

    @dag
    def a_rate_is_divided_only_by_the_shares_that_can_run_at_once():
        """An item fails if it costs more than its share's part."""
        policy = ItemPolicy(rate_limit="10/s", cost=lambda x: x, tolerated_failures=1)
        limited = task(echo, task_id="limited", max_active_tis_per_dagrun=2, item_policy=policy)
        listed(limited.spread(across=3).iterate(x=[5, 5, 5, 6, 5]))

    a_rate_is_divided_only_by_the_shares_that_can_run_at_once()


def test_a_rate_is_divided_only_by_the_shares_that_can_run_at_once(run):
    assert run.xcom("listed") == [5, 5, 5, 5]


if in_dag_file():

    @dag
    def bad_numbers_of_shares_fail_without_a_retry():
        @task(multiple_outputs=True)
        def plan():
            return {"many": "many", "none": 0}

        planned = plan()
        for name in ("many", "none"):
            task(echo, task_id=name, retries=1).spread(across=planned[name]).iterate(x=[1])

    bad_numbers_of_shares_fail_without_a_retry()


def test_bad_numbers_of_shares_fail_without_a_retry(run):
    assert "many can't be spread across 'many' task instances" in run.log("many__across")
    assert "none can't spread 1 items across 0 task instances" in run.log("none__shares[0]")
    assert (run.states["many"], run.states["none"]) == ("upstream_failed", "upstream_failed")
    assert max(run.tries.values()) == 1
