"""Looking out for the first hook that an item makes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from taskiter_runner.sdk import features, hooks


@contextmanager
def hooks_reused(wish_of: hooks.Wish) -> Iterator[None]:
    """For the whole of a try, from before its worker processes are forked."""
    if not features.works(features.HOOKS):
        yield
        return
    # A byte in a pipe is the right to give advice: it goes to the one thread or worker process that reads it.
    right_to_advise, writer = os.pipe()
    os.write(writer, b".")
    os.close(writer)

    def adapt(hook_class: type, wish: bool | None) -> hooks.Treatments:
        if wish is False or features.HOOKS.misfit:
            return {}
        from taskiter_runner.items.hooks import classes

        return classes.adapt(hook_class, is_asked=bool(wish), right_to_advise=right_to_advise)

    try:
        with hooks.adapted(adapt, wish_of):
            yield
    finally:
        os.close(right_to_advise)
