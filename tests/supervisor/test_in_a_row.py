from taskiter_conformance.protocol.in_a_row import held_after_each


def test_a_worker_gains_no_threads_or_descriptors_from_iterated_tasks(stack):
    first, *later = held_after_each(stack, 4)
    assert first.threads == 1
    assert later == [first] * 3
