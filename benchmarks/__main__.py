"""Measure airflow-taskiter on a real, untuned Airflow, and print each figure beside its target."""

from __future__ import annotations

import argparse
import json
import os
import platform
import resource
import sys
import time
import traceback
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from benchmarks import channel
from benchmarks.bench import started
from benchmarks.cases import CASES
from benchmarks.rows import Row, markdown
from taskiter_conformance.protocol import rig as rigs

CHANNEL_CASES = {f"channel-{name}": case for name, case in channel.CASES.items()}
NAMES = [*CASES, *CHANNEL_CASES]


def parse() -> argparse.Namespace:
    cases = "".join(f"\n  {name:<17}{case.__doc__}" for name, case in CASES.items())
    cases += f"\n  {', '.join(CHANNEL_CASES)}"
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, f"cases:{cases}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="the cases to run; all by default")
    parser.add_argument("--scale", type=float, default=1, help="a fraction of the full sizes, for a smoke run")
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures as JSON")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the table as Markdown")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the no-op rates, as .svg or .png")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in NAMES]:
        parser.error(f"no case is called {unknown[0]}; there are {', '.join(NAMES)}")
    if not 0 < arguments.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    if arguments.plot and arguments.plot.suffix not in (".svg", ".png"):
        parser.error("--plot must end in .svg or .png")
    for file in filter(None, [arguments.json, arguments.markdown, arguments.plot]):
        if not file.parent.is_dir():
            parser.error(f"there is no folder {file.parent} for {file.name}")
    return arguments


def describe(arguments: argparse.Namespace) -> str:
    scaled = f" Sizes are scaled by {arguments.scale:g}, so the verdicts say nothing." if arguments.scale < 1 else ""
    return (
        f"Airflow {version('apache-airflow-core')} on {arguments.database}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores.{scaled}"
    )


def save(arguments: argparse.Namespace, results: dict[str, list[Row]], broken: list[str]) -> None:
    rows = [row for found in results.values() for row in found]
    if arguments.json:
        cases = {
            name: [{**asdict(row), "spread": row.spread, "verdict": row.verdict} for row in found]
            for name, found in results.items()
        }
        figures = {"setting": describe(arguments), "scale": arguments.scale, "cases": cases, "broken": broken}
        arguments.json.write_text(json.dumps(figures, indent=2, ensure_ascii=False) + "\n")
    if arguments.markdown:
        arguments.markdown.write_text(f"{describe(arguments)}\n\n{markdown(rows)}")
    if arguments.plot:
        from benchmarks.plot import draw

        draw(rows, arguments.plot)


def chosen_cases(arguments: argparse.Namespace) -> Generator[tuple[str, Iterator[Row]], None, None]:
    """Yield each case's name and rows, with the stack that it needs running, and no other."""
    if names := [name for name in CASES if name in (arguments.cases or NAMES)]:
        with started(arguments.database, arguments.scale) as bench:
            yield from ((name, CASES[name](bench)) for name in names)
    if names := [name for name in CHANNEL_CASES if name in (arguments.cases or NAMES)]:
        with rigs.started(env={"PYTHONPATH": str(Path(__file__).parent.parent)}) as rig:
            yield from ((name, CHANNEL_CASES[name](rig, arguments.scale)) for name in names)


def main() -> int:
    arguments = parse()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4096:  # One case holds 1,000 connections open.
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096 if hard < 0 else min(4096, hard), hard))
    print(describe(arguments), flush=True)
    results: dict[str, list[Row]] = {}
    broken = []
    began = time.monotonic()
    with closing(chosen_cases(arguments)) as cases:
        for name, rows in cases:
            print(f"\n== {name} (at {time.monotonic() - began:.0f} s)", flush=True)
            try:
                for row in rows:
                    results.setdefault(name, []).append(row)
                    print(row, flush=True)
            except Exception:
                traceback.print_exc()
                broken.append(name)
    save(arguments, results, broken)
    verdicts = [row.verdict for rows in results.values() for row in rows if row.verdict]
    print(f"\n{verdicts.count('met')} of {len(verdicts)} targets met, in {time.monotonic() - began:.0f} s.")
    if broken:
        print(f"These cases did not run to their end: {', '.join(broken)}")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
