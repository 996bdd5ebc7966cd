"""``taskiter rerun``: running chosen items again, through Airflow's REST API."""

from __future__ import annotations

import argparse
import sys

from taskiter_runner.cli import server
from taskiter_runner.core.indexes import parse_indexes
from taskiter_runner.report.rerun.asking import Unconfirmed, carry_out
from taskiter_runner.report.rerun.plan import Choice, make_plan
from taskiter_runner.report.rest import Rest, Task, with_rest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"To log in, {server.LOGIN}. Exits with 2 if the rerun is refused, and nothing is cleared then; "
        "and with 3 if Airflow stopped answering when the task was, or may have been, cleared."
    )
    server.add_task_arguments(parser)
    parser.add_argument("--failed", action="store_true", help="the items that failed, tolerated ones too")
    parser.add_argument("--index", type=_indexes, action="extend", default=[], metavar="LIST", help="such as 3,10-20")
    parser.add_argument("--key", action="append", default=[], help="the item with this key; may be repeated")
    parser.add_argument(
        "--step",
        nargs="?",
        const="",
        metavar="NAME",
        help="in a task group, start from this step and keep those before it; with no name, from the one that failed",
    )
    parser.add_argument("--no-downstream", action="store_true", help="leave the downstream tasks as they are")
    parser.add_argument("--dry-run", action="store_true", help="say what would run, and change nothing")


def run(arguments: argparse.Namespace) -> int:
    choice = Choice(arguments.failed, tuple(arguments.index), frozenset(arguments.key), arguments.step)
    if choice == Choice(step=choice.step):
        print("taskiter rerun: choose the items with --failed, --index or --key", file=sys.stderr)
        return 2

    async def rerun(rest: Rest, task: Task) -> int:
        plan = await make_plan(rest, task, choice, downstream=not arguments.no_downstream)
        if arguments.dry_run:
            notes = ["This was a dry run: nothing has changed."]
        else:
            try:
                notes = await carry_out(rest, task, plan) if plan.parts else []
            except Unconfirmed as error:
                print(f"taskiter rerun: {error}", file=sys.stderr)
                return 3
        print("\n".join([*plan.lines(), *plan.warnings(), *notes]))
        return 0

    return server.run_logged_in(
        "rerun", arguments, lambda url, login, task: with_rest(url, login, lambda rest: rerun(rest, task))
    )


def _indexes(text: str) -> tuple[range, ...]:
    try:
        return parse_indexes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
