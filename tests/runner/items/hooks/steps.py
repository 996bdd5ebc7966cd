"""Running plain functions as the items of one thread, with no Airflow around them."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from taskiter_runner.core import thread_life
from taskiter_runner.core.current import CURRENT
from taskiter_runner.items.function import FunctionTask
from taskiter_runner.items.hooks.start import hooks_reused


class Step(FunctionTask):
    def __init__(self, function):
        call = SimpleNamespace(function=function, needs_context=False, is_async=False)
        super().__init__(SimpleNamespace(supplies=()), SimpleNamespace(index=0), call)
        self._arguments = {}

    def take(self):
        CURRENT.set(self)
        try:
            outcome = self.execute()
        except Exception as error:
            outcome = error
        if self.after_step is not None:
            self.leave_thread(outcome if isinstance(outcome, Exception) else None)
        return outcome


def as_items(*functions, reuse_hooks=True):
    """Return what each returns or raises."""

    def run():
        try:
            return [contextvars.copy_context().run(Step(function).take) for function in functions]
        finally:
            thread_life.close_mine()

    with hooks_reused(lambda _: reuse_hooks), ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
