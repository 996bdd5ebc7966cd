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


@dag
def empty_input_skips_and_a_scalar_is_refused():
    named(give, "after")(named(echo, "empty").iterate(a=[1], b=named(give, "nothing")([])))
    named(echo, "text").iterate(a=[1], b=named(give, "string")("abc"))


@dag
def a_lazy_inner_input_is_read_once():
    @task
    def wide(x):
        return str(x) + os.urandom(50_000).hex()

    @task(task_concurrency=2)
    def first_digit(outer, inner):
        return f"{outer}{inner[0]}"

    shown(result=first_digit.iterate(outer=["a", "b", "c"], inner=wide.iterate(x=range(10))))


every_kind_of_source_gives_its_items()
an_error_in_a_map_or_a_template_belongs_to_its_index()
literal_items_are_templates_and_upstream_values_are_not()
empty_input_skips_and_a_scalar_is_refused()
a_lazy_inner_input_is_read_once()
