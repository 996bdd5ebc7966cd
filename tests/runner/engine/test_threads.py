import io
import threading
import time

import structlog

from taskiter_runner.engine.threads import FEW_THREADS, Congestion, Threads
from taskiter_runner.sdk.log_stream import threads_at_the_log


def fill(submit, count):
    """Submit jobs that block, and return once they all run, with the means to end them."""
    running, released = threading.Barrier(count + 1), threading.Event()
    jobs = [submit(lambda: (running.wait(60), released.wait(60))) for _ in range(count)]
    running.wait(60)
    return jobs, released


def test_long_jobs_get_a_thread_each_up_to_the_limit():
    threads = Threads(50)
    _, released = fill(threads.submit, 50)
    following = threads.submit(str, 1)
    assert threads.has_backlog
    released.set()
    assert following.result(60) == "1"


def test_brief_jobs_share_a_few_threads_until_they_turn_out_to_block():
    threads = Threads(50)
    _, released = fill(threads.submit_brief, FEW_THREADS)
    following = threads.submit_brief(str, 1)
    assert threads.has_backlog
    threads.count_all_as_long()
    assert following.result(60) == "1"
    released.set()


def test_jobs_that_queue_for_the_log_get_no_more_threads():
    threads, file = Threads(100), io.BytesIO()
    logger, others = structlog.BytesLogger(file), threads_at_the_log()
    _, released = fill(threads.submit_brief, 2)
    with structlog._output.WRITE_LOCKS[file]:  # As when the supervisor has fallen behind.
        jobs = [threads.submit_brief(logger.msg, b"line") for _ in range(80)]
        while len(threads_at_the_log() - others) < FEW_THREADS - 2:
            time.sleep(0.01)
        before = set(threading.enumerate())
        threads.count_all_as_long()
        assert set(threading.enumerate()) <= before
    released.set()
    assert [job.result(60) for job in jobs] == [None] * 80


def test_a_brief_job_that_says_it_may_block_makes_room_for_another():
    threads = Threads(50)
    _, released = fill(lambda work: threads.submit_brief(lambda: (threads.count_mine_as_long(), work())), 50)
    released.set()


def test_an_abandoned_thread_is_replaced_and_counted_until_it_ends():
    threads, ended = Threads(1), threading.Event()
    (stuck, *_), released = fill(threads.submit, FEW_THREADS)
    following = threads.submit(str, 1)
    threads.abandon(stuck)
    assert (following.result(60), threads.abandoned) == ("1", 1)
    stuck.add_done_callback(lambda _: ended.set())
    released.set()
    assert ended.wait(60)
    assert threads.abandoned == 0


def looks_until_blocked(*, seconds, cpu_share, begun):
    congestion = Congestion(0, 0, 0)
    looks = range(1, 100)
    return next((n for n in looks if congestion.is_blocked(n * seconds, n * seconds * cpu_share, n * begun)), None)


def test_threads_count_as_blocked_when_the_process_idles_or_the_queue_stands_still():
    look = Congestion.LOOK_SECONDS
    assert looks_until_blocked(seconds=look, cpu_share=0.05, begun=2) == 3
    assert looks_until_blocked(seconds=look, cpu_share=1, begun=0) == 12


def test_threads_that_compute_or_are_kept_from_the_cpu_do_not_count_as_blocked():
    look = Congestion.LOOK_SECONDS
    assert looks_until_blocked(seconds=look, cpu_share=0.9, begun=2) is None
    assert looks_until_blocked(seconds=3 * look, cpu_share=0.05, begun=2) is None


def test_jobs_one_after_another_share_a_thread_even_if_they_raise():
    threads = Threads(8)
    first = threads.submit(threading.current_thread).result(60)
    assert isinstance(threads.submit(int, "x").exception(60), ValueError)
    assert threads.submit(threading.current_thread).result(60) is first
