DAGS = ["dags/inputs.py", "dags/helpers.py", "dags/query.sql"]


def test_every_kind_of_source_gives_its_items(run):
    assert run.xcom("shown") == {
        "product": "[(10, 'm'), (10, 'n'), (20, 'm'), (20, 'n')]",
        "dicts": "[(('k', 1), ('p', None)), (('l', 2), ('p', None))]",
        "combined": "[(1, 'm', '10'), (2, 'n', '20'), (3, 0, 0), 'k', 'l']",
        "rows": "[(1, [1, 2, 3]), ('{{ ds }}', 0)]",
        "mapped_rows": "[(<XComIterable of 2 from iterated>, 'm'), (<XComIterable of 2 from iterated>, 'n')]",
    }


def test_an_error_in_a_map_or_a_template_belongs_to_its_index(run):
    assert run.xcom("shown") == {"zipped": "[(0, (0, 0)), (5, (5, 5))]", "templated": "[(0, '8'), (1, '9')]"}
    zipped, templated = run.xcom("failures")
    assert zipped == [[1, "IndexError: one"], [2, "KeyError: 'two'"], [4, "StopIteration"]]
    assert templated == [[2, "UndefinedError: list object has no element 2"]]


def test_literal_items_are_templates_and_upstream_values_are_not(run):
    texts = ["{{ 1 + 1 }}", "query.sql", "line\n", ["{{ 2 + 2 }}"]]
    assert run.xcom("shown") == {
        "literal": repr(["2", "select 1", "line", ["4"]]),
        "upstream": repr([(text, texts) for text in texts]),
        "decorated": repr([("0", "2"), ("1", "query.sql"), ("2", "line"), ("3", ["4"])]),
        "rows": repr(texts),
    }


def test_empty_input_skips_and_a_scalar_is_refused(run):
    assert [run.states[task] for task in ("empty", "after", "text")] == ["skipped", "skipped", "failed"]
    assert "can't iterate over the argument 'b', which is of type str" in run.log("text")


def test_a_lazy_inner_input_is_read_once(run):
    assert run.xcom("shown") == {"result": repr([f"{outer}{inner}" for outer in "abc" for inner in range(10)])}
    pages = [key for key in run.xcom_keys("wide") if key.startswith("taskiter.page")]
    reads = sum(count for route, count in run.requests("first_digit").items() if route.endswith("/slice"))
    assert len(pages) > 1 and reads <= len(pages) + 2  # Two may be for the upstream's account of its tries.
