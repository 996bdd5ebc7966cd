"""What a group's next try keeps, in the cases that no generated one has."""

import itertools

import pytest
from airflow.sdk import get_current_context, task, task_group
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, resource, source

from .play import stage
from .tries import KILLED, Tries, die
from .worker import current_process


@pytest.fixture(scope="module", autouse=True)
def _stage():
    with stage():
        yield


@pytest.fixture
def tries():
    return Tries()


def group(function, **options):
    return task_group(group_id="work", task_concurrency=1, default_args={"retries": 3}, **options)(function)


def step(function, **options):
    return task(function, task_concurrency=1, retries=0, **options)


def test_an_item_that_was_in_flight_at_a_kill_goes_on_at_its_step_and_value(tries):
    calls = []

    def split(x):
        calls.append("split")
        return [1, 2, 3, 4]

    def embed(chunk):
        if (chunk, tries.number) == (3, 1):
            die()
        else:
            calls.append(chunk)
        return -chunk

    def define():
        return group(
            lambda x: step(lambda all: calls.append(all), task_id="store")(step(embed).iterate(chunk=step(split)(x)))
        ).iterate(x=[0])

    tries.run(define, KILLED)
    assert tries.run(define).state == "success"
    assert calls == ["split", 1, 2, 3, 4, [-1, -2, -3, -4]]


def test_a_finished_call_does_not_count_for_another_value_in_its_place(tries):
    stored = []

    def embed(chunk):
        assert chunk != "bad"
        return chunk, tries.number

    def work(x):
        lists = {1: ["a", "b", "bad"], 2: ["a", "c", "b"]}
        chunks = step(lambda: lists[tries.number], task_id="split", do_xcom_push=False)()
        step(lambda all: stored.extend(all), task_id="store")(step(embed).iterate(chunk=chunks))

    tries.run(lambda: group(work).iterate(x=[0]))
    tries.run(lambda: group(work).iterate(x=[0]))
    assert stored == [("a", 1), ("c", 2), ("b", 2)]


@pytest.mark.parametrize("case", ["sent", "taken", "in memory", "in memory, and the next step fails"])
def test_a_steps_source_that_leaves_out_what_it_gave_fails_the_item_in_every_try(tries, case):
    unsent = [1, 2]

    @source
    def outbox():
        yield from [unsent.pop(0) for _ in unsent[1:]] if case == "taken" else list(unsent)

    def send(row):
        assert case.endswith("fails") or (row, tries.number) != (1 if case == "taken" else 2, 1)
        unsent[:] = [each for each in unsent if each != row]

    def store(sent):
        assert tries.number > 1

    def define():
        sending = step(send, do_xcom_push="memory" not in case)
        return group(lambda x: step(store)(sending.iterate(row=outbox()))).iterate(x=[0])

    tries.run(define)
    assert all("its source no longer gives" in str(tries.run(define).error) for _ in range(2))


def test_a_step_runs_again_if_a_resource_may_have_lost_its_work(tries):
    calls = []

    @resource(buffered=True)
    def writer():
        yield

    def last(_):
        if tries.number == 1:
            die()

    def work(x):
        read = step(lambda x: calls.append("read"), task_id="read")(x)
        step(last)(step(lambda _, out: calls.append("write"), task_id="write")(read, writer()))

    tries.run(lambda: group(work).iterate(x=[0]), KILLED)
    assert tries.run(lambda: group(work).iterate(x=[0])).state == "success"
    assert calls == ["read", "write", "write"]


def test_an_item_starts_anew_if_a_step_has_cleaned_up_after_work_that_is_lost(tries):
    staged, loaded = set(), []

    @resource(buffered=True)
    def writer():
        yield

    def clean(x, _):
        staged.discard(x)
        if (x, tries.number) == (2, 1):
            die()

    def work(x):
        put = step(lambda x: staged.add(x), task_id="put")(x)
        load = step(lambda x, _, out: loaded.append((tries.number, x in staged)), task_id="load")
        step(clean)(x, load(x, put, writer()))

    tries.run(lambda: group(work).iterate(x=[1, 2]), KILLED)
    assert tries.run(lambda: group(work).iterate(x=[1, 2])).state == "success"
    assert loaded[2] == (2, True)


