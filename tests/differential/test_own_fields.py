from taskiter_conformance.stack import in_dag_file

DAGS = "dags/both_ways.py"


if in_dag_file():
    # Dags whose callbacks read and push XComs, and whose operators set their own limits.

    import time
    from datetime import timedelta

    from airflow.sdk import BaseOperator, task
    from airflow.sdk.definitions.retry_policy import RetryDecision, RetryPolicy
    from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout
    from both_ways import both_ways, note

    def echo(context):
        ti = context["ti"]
        own = {"task_ids": ti.task_id, "map_indexes": ti.map_index}
        ti.xcom_push("echo", [ti.state, ti.xcom_pull(**own), ti.xcom_pull(**own, key="pushed")])

    @both_ways()
    def callbacks_with_xcoms(over):
        @task(on_success_callback=echo, on_skipped_callback=echo, on_failure_callback=echo)
        def work(x, ti):
            ti.xcom_push("pushed", x)
            if x == "skip":
                raise AirflowSkipException
            return 1 / x

        @task(trigger_rule="all_done", multiple_outputs=False)
        def results(ti):
            def pulled():
                return {name: ti.xcom_pull(name, key="echo", map_indexes=[0, 1]) for name in ("fine", "failing")}

            for _ in range(300):  # A mapped instance's callback runs after its state is stored.
                if None not in (*(found := pulled())["fine"], *found["failing"]):
                    break
                time.sleep(0.1)
            return found

        [
            over(work.override(task_id="fine"), x=[2, "skip"]),
            over(work.override(task_id="failing"), x=[4, 0]),
        ] >> results()


def test_callbacks_read_their_items_xcoms_and_what_they_push_can_be_pulled(same):
    assert same("callbacks_with_xcoms").results == {
        "fine": [["success", 0.5, 2], ["skipped", None, "skip"]],
        "failing": [["success", 0.25, 4], ["failed", None, 0]],
    }


if in_dag_file():

    class Fail(RetryPolicy):
        def evaluate(self, exception, **_):
            note("decided", isinstance(exception, AirflowTaskTimeout))
            return RetryDecision.fail("for good")

    class Bounded(BaseOperator):
        def __init__(self, *, seconds, execution_timeout=None, retry_policy=None, **options):
            limit = execution_timeout or timedelta(seconds=2 if seconds else 200)
            super().__init__(execution_timeout=limit, retry_policy=retry_policy or Fail(), **options)
            self.seconds = seconds

        def execute(self, context):
            note("started", self.seconds)
            time.sleep(self.seconds)

    @both_ways()
    def limits_from_a_constructor(over):
        over(Bounded.partial(task_id="work", retries=1), seconds=[0, 100])


def test_a_timeout_and_a_retry_policy_that_a_constructor_sets_apply_to_that_item(same):
    seen = same("limits_from_a_constructor")
    assert seen.states == {"work": "failed"}
    assert seen.notes == [["decided", True], ["started", 0], ["started", 100]]
