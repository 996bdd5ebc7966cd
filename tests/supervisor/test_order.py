import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskiter_supervisor.order import Access, Kind, Order

XCOM = {"dag_id": "d", "run_id": "r", "task_id": "t", "key": "k"}


def access(type, **fields):
    return Access.of({"type": type, **fields})


@pytest.mark.parametrize(
    ("first", "second", "in_order"),
    [
        (access("GetVariable", key="a"), access("GetVariable", key="a"), False),
        (access("PutVariable", key="a"), access("PutVariable", key="b"), False),
        (access("PutVariable", key="a"), access("SetTaskStateStore", key="a"), False),
        (access("PutVariable", key="a"), access("DeleteVariable", key="a"), True),
        (access("PutVariable", key="a"), access("GetVariableKeys"), True),
        (access("SetXCom", **XCOM), access("SetXCom", **XCOM | {"key": "other"}), False),
        (access("SetXCom", **XCOM, map_index=3), access("GetXComSequenceSlice", **XCOM), True),
        (access("ClearTaskStateStore"), access("SetTaskStateStore", key="a"), True),
        (access("SetAssetStateStoreByName", name="n", key="a"), access("GetAssetStateStoreByUri", key="a"), True),
        (access("TriggerDagRun", dag_id="d", run_id="1"), access("TriggerDagRun", dag_id="d", run_id="2"), False),
        (access("TriggerDagRun", dag_id="d", run_id="1"), access("GetDRCount", dag_id="d"), True),
        (access("GetConnection", conn_id="c"), access("SucceedTask"), True),
        (access("GetConnection", conn_id="c"), access("AddedInALaterAirflow"), True),
    ],
)
def test_only_requests_that_could_see_each_other_wait(first, second, in_order):
    assert first.conflicts_with(second) == second.conflicts_with(first) == in_order


@pytest.mark.parametrize("body", [None, {}, {"type": ["GetVariable"]}, {"type": "AddedInALaterAirflow"}])
def test_a_body_of_no_known_type_is_served_the_stock_way(body):
    assert Access.of(body).kind is Kind.UNKNOWN


requests = st.tuples(
    st.sampled_from(["GetTaskStateStore", "SetTaskStateStore", "ClearTaskStateStore", "SucceedTask"]),
    st.sampled_from("ab"),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(requests | st.integers(0, 9), min_size=4))
def test_any_order_of_finishing_gives_the_answers_of_serving_one_at_a_time(steps):
    made = [(number, *step) for number, step in enumerate(steps) if isinstance(step, tuple)]

    def serve(store, answers, number, type, key):
        if type == "SetTaskStateStore":
            store[key] = number
        elif type == "ClearTaskStateStore":
            store.clear()
        answers[number] = {"GetTaskStateStore": store.get(key), "SucceedTask": sorted(answers)}.get(type)

    expected, found = ({}, {}), ({}, {})
    for request in made:
        serve(*expected, *request)
    order, running = Order(), []
    for number, step in enumerate([*steps, *[7] * len(made)]):
        if isinstance(step, tuple):
            turn = order.add((number, *step), access(step[0], key=step[1]))
            running += [] if turn.waits_for else [turn]
        elif running:
            turn = running.pop(step % len(running))
            serve(*found, *turn.request)
            running += order.finish(turn)
    assert found == expected
    assert not any(order)


def test_a_request_dropped_before_its_turn_never_starts_and_holds_up_nothing():
    order = Order()
    write = order.add("write", access("PutVariable", key="a"))
    read = order.add("read", access("GetVariable", key="a"))
    order.add("end", access("SucceedTask"))
    assert order.finish(read) == []
    assert [turn.request for turn in order.finish(write)] == ["end"]