def test_two_values_that_change_each_time_are_not_made_again_for_ever(tries):
    made = itertools.count()

    def download():
        number = next(made)
        assert number < 9
        return number

    def compare(value, summary, fails):
        assert tries.number > fails

    def work(x):
        a, b = (step(download, do_xcom_push=False)() for _ in "ab")
        summary = step(lambda value: value, task_id="summary")
        step(compare)(a, summary(b), True)
        step(compare)(b, summary(a), False)

    tries.run(lambda: group(work).iterate(x=[0]))
    assert tries.run(lambda: group(work).iterate(x=[0])).state == "success"


@pytest.mark.parametrize("edit", ["none", "argument", "input", "wiring", "function", "added step", "returned step"])
def test_no_step_is_kept_after_an_edit_that_could_change_its_value(tries, edit):
    calls = []

    def first(x, factor):
        calls.append(x * factor)
        return x

    def other(x, factor):
        return first(x, factor)

    def last(_):
        assert tries.number > 1

    def define():
        now = edit if tries.instance.state else "none"

        def work(x, y):
            function = other if now == "function" else first
            made = step(function, task_id="first")(y if now == "wiring" else x, 2 if now == "argument" else 1)
            ended = step(last)(step(lambda x: x, task_id="added")(made) if now == "added step" else made)
            return made if now == "returned step" else ended

        return group(work).iterate(x=[5 if now == "input" else 1], y=[3])

    tries.run(define)
    assert tries.run(define).state == "success"
    assert len(calls) == (1 if edit == "none" else 2)


@pytest.mark.parametrize(("argument", "expected"), [("{{ ti.map_index }}", ["0", "1"]), ("ask", [0, 1]), ("plain", [])])
def test_a_keyed_item_that_moves_keeps_its_steps_unless_they_may_have_used_its_index(tries, argument, expected):
    again = []

    def first(text):
        text = get_current_context()["ti"].map_index if text == "ask" else text
        again.extend([text] * (tries.number > 1))

    def last(_):
        assert tries.number > 1

    def define():
        items = ["b", "a"] if tries.instance.state else ["a", "b"]
        return group(lambda x: step(last)(step(first)(argument)), item_policy=ItemPolicy(key="{x}")).iterate(x=items)

    tries.run(define)
    assert (tries.run(define).state, again) == ("success", expected)


def test_a_step_finds_its_remote_job_again_unless_a_step_before_it_has_run_again(tries):
    found = []

    def flaky():
        assert tries.number > 2

    def submit(task_state_store, ti):
        found.append((ti.task_id, task_state_store.get("job")))
        task_state_store.set("job", tries.number)
        assert tries.number > 1

    def work(x):
        step(submit, task_id="alone")()
        step(flaky)() >> step(submit, task_id="after", trigger_rule="all_done")()

    tries.run(lambda: group(work).iterate(x=[0]))
    found.clear()
    tries.server.clear([tries.instance], keep_state=True)
    tries.run(lambda: group(work).iterate(x=[0]))
    assert dict(found) == {"work.alone": 1, "work.after": None}


@pytest.mark.parametrize("case", ["retry", "clear", "kill"])
def test_a_try_does_not_go_on_from_what_a_step_has_cleaned_up(tries, case):
    staged, loaded = [], []

    def stage(x, task_state_store):
        if task_state_store.get("job") is None:
            staged.append(x)
            task_state_store.set("job", x)

    def load(_):
        if case == "kill":
            current_process().be_slow()
            current_process().be_slow()
        assert tries.number > 1 or case == "kill"
        loaded[:] = staged

    def clean():
        staged.clear()
        if (case, tries.number) == ("kill", 1):
            current_process().kill()

    def work(x):
        (loading := step(load)(step(stage)(x))) >> step(clean, trigger_rule="all_done")()
        return loading

    tries.run(lambda: group(work).iterate(x=[7]), KILLED if case == "kill" else None)
    tries.server.clear([tries.instance] * (case == "clear"), keep_state=True)
    assert (tries.run(lambda: group(work).iterate(x=[7])).state, loaded) == ("success", [7])


