from airflow.sdk import dag, task, task_group


@dag
def looped():
    @task_group
    def passes():
        @task
        def numbers(*, loop):
            return list(range(2 + loop.index))

        @task
        def inner(n):
            pass

        inner.iterate(n=numbers())

    passes.loop(max_iterations=2)


looped()
