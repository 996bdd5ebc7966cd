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


@dag(params={"word": "hi"})
def an_upstream_sets_the_number_of_shares_and_empty_ones_succeed():
    @task
    def three():
        return "3"

    @task_group
    def group(across):
        greeting = "{{ params.word }} {{ ti.index }}/{{ ti.map_index }}"
        return iterate(Greet.partial(task_id="greet", greeting=greeting).spread(across=across), name=["a", "b"]).output

    listed(task(echo).expand(x=group(three())))


@dag
def keys_failures_and_assets_are_joined():
    asset = Asset("spread_rows")

    @task(
        outlets=[asset], multiple_outputs=True, item_policy=ItemPolicy(tolerated_failures="34%", label="row {number}")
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


@dag
def skips_count_over_all_shares():
    some = task(skip_below, task_id="some").partial(limit=2).spread(across=2).stream(x=range(4))
    listed.override(task_id="strict")(some)
    listed.override(task_id="lenient", trigger_rule="none_failed")(some)
    every = task(skip_below, task_id="every").partial(limit=9).spread(across=2).iterate(x=range(2))
    task(echo, task_id="after_every", trigger_rule="none_failed").expand(x=every)
    task(echo, task_id="after_some").spread(across=1).iterate(x=some)


@dag
def empty_input_skips_also_across_zero():
    @task(multiple_outputs=True)
    def plan():
        return {"items": [], "across": 0}

    planned = plan()
    nothing = task(echo).spread(across=planned["across"]).iterate(x=planned["items"])
    task(echo, task_id="after").expand(x=nothing)


@dag
def a_branch_chooses_a_spread_task_by_its_id():
    @task.branch
    def choose():
        return "left"

    choose() >> [task(echo, task_id=side).spread(across=1).iterate(x=[1]) for side in ("left", "right")]


@dag
def limits_are_divided_among_the_shares(across=2):
    @task(max_active_tis_per_dag=6, item_policy=ItemPolicy(rate_limit="20/s"))
    def started(a, b):
        return time.monotonic()

    mapped, iterated = task(echo, task_id="mapped").expand(x=[1]), task(echo, task_id="iterated").iterate(x=range(48))
    listed(started.spread(across=across).iterate(a=mapped, b=iterated))


@dag
def a_rate_is_divided_only_by_the_shares_that_can_run_at_once():
    """An item fails if it costs more than its share's part."""
    policy = ItemPolicy(rate_limit="10/s", cost=lambda x: x, tolerated_failures=1)
    limited = task(echo, task_id="limited", max_active_tis_per_dagrun=2, item_policy=policy)
    listed(limited.spread(across=3).iterate(x=[5, 5, 5, 6, 5]))


@dag
def bad_numbers_of_shares_fail_without_a_retry():
    @task(multiple_outputs=True)
    def plan():
        return {"many": "many", "none": 0}

    planned = plan()
    for name in ("many", "none"):
        task(echo, task_id=name, retries=1).spread(across=planned[name]).iterate(x=[1])


a_hundred_thousand_items_come_back_in_order()
an_upstream_sets_the_number_of_shares_and_empty_ones_succeed()
keys_failures_and_assets_are_joined()
skips_count_over_all_shares()
empty_input_skips_also_across_zero()
a_branch_chooses_a_spread_task_by_its_id()
limits_are_divided_among_the_shares()
a_rate_is_divided_only_by_the_shares_that_can_run_at_once()
bad_numbers_of_shares_fail_without_a_retry()