def test_an_item_stays_failed_while_a_value_in_memory_can_not_be_had_again(tries):
    def read():
        if tries.number > 1:
            raise AirflowSkipException
        return 1

    def load(value):
        assert tries.number > 1

    def define():
        return group(lambda x: step(load)(step(read, do_xcom_push=False)())).iterate(x=[0])

    tries.run(define)
    assert all("was skipped when it ran again" in str(tries.run(define).error) for _ in range(2))


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("shape", ["fork", "iterating", "followed"])
def test_results_of_two_values_in_memory_are_never_joined(tries, shape, changes):
    joined, calls = [], []

    def read(value, page):
        calls.append(page)
        assert (page, tries.number) != (2, 1)
        return value

    def work(x):
        value = step(lambda: tries.number if changes else 2, task_id="download", do_xcom_push=False)()
        same = step(lambda x: x, task_id="same")
        both = [same(step(read)(value, 1)), step(read)(value, 2)] if shape == "fork" else None
        if shape == "followed":
            value >> (first := step(lambda: read(tries.number if changes else 2, 1), task_id="first")())
            both = [first, step(read)(value, 2)]
        step(lambda both: joined.extend(both), task_id="join")(
            both or step(read).partial(value=value).iterate(page=[1, 2])
        )

    tries.run(lambda: group(work).iterate(x=[0]))
    assert tries.run(lambda: group(work).iterate(x=[0])).state == "success"
    assert (joined, calls.count(1)) == ([2, 2], 1 + changes)


@pytest.mark.parametrize("way", ["variable", "closure"])
def test_every_item_runs_again_once_what_a_step_writes_to_has_changed(tries, way, monkeypatch):
    written = []

    def load(x, table):
        assert (x, tries.number) != (2, 1)
        written.append((table, x))

    def work(x, table):
        step(lambda x, named: load(x, named or table), task_id="load")(x, "{{ var.value.table }}" * (way == "variable"))

    for table in ("old", "new"):
        monkeypatch.setenv("AIRFLOW_VAR_TABLE", table)
        tries.run(lambda: group(work).partial(table=table * (way == "closure")).iterate(x=[1, 2]))  # noqa: B023
    assert written == [("old", 1), ("new", 1), ("new", 2)]


def test_after_a_kill_an_item_starts_anew_if_a_step_may_have_removed_what_an_earlier_one_made(tries):
    files, loaded = {}, []

    def download(x):
        files[path := f"file{x}"] = x
        return path

    def load(path):
        current_process().be_slow()
        current_process().be_slow()
        loaded[:] = [files.get(path)]

    def remove(path, _):
        files.pop(path, None)
        if tries.number == 1:
            current_process().kill()

    def work(x):
        step(remove)(path := step(download)(x), step(load)(path))

    tries.run(lambda: group(work).iterate(x=[7]), KILLED)
    assert (tries.run(lambda: group(work).iterate(x=[7])).state, loaded) == ("success", [7])


@pytest.mark.parametrize("kind", [dict, set])
@pytest.mark.parametrize("shape", ["fork", "iterating"])
def test_nor_are_results_of_two_orders_of_one_value_in_memory_joined(tries, shape, kind):
    joined = []

    def download():
        return {"rows": kind(dict.fromkeys([0, 8] if tries.number == 1 else [8, 0]))}  # They collide in a set.

    def read(value, page):
        assert (page, tries.number) != (2, 1)
        return list(value["rows"])

    def work(x):
        value = step(download, do_xcom_push=False)()
        both = [step(read)(value, 1), step(read)(value, 2)] if shape == "fork" else None
        step(lambda both: joined.extend(both), task_id="join")(
            both or step(read).partial(value=value).iterate(page=[1, 2])
        )

    tries.run(lambda: group(work).iterate(x=[0]))
    assert (tries.run(lambda: group(work).iterate(x=[0])).state, joined) == ("success", [[8, 0], [8, 0]])
