"""`Backpressure`: how what comes after the items tells what comes before them to wait."""

from __future__ import annotations

from collections.abc import Callable


class Backpressure:
    """Any thread may apply it or read it, and none waits in here. One thread releases it."""

    def __init__(self) -> None:
        self.is_on = False
        self.on_release: Callable[[], object] = lambda: None

    def apply(self) -> None:
        self.is_on = True

    def release(self) -> None:
        if self.is_on:
            self.is_on = False
            self.on_release()
