"""What a rerun announces."""

from taskiter_runner.report.rerun.unchosen import Unchosen, unchosen_in
from taskiter_runner.storage.notes import Note

from taskiter_runner.core import fingerprint
from taskiter_runner.report.rerun.plan import InstancePlan, Plan
from taskiter_runner.storage import notes
from taskiter_runner.storage.results.entries import Entries, Entry
from taskiter_runner.storage.results.format import VERSION, Handle, Page, Part


def entries_of(*items):
    """Each is a fingerprint and a note."""
    lines = [f"{digest:x} {notes.encode([note])[0]}" for digest, note in items]
    page = Page(version=VERSION, name="notes.0", runs=[(0, len(lines))], values="\n".join(lines))
    part = Part(task_id="work", name="notes", counts=[len(lines)], firsts=[0], inline=[page])
    return Entries(Handle(VERSION, "d", "r", "work", len(lines), [], [], {"success": [part]}), fetch=None)


def test_the_rest_of_a_call_and_items_without_a_fingerprint_are_counted():
    first, second, of_another_try = Note(1, call=(0, 3)), Note(1, call=(3, 2)), Note(2, call=(0, 2))
    entries = entries_of(*[(7, note) for note in [first] * 3 + [second] * 2 + [of_another_try] * 2 + [Note(1)]])
    assert unchosen_in(entries, range(8), {1}) == Unchosen(in_calls=2)
    assert unchosen_in(entries, range(8), {0, 1, 4}) == Unchosen(in_calls=2)
    assert unchosen_in(entries, range(8), {7}) == Unchosen()

    entries = entries_of((0, second), (7, second), (fingerprint.joined(9, 0), Note(1)), (16, Note(1)), (0, Note(1)))
    assert unchosen_in(entries, range(5), {4}) == Unchosen(without_fingerprint=2, in_calls=1)


def test_a_count_that_is_not_certain_says_so_and_why():
    part = InstancePlan({}, object(), chosen=1, unfinished=2, first=[Entry(3, "failed", Note())])
    assert Plan("work", [part], {}, []).lines()[:3] == [
        "1 item of work will run again:",
        "  work[3], failed",
        "2 unfinished items of work will run.",
    ]
    part.why_more, part.why_fewer, part.unchosen = ["it may grow"], "some", Unchosen(in_calls=3)
    said = "\n".join(Plan("work", [part], {}, []).lines())
    assert said.startswith("At least 1 item of work") and "More may run: it may grow." in said
    assert "will run, except some." in said and "3 other items will run too" in said
