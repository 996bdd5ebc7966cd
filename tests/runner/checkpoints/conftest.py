import itertools
import json
from collections import Counter

import pytest
from taskiter_runner.storage.earlier import Earlier

from taskiter_runner.core.keys import Item
from taskiter_runner.core.packing import TooLarge
from taskiter_runner.storage import rows
from taskiter_runner.storage.checkpoints.checkpoint import Checkpoint
from taskiter_runner.storage.checkpoints.trust import Try
from taskiter_runner.storage.ledger import Ledger


class Killed(BaseException):
    pass


class FakeStorage:
    """A state store, and an XCom backend that may keep objects. ``fault(method, key)`` says how a call goes wrong."""

    Killed = Killed

    def __init__(self, holds_data_elsewhere):
        self.holds_data_elsewhere = holds_data_elsewhere
        self.keys, self.objects, self.calls = {}, {}, Counter()
        self.bytes_written = 0
        self.tries = itertools.count(1)
        self.heal()

    @property
    def checkpoint_keys(self):
        return [key for key in self.keys if key.startswith("taskiter.checkpoint")]

    def heal(self):
        self.fault = lambda method, key: None
        self.refuses = lambda text: False

    def get(self, key):
        return self._call("get", key, lambda: json.loads(self.keys.get(key, "null")))

    def set(self, key, value):
        self.bytes_written += len(text := json.dumps(value))
        if self.refuses(text):
            raise TooLarge("refused")
        self._call("set", key, lambda: self.keys.update({key: text}))

    def delete(self, key):
        self._call("delete", key, lambda: self.keys.pop(key, None))

    def store(self, name, value):
        if not self.holds_data_elsewhere:
            return value
        assert name not in self.objects
        self.objects[name] = value
        return name

    def load(self, stored):
        return self.objects.get(stored, stored) if isinstance(stored, str) else stored

    def purge(self, stored):
        self.objects.pop(stored, None)

    def _call(self, method, key, act):
        self.calls[method] += 1
        fault = self.fault(method, key)
        result = act() if fault in (None, "reply lost", "killed after") else None
        if fault:
            raise Killed if fault.startswith("killed") else ConnectionError(fault)
        return result


class OneTry:
    """A ledger and its checkpoint, resumed from a storage. Unless a test gives one, a fingerprint is the index + 1."""

    def __init__(
        self,
        storage,
        items=100,
        inputs="inputs",
        code="code",
        this_round="first",
        expected=False,
        fingerprints=1,
        rerun=None,
        **of_try,
    ):
        self.ledger = Ledger(range(items))
        self.earlier = Earlier(self.ledger)
        this_try = Try(next(storage.tries), this_round, expected, inputs, code, **of_try)
        self.checkpoint = Checkpoint(storage, self.ledger, self.earlier, this_try)
        self.checkpoint.resume(lambda: None, rerun)
        self.ledger.places = self.earlier.with_presumed(self.ledger.places, range(items))
        self.kept = {index for index in range(items) if self.kept_state(index, index + fingerprints)}

    def kept_state(self, index, fingerprint):
        return self.earlier.kept_state(Item(index, {}, ()), fingerprint)

    def finish(self, indexes, value='"value"', pushed=None):
        written = [rows.write(index, index + 1, value, pushed) for index in indexes]
        self.ledger.append(indexes, ["success"] * len(written), written)
        return self

    def save(self):
        self.checkpoint.save(self.ledger.end)
        return self

    def save_in_slots(self, *sizes):
        """Each size must be under half of the one before, or they are merged."""
        for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
            self.finish(range(start, stop)).save()
        return self

    @property
    def values(self):
        return {index: value for index, _, value, _ in (rows.read(row) for _, row in self.ledger.in_order())}


@pytest.fixture(params=[False, True], ids=["database", "objects"])
def storage(request):
    return FakeStorage(request.param)


@pytest.fixture
def new_try(storage):
    return lambda **options: OneTry(storage, **options)


@pytest.fixture
def warnings(monkeypatch):
    """What the package has warned of."""
    from taskiter_runner.storage.checkpoints.checkpoint import log

    seen = []
    monkeypatch.setattr(log, "warning", lambda message, *values: seen.append(message % values))
    return seen
