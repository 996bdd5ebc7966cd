import itertools
import json
from collections import Counter
from unittest import mock

import pytest

from taskiter_runner.core.block import Block
from taskiter_runner.core.outcome_block import HAS_PUSHES, STATES, SUCCESS, OutcomeBlock
from taskiter_runner.core.packing import TooLarge
from taskiter_runner.storage.checkpoints import checkpoint, stream
from taskiter_runner.storage.checkpoints.resumption import Resumption
from taskiter_runner.storage.checkpoints.trust import Try
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.resuming.resolve import Resolver
from taskiter_runner.storage.resuming.stored import StoredOutcomes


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
        self.stored = StoredOutcomes(range(items))
        this_try = Try(next(storage.tries), this_round, expected, inputs, code, **of_try)
        self.checkpoint = Resumption(storage, self.ledger, self.stored, this_try, lambda: None).run(rerun)
        kept = self.resolve(Block([*range(items)], fingerprints=[index + fingerprints for index in range(items)]))
        self.states = {index: STATES[self.stored.states[row]] for index, row in kept.items()}
        self.ledger.index.set(list(kept), [self.stored.states[row] for row in kept.values()], kept.values())
        self.kept = set(kept)

    def resolve(self, block):
        """Return the rows of the items that are kept, by index."""
        block.stored_rows = self.stored.rows_for(block)
        kept = Resolver(self.stored, is_batched=False).resolve(block).kept
        return dict(zip(kept.indexes, kept.stored_rows, strict=True))

    def finish(self, indexes, value='"value"', pushed=None, **columns):
        indexes, size = list(indexes), len(indexes)
        block = OutcomeBlock(indexes, [SUCCESS] * size, [i + 1 for i in indexes], values=[value] * size, **columns)
        if pushed:
            block.pushes, block.flags = [pushed] * size, [HAS_PUSHES] * size
        self.ledger.index.set(indexes, block.states, self.ledger.append(block))
        return self

    def save(self):
        self.checkpoint.save(self.ledger.file.end)
        return self

    def save_in_chunks(self, *sizes):
        """Store so many rows in a chunk each, and a header that counts those."""
        with mock.patch.object(stream, "GROWS_TO", 0), mock.patch.object(checkpoint, "_SECONDS_BETWEEN_COUNTS", 0):
            for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
                self.finish(range(start, stop)).save()
            self.checkpoint.begin()
        return self

    def key_of(self, number):
        """Return that of one of its own chunks."""
        return self.checkpoint._writer.stream.key(number)

    @property
    def values(self):
        blocks = self.ledger.in_order(None, "values")
        return {index: value for each in blocks for index, value in zip(each.indexes, each.filled(each.values))}  # noqa: B905


@pytest.fixture(params=[False, True], ids=["database", "objects"])
def storage(request):
    return FakeStorage(request.param)


@pytest.fixture
def new_try(storage):
    return lambda **options: OneTry(storage, **options)


@pytest.fixture
def warnings(monkeypatch):
    """What the package has warned of."""
    seen = []
    monkeypatch.setattr(stream.log, "warning", lambda message, *values: seen.append(message % values))
    return seen
