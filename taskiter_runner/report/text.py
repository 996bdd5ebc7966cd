"""A report in words, for the task's log and the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from taskiter_runner.core.outcome import FailedItem, StepCounts
from taskiter_runner.core.wait import Wait
from taskiter_runner.report.causes import headline
from taskiter_runner.report.format import Report, RunningItem, TimedItem
from taskiter_runner.report.pace import pace_of

_NAMED_AFTER_SECONDS = 3
_WAITS_NAMED = 3
_SHARES_NAMED = 16
_ENDINGS = {
    "running": "has been running for",
    "success": "succeeded after",
    "failed": "failed after",
    "skipped": "was skipped after",
    "stopped": "was stopped after",
}


def opening(report: Report, stored: int) -> str:
    parts = [plural(report.size, "item") if report.is_total_known else "an input of unknown length"]
    if report.size != report.total and report.size:
        which = "a share" if report.own else f"indexes {report.start} to {report.stop - 1}"
        parts[0] += f" ({which} of {report.total:,})"
    parts.append(width(report))
    if report.steps:
        parts.append(f"through {', '.join(f'{step.name} ({_step_width(step)})' for step in report.steps)}")
    if report.policy:
        parts.append(report.policy)
    if stored:
        parts.append(f"{plural(stored, 'outcome')} stored by earlier tries, kept where the item is unchanged")
    if report.earlier_run:
        parts.append(f"skipping what is unchanged since the run {report.earlier_run}")
    return f"Iterating {report.name}: {', '.join(parts)}" + (f". {why_not_kept(report)}" if report.not_kept else "")


def why_not_kept(report: Report) -> str:
    if report.is_incremental and not report.earlier_run:
        return f"No outcome of an earlier run is kept: {report.not_kept}"
    return f"Stored outcomes run again: {report.not_kept}"


def width(report: Report) -> str:
    """Such as ``32 at a time`` or ``4 batches of up to 500 at a time (adaptive, at most 16)``."""
    widths = report.timeline.width
    count = report.concurrency if not widths else widths[-1] if report.state == "running" else max(widths)
    batches = f" {'batch' if count == 1 else 'batches'} of up to {report.batch_size:,}" if report.batch_size else ""
    adaptive = f" (adaptive, at most {report.concurrency:,})" if widths else ""
    return f"{'up to ' if widths and report.state != 'running' else ''}{count:,}{batches} at a time{adaptive}"


def progress(report: Report) -> str:
    """Such as ``412/1,000 done (41%), 3 failed, 0 skipped, 64 running, 118/s, 5 s left``."""
    counts, pace = report.counts, pace_of(report)
    share = f"{100 * counts.done // report.size if report.size else 100}%" if report.is_total_known else "so far"
    parts = [f"{counts.done:,}/{report.size:,} done ({share})"]
    parts += [f"{counts.unchanged:,} unchanged"] if counts.unchanged else []
    parts += [f"{counts.kept - counts.unchanged:,} kept"] if counts.kept > counts.unchanged else []
    parts += [f"{counts.unchecked:,} stored and yet to be checked"] if counts.unchecked else []
    parts += [f"{counts.failed:,} failed", f"{counts.skipped:,} skipped"]
    if report.state == "running":
        calls = f" {'batch' if counts.running == 1 else 'batches'}" if report.batch_size else ""
        parts.append(f"{counts.running:,}{calls} running")
        parts += [f"{counts.retrying:,} waiting for a retry"] if counts.retrying else []
        parts += [f"width {report.timeline.width[-1]:,}"] if report.timeline.width else []
    parts.append(rate(pace.items_per_second))
    parts += [] if pace.seconds_left is None else [f"about {duration(round(pace.seconds_left) or 1)} left"]
    parts += [report.storing] if report.storing and report.state == "running" else []
    oldest = [item for item in report.longest_running[:3] if item.seconds >= _NAMED_AFTER_SECONDS]
    late = [f"{item_name(report.name, item)} for {duration(item.seconds)}" for item in oldest]
    at_steps = [f"{step.name} {step.success + step.kept:,} done and {step.waiting:,} there" for step in report.steps]
    at_steps += [f"the bottleneck is {slowest.name}"] if (slowest := bottleneck(report)) else []
    more = [", ".join(at_steps), *map(waiting_for, report.waits[:_WAITS_NAMED])]
    more += [f"running longest: {', '.join(late)}" if late else ""]
    return "; ".join(filter(None, [", ".join(parts), *more]))


def waiting_for(wait: Wait) -> str:
    """Such as ``embed: 120 items of 'acme' wait for the limit 100/s``."""
    of_value = "" if wait.value is None else f" of {wait.value!r}"
    items = f"{plural(wait.items, 'item')}{of_value} {'waits' if wait.items == 1 else 'wait'}"
    said = {
        "limit": f"{items} for the limit {wait.limit}",
        "retry_after": f"Retry-After pauses the items{of_value} for {duration(wait.seconds or 0)}",
        "width": f"{items} for those before them to end",
        "paused": f"paused, as {wait.limit} is 0",
        "stopped": f"stop_after has stopped the items{of_value}",
    }
    return f"{wait.step}: {said[wait.reason]}" if wait.step else said[wait.reason]


def _share_lines(report: Report) -> list[str]:
    slowest = sorted(report.shares, key=lambda share: -share.seconds)[:_SHARES_NAMED]
    lines = ["Shares:" if len(slowest) == len(report.shares) else "Slowest shares:"] if slowest else []
    for share in sorted(slowest, key=lambda share: share.number):
        done = f"{share.done:,} of {plural(share.items, 'item')} done"
        lines.append(f"  {duration(share.seconds):>8}  share {share.number}, {share.state}, {done}")
    return lines


def bottleneck(report: Report) -> StepCounts | None:
    return max((step for step in report.steps if step.calls), key=lambda step: step.least_seconds, default=None)


def _step_width(step: StepCounts) -> str:
    return f"{step.width:,} wide" + (f", batches of {step.batch_size:,}" if step.batch_size else "")


def _step_lines(report: Report) -> list[str]:
    lines, room = ["Steps:"] if report.steps else [], max((len(step.name) for step in report.steps), default=0)
    slowest = bottleneck(report)
    for step in report.steps:
        counts = {"kept": step.kept, "skipped": step.skipped, "failed": step.failed, "there now": step.waiting}
        told = [f"{step.success:,} succeeded", *(f"{count:,} {what}" for what, count in counts.items() if count)]
        busy = (
            f"{duration(step.seconds / step.calls)} a call, busy for {duration(step.least_seconds)}"
            if step.calls
            else ""
        )
        parts = [", ".join(told), _step_width(step), busy, "the bottleneck" if step is slowest else ""]
        lines.append(f"  {step.name:<{room}}  {'; '.join(filter(None, parts))}")
    return lines


def progress_bar(report: Report, width: int = 24) -> str:
    if not report.is_total_known:
        return progress(report)
    filled = width * report.counts.done // report.size if report.size else width
    return f"[{'#' * filled}{'.' * (width - filled)}] {progress(report)}"


def summary(report: Report) -> list[str]:
    """Return the counts, then the failures by cause, then the slowest items."""
    counts, pace = report.counts, pace_of(report)
    parts = {
        "succeeded": counts.success,
        "unchanged": counts.unchanged,
        "kept from earlier tries": counts.kept - counts.unchanged,
        "skipped": counts.skipped,
        "failed and tolerated" if report.state in ("success", "skipped") else "failed": counts.failed,
        "stored by earlier tries and not checked": counts.unchecked,
        "unfinished": report.without_outcome,
    }
    told = ", ".join(f"{count:,} {what}" for what, count in parts.items() if count or what == "succeeded")
    size = plural(report.size, "item") + ("" if report.is_total_known else " so far")
    lines = [f"{report.name} {_ENDINGS[report.state]} {duration(report.seconds)}: {size}, {told}"]
    lines[0] += "" if report.removed is None else f"; {plural(report.removed, 'key')} removed"
    lines += [f"The task's own error: {report.error}"] if report.error else []
    lines += [why_not_kept(report)] if report.not_kept else []
    if pace.median_seconds is not None and pace.p95_seconds is not None:
        lines.append(
            f"{rate(pace.items_per_second)}; half of the items took under {duration(pace.median_seconds)}"
            f" and 95% under {duration(pace.p95_seconds)}"
            + (f"; attempts beyond an item's first: {counts.retries:,}" if counts.retries else "")
        )
    lines += _step_lines(report) + _share_lines(report)
    lines += ["Failures by cause:"] if report.causes else []
    for cause in report.causes:
        examples = sorted((one for one in report.failures if one.cause == cause.id), key=lambda one: one.index)[:3]
        more = f" and {cause.count - len(examples):,} more" if cause.count > len(examples) else ""
        what = ": ".join(filter(None, [cause.type, headline(cause.message)]))
        what += f" (at {cause.where})" if cause.where else ""
        lines.append(f"  {cause.count:,} x {what}" + (", and similar" if cause.varies else ""))
        lines += [f"      {', '.join(item_name(report.name, one) for one in examples)}{more}"] if examples else []
    timed: dict[str, Sequence[TimedItem | RunningItem]] = {
        "Running longest:": report.longest_running,
        "Slowest items:": report.slowest,
    }
    for heading, items in timed.items():
        lines += [heading] if items else []
        lines += [f"  {duration(one.seconds):>8}  {item_name(report.name, one)}" for one in items[:5]]
    retrying = [item for item in report.unfinished if item.retry_in is not None and report.state == "running"]
    lines += ["Waiting for a retry:"] if retrying else []
    for item in retrying[:5]:
        name = item_name(report.name, RunningItem(item.index, item.label or str(item.key or ""), 0))
        lines.append(f"  in {duration(item.retry_in or 0)}  {name}: {headline(item.error or '')}")
    return lines


def item_name(task: str, item: TimedItem | RunningItem | FailedItem) -> str:
    return f"{task}[{item.index}]" + (f" ({item.label})" if item.label else "")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rate(per_second: float) -> str:
    if not 0 < per_second < 1:
        return f"{_figure(per_second)}/s"
    return f"{_figure(per_second * 60)}/min" if per_second * 60 >= 1 else f"{_figure(per_second * 3600)}/h"


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return f"{_figure(seconds * 1e6)} µs"
    if seconds < 1:
        return f"{_figure(seconds * 1000)} ms"
    if seconds < 60:
        return f"{_figure(seconds)} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.1f}".removesuffix(".0")
