from types import SimpleNamespace

import pytest

from taskiter_comms import last_words, pulse
from taskiter_supervisor import watchdog
from taskiter_supervisor.holds import Usage


@pytest.fixture
def complaint_after(monkeypatch):
    """Watch a made-up task for so many seconds, with a limit of 10 s on a hold and a deadline at 60 s."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(watchdog, "_usage_by_thread", lambda thread, _, now: {thread: Usage(200 * now, 0)})

    def watch(seconds, *, beats_until=0, words=lambda now: ["work[0]"], abandoned=b""):
        clock.now = 0
        with last_words.new_file(pulse.LINES) as file:
            dog = watchdog.Watchdog(0, file, pulse.Limits((10, "too long"), (60, "too late")))
            for clock.now in range(1, seconds + 1):
                file.seek(0)
                file.write((b"7 %d" % min(clock.now, beats_until)).ljust(last_words.LINE_BYTES, b"\0") + abandoned)
                file.flush()
                if complaint := dog.complaint(lambda: words(clock.now)):
                    return complaint
        return None

    return watch


def test_a_hold_is_ended_only_once_it_is_longer_than_the_limit(complaint_after):
    assert complaint_after(40, beats_until=30) is None
    assert complaint_after(45, beats_until=30) == "too long"


def test_a_task_that_answers_is_left_to_its_own_timeouts(complaint_after):
    assert complaint_after(100, beats_until=100) is None


def test_items_that_come_and_go_do_not_add_up_to_one_hold(complaint_after):
    assert complaint_after(50, words=lambda now: [f"work[{now // 9}]"]) is None


def test_while_no_item_runs_only_the_deadline_counts(complaint_after):
    assert complaint_after(60, words=lambda now: []) is None
    assert complaint_after(65, words=lambda now: []) == "too late"


def test_an_abandoned_thread_counts_as_an_item(complaint_after):
    assert complaint_after(15, words=lambda now: [], abandoned=b"abandoned") == "too long"
