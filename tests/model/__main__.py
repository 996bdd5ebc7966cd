"""
Play many histories, and show the shortest of each kind of violation: ``python -m tests.model --count 10000``.

History number N is always the same, so processes that start at different seeds can share the work.
"""

import argparse
import faulthandler
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import fields, is_dataclass, replace

from . import histories


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first history")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--replay", metavar="HISTORY", help="a seed, or a History(...) as it was printed")
    parser.add_argument("--only", metavar="TEST", help="play those for which this holds, as in 'dag.keyed and steps'")
    parser.add_argument("--no-shrink", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="taskiter-model-") as home:
        for name in [name for name in os.environ if name.startswith(("AIRFLOW", "_AIRFLOW"))]:
            del os.environ[name]
        os.environ.update(
            AIRFLOW_HOME=home, AIRFLOW__CORE__LOAD_EXAMPLES="False", AIRFLOW__LOGGING__LOGGING_LEVEL="CRITICAL"
        )
        import airflow  # noqa: F401  It loads the plugin.

        from .play import stage

        with stage():
            return replay(arguments.replay) if arguments.replay else survey(arguments)


def replay(text):
    """Threads interleave differently each time, so it has several goes."""
    from .play import play

    history = histories.numbered(int(text)) if text.isdecimal() else eval(text, vars(histories))
    violation = violation_in(history, goes=20)
    print(told(shrunk(history, violation)) if violation else "\n".join([str(history), *play(history)]))
    return int(violation is not None)


def survey(arguments):
    counts, first, played = Counter(), {}, 0
    began, cpu = time.monotonic(), time.process_time()
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        history = histories.numbered(seed)
        if arguments.only and not eval(arguments.only, dict(vars(history))):
            continue
        played += 1
        if violation := violation_in(history):
            counts[violation.kind] += 1
            print(f"seed {seed}: {violation}", flush=True)
            first.setdefault(violation.kind, (seed, history, violation))
        if played % 500 == 0:
            print(f"{counts.total()} of {played} failed so far, in {time.monotonic() - began:.0f} s", flush=True)
    each = [1000 * spent / max(played, 1) for spent in (time.monotonic() - began, time.process_time() - cpu)]
    for kind, (seed, history, violation) in first.items():
        shown = violation if arguments.no_shrink else shrunk(history, violation)
        print(f"\n== {counts[kind]} like seed {seed}\n{told(shown)}", flush=True)
    print(f"\n{counts.total()} of {played} histories failed; each took {each[0]:.0f} ms, and {each[1]:.0f} ms of CPU")
    return int(bool(counts))


def violation_in(history, goes=1):
    from .play import play
    from .reference import Violation

    try:
        for _ in range(goes):
            faulthandler.dump_traceback_later(120, file=sys.__stderr__)  # Ctrl-C then names the history that hangs.
            play(history)
    except Violation as violation:
        return violation
    except BaseException as error:
        error.add_note(str(history))
        raise
    return None


def told(violation):
    return "\n".join([str(violation), *violation.__notes__])


def shrunk(history, violation):
    for candidate in simpler(history):
        if (found := violation_in(candidate)) and found.kind == violation.kind:
            return shrunk(candidate, found)
    return violation


def simpler(value):
    """Yield it with one thing left out, or back at its default."""
    if isinstance(value, tuple):
        for at in range(len(value)):
            yield value[:at] + value[at + 1 :]
        for at, each in enumerate(value):
            yield from ((*value[:at], other, *value[at + 1 :]) for other in simpler(each))
    elif is_dataclass(value):
        for field in reversed(fields(value)):
            own = getattr(value, field.name)
            others = [*([field.default] if own != field.default else []), *simpler(own)]
            yield from (replace(value, **{field.name: other}) for other in others)


if __name__ == "__main__":
    sys.exit(main())
