import threading

from taskiter_runner.run.threads import Threads


def test_jobs_beyond_the_limit_wait_until_it_is_raised():
    threads, together = Threads(2), threading.Barrier(3)
    first, second, third = (threads.submit(together.wait, 60) for _ in range(3))
    while together.n_waiting < 2:
        pass
    assert not third.running()
    threads.set_limit(3)
    assert {each.result(60) for each in (first, second, third)} == {0, 1, 2}


def test_an_abandoned_thread_is_replaced_and_counted_until_it_ends():
    threads, released, ended = Threads(1), threading.Event(), threading.Event()
    stuck, following = threads.submit(released.wait), threads.submit(str, 1)
    threads.abandon(stuck)
    assert (following.result(60), threads.abandoned) == ("1", 1)
    stuck.add_done_callback(lambda _: ended.set())
    released.set()
    assert ended.wait(60)
    assert threads.abandoned == 0


def test_jobs_one_after_another_share_a_thread_even_if_they_raise():
    threads = Threads(8)
    first = threads.submit(threading.current_thread).result(60)
    assert isinstance(threads.submit(int, "x").exception(60), ValueError)
    assert threads.submit(threading.current_thread).result(60) is first
