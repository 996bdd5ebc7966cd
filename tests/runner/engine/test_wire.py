import pickle

from taskiter_runner.engine.processes import wire


def make_dag():
    class Row:
        pass

    return lambda: Row


def test_a_worker_that_parses_again_takes_a_local_class_for_that_of_the_same_dag(monkeypatch):
    monkeypatch.setattr(wire, "_classes", {})
    monkeypatch.setattr(wire, "_numbers", {})
    in_task = make_dag()
    names, sent = wire.name_classes(in_task), wire.dumps(in_task()())
    _another, in_worker = make_dag(), make_dag()
    wire.match_classes(names, in_worker)
    assert type(pickle.loads(sent)) is in_worker()
