from collections import Counter

from taskiter_supervisor.holds import Hold, Usage

PULSE = 0
WAITS, COMPUTES, SLEEPS = Usage(200, 0.01), Usage(0, 1.0), Usage(0, 0.0)


def held_after(*seconds):
    """Each is what every thread has used in one second, the pulse's first."""
    hold, wakes, cpu = Hold(PULSE), Counter(), Counter()
    for now, threads in enumerate([[SLEEPS] * len(seconds[0]), *seconds]):
        for thread, used in enumerate(threads):
            wakes[thread] += used.wakes
            cpu[thread] += used.cpu_seconds
        hold.look(now, {thread: Usage(wakes[thread], cpu[thread]) for thread in wakes})
    return hold.seconds


def test_a_hold_counts_whether_its_thread_computes_or_sleeps():
    assert held_after(*[[WAITS, WAITS, COMPUTES]] * 5) == 5
    assert held_after(*[[WAITS, WAITS, SLEEPS]] * 5) == 5


def test_a_process_that_is_starved_of_cpu_holds_nothing():
    assert held_after(*[[Usage(1, 0), Usage(1, 0), SLEEPS]] * 30) == 0


def test_a_hold_starts_anew_when_another_thread_gets_the_gil():
    for holds in (COMPUTES, SLEEPS, Usage(150, 0.25)):
        assert held_after(*[[WAITS, COMPUTES, WAITS]] * 5, [WAITS, WAITS, holds], [WAITS, WAITS, SLEEPS]) == 1


def test_a_thread_that_gets_the_gil_between_two_looks_is_noticed():
    late = Usage(70, 0.0)
    assert held_after(*[[WAITS, SLEEPS, WAITS]] * 5, [WAITS, SLEEPS, late], *[[WAITS, SLEEPS, SLEEPS]] * 2) == 1


def test_among_many_busy_threads_the_pulse_may_miss_many_turns():
    assert held_after(*[[WAITS] * 200] * 20) == 0


def test_threads_that_compute_without_the_gil_do_not_hide_a_hold():
    assert held_after(*[[WAITS, COMPUTES, COMPUTES, COMPUTES]] * 5) == 5
