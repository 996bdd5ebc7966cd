"""What one indexed task pushes and returns, held as the text that will be stored."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from taskiter_runner.inputs.snapshots import Snapshots
from taskiter_runner.items.steps import StepPlan
from taskiter_runner.sdk.xcom_keys import check_key
from taskiter_runner.sdk.xcoms import RETURN_KEY
from taskiter_runner.storage import codec


class PushedXComs(dict[str, str]):
    """Encoded values by key."""

    def push(self, key: str, value: Any) -> None:
        check_key(key)
        self[key] = encoded(value)

    def pull(self, key: str, default: Any) -> Any:
        return codec.decode(self[key]) if key in self else default

    def push_outputs(self, result: Any) -> None:
        """For ``multiple_outputs``."""
        if not isinstance(result, Mapping):
            raise TypeError(f"multiple_outputs needs a dict, and the result is a {type(result).__name__}")
        for key, value in result.items():
            if key != RETURN_KEY:
                self.push(key, value)


class OfBatchedStep(PushedXComs):
    def push(self, key: str, value: Any) -> None:
        if key != RETURN_KEY:
            raise TypeError(
                f"a step with batch_size can't push the XCom {key!r}, as its items go on and are retried one by one; "
                "return a value for each item, or remove batch_size"
            )
        super().push(key, value)


def handed_on(value: Any, step: StepPlan) -> Any:
    """Return a value for the next steps to take from memory. The step may go on to change the one that it returned."""
    snapshots = Snapshots(f"the step {step.name}")
    value = snapshots.of(value)
    if snapshots.streams and not step.is_read_once(step.at):
        raise TypeError(
            f"the step {step.name} gave an object of type {type(snapshots.streams[0]).__name__}, which can be read "
            "only once, and several steps, calls or retries may take it; return what is read from it"
        )
    return value


def encoded(value: Any) -> str:
    try:
        return codec.encode(value)
    except Exception as error:
        raise TypeError(f"a value of type {type(value).__name__} can't be stored as an XCom: {error}") from error
