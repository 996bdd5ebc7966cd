"""
A Dag of generated tasks. Each case is a signature, some options and some items, and runs in each of `WAYS`.

``TASKITER_TEST_SEED`` and ``TASKITER_TEST_CASES`` in the environment of pytest choose other cases, or more of them.
"""

import functools
import inspect
import json
import logging
import os
import random
import sys
from pathlib import Path

from airflow.providers.standard.decorators.python import _PythonDecoratedOperator
from airflow.sdk import DAG, Asset, get_current_context, task
from airflow.sdk.bases.decorator import task_decorator_factory
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from taskiter_runner import ItemPolicy

SEED, CASES = 0, 6
ITEMS = 24
WAYS = [(path, place) for path in ("general", "fast") for place in ("thread", "loop", "process")]
OUT = Asset("generated_out")


class General(_PythonDecoratedOperator):
    """No subclass takes the fast path."""


class Chatty:
    """It logs when it is fingerprinted, which is before its item runs."""

    def __getstate__(self):
        logging.getLogger("airflow.task").warning("being described")
        return {}

    def __repr__(self):
        return "Chatty()"


def note(*words):
    with Path(os.environ["AIRFLOW_HOME"], f"generated-{os.environ['AIRFLOW_CTX_TASK_ID']}").open("a") as file:
        file.write(json.dumps(words) + "\n")


def shown(value):
    if isinstance(value, dict) and "dag" in value:
        return [sorted(value), value.get("x"), repr(value.get("extra")), repr(value.get("shared"))]
    return value.index if hasattr(value, "xcom_pull") else getattr(value, "task_id", None) or repr(value)


def callback(context):
    ti = context["ti"]
    note("callback", ti.index, context["x"], repr(context.get("exception")), ti.xcom_pull(key="own"))


def fail_once(x):
    if not (store := get_current_context()["task_state_store"]).get("tried"):
        store.set("tried", True)
        raise ConnectionError(x)
    return {"tried": x}


def look_around(x, given):
    context = get_current_context()
    operator, ti = context["task"], context["ti"]
    about = [ti.map_index, ti.task is operator, operator.retries, sorted(operator.op_kwargs), context["params"]]
    note("context", x, shown(context), about, [each.name for each in operator.inlets], context["map_index_template"])


def change_values(x, given):
    for name in ("shared", "extra"):
        if isinstance(given.get(name), list):
            given[name].append(x)


def raising(error):
    def end(x):
        raise error(x)

    return end


ACTIONS = [
    look_around,
    change_values,
    lambda x, given: print("printed", x),
    lambda x, given: get_current_context()["ti"].xcom_push("own", (x,)),
    lambda x, given: get_current_context()["params"]["seen"].append(x),
    lambda x, given: get_current_context().update(nickname=f"nick {x}"),
    lambda x, given: get_current_context()["outlet_events"][OUT].extra.update(x=x),
]
ENDS = [
    *(lambda x: None, lambda x: x, lambda x: (x, {x}), lambda x: {"a": x, "b": None}, lambda x: {x: x}),
    *(lambda x: object(), lambda x: OUT, lambda x: [Asset("generated_more"), x], fail_once),
    *map(raising, (ValueError, AirflowSkipException, AirflowFailException)),
]
EXTRAS = [1.5, "text", "line\n", "{{ ti.index }}", [[1]], Asset("generated_in"), Chatty()]


def behave(script, given):
    x, frame, callers = given["x"], sys._getframe(), set()
    while frame := frame.f_back:
        callers.add(frame.f_code.co_filename)
    note("is direct", not any(file.endswith("operators/python.py") for file in callers))
    actions, end = script[x]
    for action in actions:
        action(x, given)
    note("arguments", {name: shown(value) for name, value in given.items()})
    return end(x)


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    @functools.wraps(function)
    async def async_wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return async_wrapper if inspect.iscoroutinefunction(function) else wrapper


CHOICES = {
    "own": ["x, shared='unset', extra=None", "*, x, shared='unset', extra=None", "x, extra=None, *, shared='unset'"],
    "asked": ["", "", ", ti=None", ", params=None, task=None, run_id=None", ", **context", ", ti=None, **context"],
    "returns": ["", "", " -> dict"],
    "wrap": [wrapped, lambda function: function],
    "partial": [{}, {"shared": [0]}, {"shared": "{{ run_id }}"}, {"shared": Asset("generated_shared")}],
    "names": [{"map_index_template": "{{ x }} {{ nickname | default('') }}"}, {"map_index_template": "{{ x }}"}, {}],
    "pushes": [{}, {}, {}, {"do_xcom_push": False}],
    "assets": [{}, {"outlets": [OUT], "inlets": [Asset("generated_declared")]}],
    "callbacks": [{}, {f"on_{event}_callback": callback for event in ("success", "failure", "skipped")}],
    "width": [{"task_concurrency": 1}, {"task_concurrency": 3}],
    "label": [{}, {}, {"label": "x={x}"}],
    "retries": [{}, {"retries": 1, "retry_delay": 0}],
    "timeout": [{}, {}, {"timeout": 200}],
}


def dealt(rng, values, count):
    """Each value comes up before any does again, so that even a few cases use them all."""
    return [value for _ in range(0, count, len(values)) for value in rng.sample(values, len(values))][:count]


def cases(rng):
    columns = {name: dealt(rng, values, CASES) for name, values in CHOICES.items()}
    for row in zip(*columns.values(), strict=True):
        extras = dealt(rng, [{}, {}, *({"extra": extra} for extra in EXTRAS)], ITEMS)
        script = [(rng.sample(ACTIONS, rng.choice([0, 0, 1, 2, 4])), end) for end in dealt(rng, ENDS, ITEMS)]
        rows = [{"x": x, **extra} for x, extra in enumerate(extras)]
        yield dict(zip(columns, row, strict=True), rows=rows, script=script)


def iterated(case, name, path, place):
    space = {"behave": functools.partial(behave, case["script"]), "__name__": __name__}
    head = f"{'async ' * (place == 'loop')}def work({case['own']}{case['asked']}){case['returns']}"
    exec(f"{head}: return behave(locals())", space)
    policy = case["label"] | case["retries"] | case["timeout"] | ({"run_in": place} if place == "process" else {})
    target = task_decorator_factory(
        case["wrap"](space["work"]),
        decorated_operator_class=General if path == "general" else _PythonDecoratedOperator,
        task_id=name,
        item_policy=ItemPolicy(tolerated_failures="100%", **policy),
        **(case["names"] | case["pushes"] | case["assets"] | case["callbacks"] | case["width"]),
    )
    return target.partial(**case["partial"]).iterate_kwargs(case["rows"])


@task(trigger_rule="all_done", multiple_outputs=False)
def results(names, ti):
    def all_about(values):
        return values if values is None else [repr(list(values.items())), repr(values.failures)]

    return {name: [all_about(ti.xcom_pull(name, key=key)) for key in ("return_value", "own", "a")] for name in names}


with DAG("generated", params={"seen": []}):
    outputs = [
        iterated(case, f"case{number}_{path}_{place}", path, place)
        for number, case in enumerate(cases(random.Random(SEED)))
        for path, place in WAYS
    ]
    outputs >> results([output.operator.task_id for output in outputs])
