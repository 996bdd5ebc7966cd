from taskiter_conformance.stack import in_dag_file

DAGS = ["dags/both_ways.py", "dags/greet.sh"]


if in_dag_file():
    # Dags whose items run in processes of their own.

    import os
    import sys

    from airflow.providers.standard.operators.bash import BashOperator
    from airflow.sdk import task
    from both_ways import both_ways, collect

    # No packages are installed, so nothing is downloaded.
    VIRTUALENV = {
        "venv_cache_path": os.path.join(os.environ["AIRFLOW_HOME"], "venvs"),
        "system_site_packages": False,
        "expect_airflow": False,
    }

    @both_ways()
    def shells(over):
        @task.bash
        def decorated(word):
            return f"echo {word} {{{{ ti.map_index }}}} $AIRFLOW_CTX_TASK_ID"

        commands = ["echo $WHO {{ ti.map_index }}", "greet.sh", "exit 99"]
        classic = BashOperator.partial(task_id="classic", env={"WHO": "{{ dag.dag_id[:6] }}"}, append_env=True)
        collect(over(classic, bash_command=commands), over(decorated, word=["a", "b"]))


def test_shell_commands_give_the_same_output(same):
    assert same("shells").results == {
        "classic": "['shells 0', 'from a file, item 1']",
        "decorated": "['a 0 decorated', 'b 1 decorated']",
    }


if in_dag_file():

    @both_ways()
    def interpreters(over):
        @task.external_python(python=getattr(sys, "_base_executable", sys.executable), expect_airflow=False)
        def external(x):
            return x, x * x

        @task.virtualenv(**VIRTUALENV)
        def isolated(pair):
            import sys

            return sum(pair), sys.prefix != sys.base_prefix

        pairs = over(external, x=[2, 3])
        collect(pairs, over(isolated, pair=pairs))


def test_other_interpreters_give_the_same_results(same):
    assert same("interpreters").results == {"external": "[(2, 4), (3, 9)]", "isolated": "[(6, True), (12, True)]"}
