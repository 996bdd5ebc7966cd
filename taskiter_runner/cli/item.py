"""``taskiter item``: all that is known of one item, through Airflow's REST API."""

from __future__ import annotations

import argparse
import re
import textwrap
from typing import get_args

import msgspec

from taskiter_runner.cli import server
from taskiter_runner.report.items.detail import By, Detail, detail_of, index_named
from taskiter_runner.report.items.listing import Listing
from taskiter_runner.report.items.logs import ItemLog, log_of
from taskiter_runner.report.overview import overview_of
from taskiter_runner.report.rest import Rest, RestError, Task, with_rest
from taskiter_runner.report.text import duration, plural
from taskiter_runner.report.tries import find_try
from taskiter_runner.storage.results.entries import StepRecord

_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"To log in, {server.LOGIN}. Exits with 1 if the item failed, and with 2 if it is not found."
    server.add_task_arguments(parser)
    parser.add_argument("item", metavar="ITEM", help="its index, or else its key, or else its label")
    parser.add_argument("--by", choices=get_args(By), help="take ITEM only for this, as for a key that is a number")
    server.add_try_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    async def show(rest: Rest, task: Task) -> int:
        found = await find_try(rest, task, arguments.try_number)
        if not (listing := Listing(rest, found)).instances:
            raise RestError(404, (await overview_of(rest, found, arguments.try_number)).notes[0])
        detail = await detail_of(listing, await index_named(listing, arguments.item, arguments.by))
        try:
            log = await log_of(rest, listing, detail.index)
        except RestError as error:
            log = ItemLog(notes=[f"The log can't be read. {error}"])
        as_json = msgspec.json.encode({**msgspec.structs.asdict(detail), "log": log}).decode()
        print(as_json if arguments.json else _CONTROLS.sub("\ufffd", _as_text(detail, log)))
        return int(detail.state == "failed")

    return server.run_logged_in(
        "item", arguments, lambda url, login, task: with_rest(url, login, lambda rest: show(rest, task))
    )


def _as_text(detail: Detail, log: ItemLog) -> str:
    facts = {
        "State": "waiting for a retry" if detail.state == "retrying" else detail.state,
        "Share": detail.share,
        "Try": detail.try_number,
        "Attempts": detail.attempts,
        "Time": None if detail.seconds is None else duration(detail.seconds),
    }
    logged = [" ".join(filter(None, [line.timestamp, line.level, line.text])) for line in log.lines]
    blocks = {
        "Input" if detail.input else "Input (preview)": detail.input or detail.preview,
        "Steps": "\n".join(f"{name}: {_step_in_words(step)}" for name, step in detail.steps.items()),
        "Result": detail.result,
        "Skipped because": detail.reason,
        f"Error in the step {detail.step}" if detail.step else "Error": detail.traceback,
        "Log": "\n".join([*logged, *log.notes]) or "It has logged nothing.",
    }
    lines = [detail.name, *(f"{name}: {value}" for name, value in facts.items() if value is not None), *detail.notes]
    return "\n".join([*lines, *(f"{name}:\n{textwrap.indent(text, '  ')}" for name, text in blocks.items() if text)])


def _step_in_words(step: StepRecord) -> str:
    ran = f" in try {step.try_number}, {plural(step.attempts, 'attempt')}, {duration(step.seconds)}" * bool(
        step.attempts
    )
    return f"{step.state}{ran}" + (f": {step.error}" if step.error else "")
