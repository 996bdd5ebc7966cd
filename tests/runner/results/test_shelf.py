from types import SimpleNamespace

import pytest
from taskiter_runner.storage.results.pages import Pages

from taskiter_runner.storage import rows
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.results import shelf as shelves


class Stored(dict):
    """Stands in for `XComWriter`."""

    ti = SimpleNamespace(task_id="work")

    def put(self, key, value, keep):
        self[key] = value


@pytest.fixture
def shelf(monkeypatch):
    monkeypatch.setattr(shelves, "SECTION_ROWS", 10)
    ledger, stored = Ledger(range(100)), Stored()
    shelf = shelves.Shelf("success", ledger, stored, may_inline=False)

    def finish(indexes, value="1"):
        written = [f"{rows.write(index, 7, value, None)}{rows.SEPARATOR}[1]" for index in indexes]
        ledger.append(indexes, ["success"] * len(written), written)

    def values():
        shelf.refresh(ledger.places)
        return list(Pages(shelf.parts("values"), lambda _, key: stored[key]).items())

    return SimpleNamespace(finish=finish, values=values, stored=stored, work_ahead=shelf.work_ahead)


def test_values_are_in_index_order_however_the_items_finished(shelf):
    finished = []
    for indexes in ([50, 3], range(60, 95), [0, 99], range(4, 50), [1]):
        shelf.finish(indexes)
        shelf.work_ahead()
        finished += indexes
        assert shelf.values() == [(index, "1") for index in sorted(finished)]


def test_only_the_section_with_a_new_row_is_written_again(shelf):
    shelf.finish(range(100))
    shelf.work_ahead()
    assert len(shelf.stored) == 20  # The values and the notes of each section.
    shelf.finish([42], "2")
    assert shelf.values() == [(index, "2" if index == 42 else "1") for index in range(100)]
    assert len(shelf.stored) == 22
