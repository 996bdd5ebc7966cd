"""Between a lane's slices and its slots, if a limit has ``per``: calls that may start overtake those that must wait."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from taskiter_runner.core.block import Slice
from taskiter_runner.core.look_ahead import LookAhead
from taskiter_runner.engine.attempt import Attempt, Rules


class Overtaking:
    """
    Any thread may `take`. It reads on only while a slot is free and no call that waits is due.

    :param is_held: Says whether nothing may start for now. Its owner wakes the engine once that is over.
    :param look_ahead: None for a step, whose calls are all in memory anyway.
    """

    def __init__(
        self,
        rules: Rules,
        take: Callable[[], Slice | None],
        is_held: Callable[[], bool],
        look_ahead: LookAhead | None,
    ) -> None:
        assert rules.admission.waitlist is not None and rules.charges is not None
        self.waitlist = rules.admission.waitlist
        self._rules, self._charges = rules, rules.charges
        self._take, self._is_held = take, is_held
        self._look_ahead = look_ahead

    def take(self) -> Attempt | None:
        waitlist, look_ahead = self.waitlist, self._look_ahead
        while not self._is_held():
            if due := waitlist.take(now := monotonic()):
                call, turn = due
                attempt = call if isinstance(call, Attempt) else Attempt(self._rules, call)
                attempt.turn = turn
                return attempt
            if (look_ahead and waitlist.items >= look_ahead.items) or (given := self._take()) is None:
                break
            if (charge := self._charges.of(given)).error:
                return Attempt(self._rules, given)
            if look_ahead:
                look_ahead.note(given.arguments, charge.items)
            waitlist.add(given, charge, now)
        return None

    def next_look(self) -> float:
        """Return when `take` may give something without the engine being woken, which may be never."""
        return self.waitlist.watch(has_free_slot=self._rules.admission.has_free_slot and not self._is_held())

    def call_off(self) -> None:
        """For when the admission has closed."""
        for attempt in self.waitlist.take_retries():
            attempt.call_off(monotonic())
