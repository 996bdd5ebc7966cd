"""Dags with inputs and arguments whose upstream was skipped or failed."""

from airflow.sdk import task
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from both_ways import both_ways, collect


@task(multiple_outputs=False)
def echo(x):
    if x == "skip":
        raise AirflowSkipException
    if x == "fail":
        raise AirflowFailException
    return x


def listed(row):
    return list(row)


def named(task_id, trigger_rule="all_done"):
    return echo.override(task_id=task_id, trigger_rule=trigger_rule)


def spread_if_iterating(over, target):
    return target.spread(across=1) if over.method == "iterate" else target


@both_ways()
def skipped_input(over):
    missing, there = named("missing")("skip"), named("there")([1])
    collect(
        over(named("plain", "none_failed"), x=missing),
        over(named("combined"), x=there.concat(missing.map(listed)).zip(there)),
        over(spread_if_iterating(over, named("spread")), x=missing),
        over.rows(named("rows"), missing),
    )


@both_ways()
def branch_not_taken(over):
    @task.branch
    def pick():
        return "taken"

    @task(trigger_rule="none_failed", multiple_outputs=False)
    def results(sequences):
        return {name: [len(values), list(values)] for name, values in sequences.items()}

    taken, other = over(named("taken"), x=[1]), over(named("other", "all_success"), x=[2])
    spread = over(spread_if_iterating(over, named("spread", "all_success")), x=[3])
    mapped = named("mapped", "all_success").expand(x=[4])
    pick() >> [taken, other, spread, mapped]
    outputs = {"iterated": other, "spread": spread, "key": other["key"], "map": other.map(listed)}
    joined = over(named("joined"), x=other.concat(taken, spread, mapped).zip(other, fillvalue=0).map(listed))
    results(
        outputs | {"zip": taken.zip(other, fillvalue=0).map(listed), "concat": other.concat(taken), "joined": joined}
    )


@both_ways()
def failed_upstreams(over):
    @task(trigger_rule="all_done", multiple_outputs=False)
    def results(failed, rest):
        return {"failed": list(failed), "rest": list(rest)}

    failed = over(named("failed"), x=["fail"])
    results(failed, over(named("rest"), x=failed.concat(named("mapped").expand(x=["fail", 1]))))


@both_ways()
def failed_input(over):
    over(named("work"), x=named("listing")("fail"))
