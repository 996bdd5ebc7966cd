from taskiter_conformance.stack import in_dag_file

DAGS = "dags/helpers.py"


if in_dag_file():
    import os

    from airflow.sdk import dag, literal, task
    from helpers import echo, give, named, shown

    from taskiter_runner import iterate

    @dag
    def every_kind_of_source_gives_its_items():
        plain = named(give, "plain")([1, 2, 3])
        table = named(give, "table")({"k": 1, "l": 2})
        mapped = named(give, "mapped").expand(value=["m", "n"])
        iterated = named(echo, "iterated").iterate(x=(10, 20))
        rows = [{"a": 1, "b": plain}, named(give, "row")(literal({"a": "{{ ds }}", "b": 0}))]
        shown(
            product=iterate(named(echo, "product"), a=iterated, b=mapped),
            dicts=named(echo, "dicts").iterate(a=table, b={"p": None}),
            combined=named(echo, "combined").iterate(x=plain.zip(mapped, iterated.map(str), fillvalue=0).concat(table)),
            rows=named(echo, "rows").iterate_kwargs(rows),
            mapped_rows=named(echo, "mapped_rows").partial(a=iterated).iterate_kwargs(mapped.map(lambda b: {"b": b})),
        )

    every_kind_of_source_gives_its_items()


def test_every_kind_of_source_gives_its_items(run):
    assert run.xcom("shown") == {
        "product": "[(10, 'm'), (10, 'n'), (20, 'm'), (20, 'n')]",
        "dicts": "[(('k', 1), ('p', None)), (('l', 2), ('p', None))]",
        "combined": "[(1, 'm', '10'), (2, 'n', '20'), (3, 0, 0), 'k', 'l']",
        "rows": "[(1, [1, 2, 3]), ('{{ ds }}', 0)]",
        "mapped_rows": "[(<XComIterable of 2 from iterated>, 'm'), (<XComIterable of 2 from iterated>, 'n')]",
    }


if in_dag_file():

    @dag
    def empty_input_skips_and_a_scalar_is_refused():
        named(give, "after")(named(echo, "empty").iterate(a=[1], b=named(give, "nothing")([])))
        named(echo, "text").iterate(a=[1], b=named(give, "string")("abc"))

    empty_input_skips_and_a_scalar_is_refused()


def test_empty_input_skips_and_a_scalar_is_refused(run):
    assert [run.states[task] for task in ("empty", "after", "text")] == ["skipped", "skipped", "failed"]
    assert "can't iterate over the argument 'b', which is of type str" in run.log("text")


if in_dag_file():

    @dag
    def a_lazy_inner_input_is_read_once():
        @task
        def wide(x):
            return str(x) + os.urandom(50_000).hex()

        @task(task_concurrency=2)
        def first_digit(outer, inner):
            return f"{outer}{inner[0]}"

        shown(result=first_digit.iterate(outer=["a", "b", "c"], inner=wide.iterate(x=range(10))))

    a_lazy_inner_input_is_read_once()


def test_a_lazy_inner_input_is_read_once(run):
    assert run.xcom("shown") == {"result": repr([f"{outer}{inner}" for outer in "abc" for inner in range(10)])}
    pages = [key for key in run.xcom_keys("wide") if key.startswith("taskiter.page")]
    reads = sum(count for route, count in run.requests("first_digit").items() if route.endswith("/slice"))
    assert len(pages) > 1 and reads <= len(pages) + 2  # Two may be for the upstream's account of its tries.
