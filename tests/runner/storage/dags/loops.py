from airflow.sdk import dag, task, task_group
from noise import noise


@dag
def a_large_result_that_is_passed_on_is_read_in_the_next_pass_of_a_loop():
    @task
    def work(x, *, loop):
        if loop.index == 2:
            assert list(loop.previous) == [noise(each, 200_000) for each in range(2)]
        return noise(x, 200_000)

    @task
    def forward(result):
        return result

    @task_group
    def body():
        forward(work.iterate(x=range(2)))

    body.loop(max_iterations=3, until=lambda loop: loop.index == 2)


a_large_result_that_is_passed_on_is_read_in_the_next_pass_of_a_loop()
