"""Whether the shares' summaries make one whole result, and that result. Nothing here makes a request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner.core.extent import bits_of
from taskiter_runner.core.policy import failures_allowed
from taskiter_runner.storage.checkpoints.trust import differing, listed
from taskiter_runner.storage.results.format import add_links, marked
from taskiter_runner.storage.results.summary import Identity, Summary
from taskiter_runner.task.handles import Results
from taskiter_runner.task.spread import across as acrosses

_SHARES_NAMED = 10


class SharesUnusable(AirflowFailException):
    """No retry of the collector would help."""


class SharesFailed(SharesUnusable):
    """Some shares have failed, and have said so themselves."""


class Join:
    """
    Its checks raise an error that says what to clear.

    :param name: The task id that the user gave.
    :param across: The number of shares that is in force now.
    """

    def __init__(self, name: str, across: int) -> None:
        self._name = name
        self._across = across
        self._numbers = acrosses.numbers(across)
        self.shares_id = name + acrosses.SHARES_SUFFIX

    def check_states(self, states: Mapping[int, str | None]) -> None:
        """A share that failed or was cleared may have left a summary, so its state has the last word."""
        if any(states.get(number, "removed") == "removed" for number in self._numbers):
            raise SharesUnusable(
                f"{self._name} is now spread across {self._across:,}, and this run has fewer shares. "
                f"Clear the Dag run, on the latest version of its Dag"
            )
        if failed := [number for number in self._numbers if states[number] == "failed"]:
            raise SharesFailed(f"{self._named(failed)} failed; see the log there. {self._remedy(failed)}")
        if others := [number for number in self._numbers if states[number] != "success"]:
            raise SharesUnusable(f"{self._named(others)} did not succeed. {self._remedy(others)}")

    def tiling(self, summaries: Sequence[Summary], input_digest: str) -> list[Summary]:
        """Return one summary a share, in order, which together cover the present input exactly once."""
        by_number = {summary.number: summary for summary in summaries}
        if missing := [number for number in self._numbers if number not in by_number]:
            raise SharesUnusable(
                f"{self._named(missing)} left no result, as after being marked a success. {self._remedy(missing)}"
            )
        shares = [by_number[number] for number in self._numbers]
        if stale := [share.number for share in shares if share.across != self._across]:
            raise SharesUnusable(
                f"{self._named(stale)} ran when {self._name} was spread across {shares[stale[0]].across:,}, "
                f"and now it is {self._across:,}. {self._remedy(stale)}"
            )
        if stale := [share.number for share in shares if share.identity.input != input_digest]:
            raise SharesUnusable(
                f"{self._named(stale)} ran over another input than {self._name} has now: an upstream's value, the "
                f"items in the Dag file or the revision has changed. {self._remedy(stale)}. "
                "If the Dag file computes other items each time it is parsed, return them from a task"
            )
        if len({share.total for share in shares}) > 1:
            raise SharesUnusable(
                f"the shares of {self._name} ran over inputs of different lengths. {self._remedy(self._numbers)}"
            )
        covered = count = 0
        for share in shares:
            covered, count = covered | (own := bits_of(share.start, share.stop, share.own)), count + own.bit_count()
        if count != shares[0].total or covered != (1 << count) - 1:
            raise SharesUnusable(
                f"the shares of {self._name} disagree on whose each item is: its key has changed or is not the same "
                f"each time, or they ran under different releases. {self._remedy(self._numbers)}"
            )
        return shares

    def check_arguments(self, shares: Sequence[Summary], present: Identity) -> None:
        """They need only agree with each other: an edit after the last of them has run mixes nothing."""
        has_parts = all(share.identity.parts is not None for share in shares)
        found = [share.identity.parts if has_parts else share.identity.arguments for share in shares]
        if all(each == found[0] for each in found):
            return
        now = present.parts if has_parts else present.arguments
        stale = [share.number for share, each in zip(shares, found, strict=True) if each != now]
        parts = [share.identity.parts or {} for share in shares if has_parts]
        names = list(dict.fromkeys(name for each in parts for name in differing(parts[0], each)))
        what = listed(names) or "a partial argument or a param"
        raise SharesUnusable(
            f"the shares of {self._name} ran with different values of {what}. "
            f"{self._remedy(stale)}. If the Dag file computes another value each time it is parsed, "
            "return it from a task, use a template, or make it in a @resource"
        )

    def results(self, shares: Sequence[Summary], whole: Results, tolerated: int | str) -> Results:
        """Add the shares' results to an empty one."""
        for share in shares:
            whole.skipped += share.skipped
            whole.failed += share.failed
            whole.skipped_steps += share.skipped_steps
            whole.succeeded_steps += share.succeeded_steps
            number = None if share.own is None else share.number
            add_links(whole.handle, share.result, share=number)
            whole.assets.merge(share.assets)
            for key, links in share.pushed.items():
                whole.pushed.setdefault(key, []).extend(marked(links, share=number))
        if whole.failed > (allowed := failures_allowed(tolerated, whole.handle.items)):
            failing = [share.number for share in shares if share.failed]
            raise SharesUnusable(
                f"{whole.failed:,} of {whole.handle.items:,} items failed, and {allowed:,} may. Their errors are in "
                f"the log of {self._named(failing)}. {self._remedy(failing)}; "
                f"clearing {self._name} alone runs no item"
            )
        return whole

    def _remedy(self, numbers: Sequence[int]) -> str:
        is_all = len(numbers) == len(self._numbers)
        return f"Clear {self.shares_id if is_all else self._named(numbers)} with downstream tasks"

    def _named(self, numbers: Sequence[int]) -> str:
        more = f" and {len(numbers) - _SHARES_NAMED:,} more" if len(numbers) > _SHARES_NAMED else ""
        return f"{self.shares_id}[{', '.join(map(str, numbers[:_SHARES_NAMED]))}{more}]"
