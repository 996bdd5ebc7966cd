"""What Airflow and its cluster policies read from a task, and set on it."""

DAGS = ["dags/both_ways.py", "dags/policies.py"]


def test_items_see_what_a_cluster_policy_assigned_or_changed_in_place(same):
    assert same("policed").results == {
        "bash": repr(["platform 1 platform platform own"]),
        "tagged": repr([[word, ["platform"], "home-eu", "platform", 1, 90] for word in "ab"]),
        "greet": repr(["hello! Ann, from platform"]),
    }


def test_a_cluster_policy_changes_the_items_of_a_spread_task_once(runs):
    assert runs("policed_spread").xcom("results") == runs("policed_expand").xcom("results")


def test_items_call_the_function_that_a_policy_put_in_place(runs):
    assert runs("traced").xcom("results") == {"plain": repr(["traced 1", "traced 2"])}


def test_an_operators_declared_model_can_be_read_downstream(same):
    assert same("declared_model").results == {"classify": "[Verdict(word='ox'), Verdict(word='yak')]"}
