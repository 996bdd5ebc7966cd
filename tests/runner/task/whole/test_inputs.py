from taskiter_conformance.stack import in_dag_file

DAGS = ["dags/helpers.py", "dags/query.sql"]


if in_dag_file():
    import os

    from airflow.sdk import dag, literal, task
    from airflow.sdk.exceptions import AirflowSkipException
    from helpers import Echo, echo, give, named, shown

    from taskiter_runner import ItemPolicy, iterate

    TOLERANT = ItemPolicy(tolerated_failures="100%")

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
    def an_error_in_a_map_or_a_template_belongs_to_its_index():
        def pick(x):
            errors = {1: IndexError("one"), 2: KeyError("two"), 3: AirflowSkipException(), 4: StopIteration()}
            if x in errors:
                raise errors[x]
            return x

        @task(trigger_rule="all_done")
        def failures(*results):
            return [[[each.index, each.error] for each in result.failures] for result in results]

        numbers = give([0, 1, 2, 3, 4, 5])
        zipped = named(echo, "zipped", item_policy=TOLERANT).iterate(x=numbers.map(pick).zip(numbers, fillvalue="fill"))
        templated = Echo.partial(task_id="templated", shared="{{ [7, 8][ti.index] + 1 }}", item_policy=TOLERANT)
        templated = templated.iterate(x=range(3)).output
        shown(zipped=zipped, templated=templated)
        failures(zipped, templated)

    an_error_in_a_map_or_a_template_belongs_to_its_index()


def test_an_error_in_a_map_or_a_template_belongs_to_its_index(run):
    assert run.xcom("shown") == {"zipped": "[(0, (0, 0)), (5, (5, 5))]", "templated": "[(0, '8'), (1, '9')]"}
    zipped, templated = run.xcom("failures")
    assert zipped == [[1, "IndexError: one"], [2, "KeyError: 'two'"], [4, "StopIteration"]]
    assert templated == [[2, "UndefinedError: list object has no element 2"]]


if in_dag_file():

    @dag
    def literal_items_are_templates_and_upstream_values_are_not():
        texts = ["{{ 1 + 1 }}", "query.sql", "line\n", ["{{ 2 + 2 }}"]]
        upstream = give(literal(texts))
        shown(
            literal=Echo.partial(task_id="literal").iterate(x=texts).output,
            upstream=Echo.partial(task_id="upstream", shared=upstream).iterate(x=upstream).output,
            decorated=named(echo, "decorated").partial(a="{{ ti.index }}").iterate(b=texts),
            rows=Echo.partial(task_id="rows").iterate_kwargs(upstream.map(lambda x: {"x": x})).output,
        )

    literal_items_are_templates_and_upstream_values_are_not()


def test_literal_items_are_templates_and_upstream_values_are_not(run):
    texts = ["{{ 1 + 1 }}", "query.sql", "line\n", ["{{ 2 + 2 }}"]]
    assert run.xcom("shown") == {
        "literal": repr(["2", "select 1", "line", ["4"]]),
        "upstream": repr([(text, texts) for text in texts]),
        "decorated": repr([("0", "2"), ("1", "query.sql"), ("2", "line"), ("3", ["4"])]),
        "rows": repr(texts),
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
