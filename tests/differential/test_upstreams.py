from taskiter_conformance.stack import in_dag_file

DAGS = "dags/both_ways.py"


def both(runs, name):
    """A spread task has a node that a mapped one lacks, so `same` can't compare these."""
    expanded, iterated = runs(f"{name}_expand"), runs(f"{name}_iterate")
    assert iterated.state == expanded.state == "success"
    assert iterated.xcom("results") == expanded.xcom("results")
    return expanded, iterated


if in_dag_file():
    # Dags with inputs and arguments whose upstream was skipped or failed.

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


def test_a_skipped_plain_upstream_skips_the_task_under_any_trigger_rule(runs):
    for run in both(runs, "skipped_input"):
        assert {run.states[task] for task in ("plain", "combined", "spread", "rows")} == {"skipped"}


if in_dag_file():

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
            outputs
            | {"zip": taken.zip(other, fillvalue=0).map(listed), "concat": other.concat(taken), "joined": joined}
        )


def test_a_skipped_mapped_iterated_or_spread_upstream_is_an_empty_sequence(runs):
    assert both(runs, "branch_not_taken")[1].xcom("results") == {
        **{name: [0, []] for name in ("iterated", "spread", "key", "map")},
        "zip": [1, [[1, 0]]],
        "concat": [1, [1]],
        "joined": [1, [[1, 0]]],
    }


if in_dag_file():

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


def test_items_and_instances_that_failed_leave_no_value(same):
    seen = same("failed_upstreams")
    assert seen.results == {"failed": [], "rest": [1]}
    assert "failed has ended as failed and has no result" in seen.run.log("rest")


def test_a_failed_plain_upstream_fails_the_task_and_is_named(runs):
    expanded, iterated = runs("failed_input_expand"), runs("failed_input_iterate")
    assert (expanded.states["work"], iterated.states["work"]) == ("upstream_failed", "failed")
    assert "there is nothing to iterate over, as listing has ended as failed" in iterated.log("work")
