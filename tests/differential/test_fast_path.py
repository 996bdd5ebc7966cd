import pytest

from taskiter_conformance.stack import in_dag_file

EXPECTED = {
    "plain": "[[(0, None), (3, (3, [3], 'default'))], [ItemFailure(index=2",
    "named": "(3, [3, 3, 3, 0, True, ",
    "everything": "'templates_dict', 'ti', ",
    "current": "3, {'x': 3, 'shared': []}, 3])",
    "awaited": "(3, [3, 3, True])",
    "mapping": "multiple_outputs needs a dict, and the result is a list')], [1, 2, 3]]",
    "asset": "[[(0, Asset(name='returned'",
    "decorated": "(3, ['wrapped', 3])",
}


if in_dag_file():
    # A Dag that iterates each function as a plain @task, which is called directly, and through a subclass.

    import asyncio
    import functools

    from airflow.providers.standard.decorators.python import _PythonDecoratedOperator
    from airflow.sdk import DAG, Asset, get_current_context, task
    from airflow.sdk.bases.decorator import task_decorator_factory
    from airflow.sdk.exceptions import AirflowSkipException

    from taskiter_runner import ItemPolicy

    class General(_PythonDecoratedOperator):
        pass

    class Shouting(_PythonDecoratedOperator):
        def execute(self, context):
            return super().execute(context).upper()

    def plain(x, shared, default="default"):
        shared.append(x)
        if x == 1:
            raise AirflowSkipException
        return [None, None, object(), (x, shared, default)][x]

    def named(x, shared, ti, params, run_id, task, templates_dict, map_index_template, *, dag=None):
        ti.xcom_push("own", x)
        params["seen"].append(x)
        about = [ti.index, ti.map_index, ti.xcom_pull(key="own"), task.retries, task is ti.task, sorted(task.op_kwargs)]
        return [*about, params, run_id == ti.run_id, templates_dict, map_index_template, dag.dag_id]

    def everything(x, **context):
        return [sorted(context), context["shared"], context["task"].op_kwargs["x"]]

    def current(x, shared):
        context = get_current_context()
        return [sorted(context), context["x"], context["task"].op_kwargs, context["ti"].index]

    async def awaited(x, shared, ti):
        return await asyncio.to_thread(lambda: [x, ti.index, get_current_context()["ti"] is ti])

    def mapping(x, shared) -> dict[str, int]:
        return {"own": x} if x else [x]

    def asset(x, shared):
        return Asset("returned").uri if x else Asset("returned")

    def wrapped(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return ["wrapped", function(*args, **kwargs)]

        return wrapper

    @wrapped
    def decorated(x, shared, ti):
        return ti.index

    @task(trigger_rule="none_failed", multiple_outputs=False)
    def results(sequences, ti):
        def all_about(name, values):
            own = ti.xcom_pull(name, key="own")
            return repr([list(values.items()), values.failures, own and list(own)])

        return {name: all_about(name, values) for name, values in sequences.items()}

    CASES = (plain, named, everything, current, awaited, mapping, asset, decorated)

    with DAG("both_paths", params={"seen": []}):
        outputs = {}
        for side, kind in ("fast", _PythonDecoratedOperator), ("general", General):
            for function in CASES:
                name, policy = f"{side}_{function.__name__}", ItemPolicy(tolerated_failures=1)
                target = task_decorator_factory(
                    function, decorated_operator_class=kind, task_id=name, item_policy=policy
                )
                outputs[name] = target.partial(shared=[]).iterate(x=range(4))
        outputs["shouting"] = task_decorator_factory(
            lambda x: x, decorated_operator_class=Shouting, task_id="shouting"
        ).iterate(x=["a"])
        results(outputs)


@pytest.mark.parametrize("case", EXPECTED)
def test_the_fast_path_gives_what_the_general_one_does(runs, case):
    run = runs("both_paths")
    results = run.xcom("results")
    assert results[f"fast_{case}"] == results[f"general_{case}"]
    assert EXPECTED[case] in results[f"fast_{case}"]
    assert ["Done. Returned value" in run.log(f"{side}_{case}") for side in ("fast", "general")] == [False, True]


def test_a_subclassed_decorator_has_its_execute_called(runs):
    assert runs("both_paths").xcom("results")["shouting"].startswith("[[(0, 'A')]")
