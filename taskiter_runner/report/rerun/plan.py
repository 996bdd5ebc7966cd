"""Which items a rerun means, in which task instances. Nothing is changed here."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial, reduce
from operator import or_
from typing import Any

from taskiter_runner.core.extent import Selection, bits_of
from taskiter_runner.core.keys import is_altered, is_key, is_policy_key
from taskiter_runner.report.accounts import InstanceRecords, instances_of, records_in_a_request, records_of, requests_to
from taskiter_runner.report.rerun.forecast import Unchosen, unchosen_in
from taskiter_runner.report.rest import ENDED, Instance, Rest, RestError, Task, task_of
from taskiter_runner.report.text import plural
from taskiter_runner.storage import reruns
from taskiter_runner.storage.keys import CHECKPOINT_KEY, PAGE_KEY, RECORDS_KEY, SHARE_KEY
from taskiter_runner.storage.results.entries import Entries, Entry
from taskiter_runner.storage.results.format import Account, ResultUnavailable

NOT_STARTED = (None, "scheduled", "queued")
ITEMS_NAMED = 20


class Refused(RestError):
    def __init__(self, message: str) -> None:
        super().__init__(409, message)


@dataclass(frozen=True)
class Choice:
    failed: bool = False
    indexes: tuple[range, ...] = ()
    keys: frozenset[str] = frozenset()
    step: str | None = None
    """As in a `Request`."""

    def keys_of(self, entry: Entry) -> set[str]:
        """Return those that are the item's. A long one is stored cut, and may be given whole."""
        if is_altered(own := str(entry.key)):
            return {key for key in self.keys if is_key(own, key)}
        return {own} & self.keys


@dataclass
class InstancePlan:
    instance: Instance
    request: reruns.Request | None
    """None for a share that failed before it had records. It resumes."""
    chosen: int = 0
    unfinished: int = 0
    """They run too."""
    unchosen: Unchosen = field(default_factory=Unchosen)
    why_more: list[str] = field(default_factory=list)
    """Why more items may run than can be counted now."""
    why_fewer: str | None = None
    """Why some that are unfinished in the records may not run."""
    is_clear_number_known: bool = False
    """Nothing in the run has been cleared since its account was begun."""
    failures_left: int = 0
    """Those that are not chosen."""
    first: list[Entry] = field(default_factory=list)
    keys_found: set[str] = field(default_factory=set)


@dataclass
class Plan:
    name: str
    parts: list[InstancePlan]
    """Empty if there is nothing to run."""
    clear: dict[str, Any]
    """The body of the request that clears."""
    downstream: list[Instance]
    collector: str | None = None
    is_paused: bool = False
    clears_renew_id: bool = False
    step: str | None = None
    mark: str | None = None
    """What to say of a collector that was marked as a success."""

    @property
    def chosen(self) -> int:
        return sum(part.chosen for part in self.parts)

    def lines(self) -> list[str]:
        """Say what will run."""
        if not self.parts:
            return [f"No item of {self.name} has failed or is unfinished, so nothing runs."]
        first = [entry for part in self.parts for entry in part.first][:ITEMS_NAMED]
        why_more = list(dict.fromkeys(reason for part in self.parts for reason in part.why_more))
        start = "" if self.step is None else f", from the step {self.step or 'that failed'}"
        at_least = "At least " if why_more else ""
        lines = [f"{at_least}{plural(self.chosen, 'item')} of {self.name} will run again{start}:"] if first else []
        lines += [f"  {entry.name_in(self.name)}, {entry.state}" for entry in first]
        lines += [f"  and {self.chosen - len(first):,} more"] if self.chosen > len(first) else []
        if count := sum(part.unchosen.in_calls for part in self.parts):
            lines.append(
                f"{plural(count, 'other item')} will run too, as a batch's XComs and callbacks are its whole call's."
            )
        if count := sum(part.unchosen.without_fingerprint for part in self.parts):
            lines.append(f"{plural(count, 'other item')} will run too, for an input that has no fingerprint.")
        if unfinished := sum(part.unfinished for part in self.parts):
            why_fewer = next((part.why_fewer for part in self.parts if part.unfinished and part.why_fewer), None)
            said = f"{plural(unfinished, 'unfinished item')} of {self.name} will run"
            lines.append(f"{said}, except {why_fewer}." if why_fewer else f"{'' if first else at_least}{said}.")
        lines += [f"More may run: {reason}." for reason in why_more]
        lines += [
            f"Share {part.instance['map_index']} has no records, and will resume."
            for part in self.parts
            if not part.request
        ]
        lines.append(
            "The other outcomes are kept, unless their input, a partial argument, a param or the revision has changed."
        )
        if others := sorted({instance["task_id"] for instance in self.downstream} - {self.collector}):
            lines.append(f"Also cleared: {', '.join(others)}.")
        return lines

    def warnings(self) -> list[str]:
        """Say what someone would not expect of it."""
        said = ["The Dag is paused, so nothing runs until it is unpaused."] if self.is_paused else []
        marked = [
            part
            for part in self.parts
            if part.instance["state"] == "success" and not (part.request and part.request.account.is_finished)
        ]
        if marked and (left := sum(part.failures_left for part in marked)):
            said.append(
                f"{self.name} was marked as a success. It will turn failed for the {plural(left, 'failed item')} "
                "that this leaves, unless tolerated_failures allows so many."
            )
        elif marked:
            said.append(f"{self.name} was marked as a success. That mark goes: it turns failed if these items fail.")
        return [*said, self.mark] if self.mark else said


async def make_plan(rest: Rest, task: Task, choice: Choice, *, downstream: bool) -> Plan:
    """Raises `RestError`, with the reason for which the rerun is refused."""
    instances = [each for each in await instances_of(rest, task) if each["state"] != "removed"]
    try:
        found = await asyncio.gather(*(_records_to_go_by(rest, instance) for instance in instances))
        if not (known := [records for records in found if records]):
            raise Refused(
                f"{task} has no stored records, so its items can't be chosen. It may not iterate, may have ended "
                "before its first item, or its XComs are gone. A clear resumes a task that failed, and runs all of one "
                "that succeeded."
            )
        name = known[0].account.result.task_id
        await _refuse_a_custom_state_store(rest, task, known)
        choice = _with_known_step(choice, name, known[0].account.steps)
        _refuse_unknown_indexes(name, choice, [records.account for records in known])
        parts = [await records.read(partial(_choose, records, choice)) for records in known]
    except ResultUnavailable as error:
        raise Refused(f"The outcomes of {task} are no longer stored: {error}.") from None
    if unknown := sorted(choice.keys.difference(*(part.keys_found for part in parts))):
        raise Refused(f"{name} has no item with the key {unknown[0]!r}.")
    queued_at = await rest.queued_at(task)
    for records, part in zip(known, parts, strict=True):
        if part.request and (part.chosen or (choice.failed and part.unfinished)):
            header = None if records.account.is_finished else await rest.state(part.instance).get(CHECKPOINT_KEY)
            part.request.copied = await _keys_to_copy(rest, records, header)
            part.why_more, part.why_fewer = await _why_more(rest, records), _why_fewer(records, choice, header)
            part.is_clear_number_known = _is_clear_number_known(records, queued_at)
    parts = [part for part in parts if part.chosen or (choice.failed and part.unfinished)]
    if choice.failed:
        lacking = (instance for instance, records in zip(instances, found, strict=True) if not records)
        parts += [InstancePlan(instance, None) for instance in lacking if await _has_left_items(rest, instance)]
    if not parts:
        return Plan(name, [], {}, [])
    own = [part.instance for part in parts]
    body = await clear_body(rest, own, collector=(collector := name if own[0]["task_id"] != name else None))
    body["include_downstream"] = downstream
    cleared = await clear(rest, task, {**body, "dry_run": True})  # It also finds out whether the caller may.
    others = [each for each in cleared if each["task_id"] != own[0]["task_id"]]
    plan = Plan(name, parts, body, others, collector, await rest.is_paused(task), await rest.clears_renew_id())
    plan.step = choice.step
    is_green = any((each["task_id"], each["state"]) == (collector, "success") for each in others)
    if is_green and any(each["state"] == "failed" for each in instances):
        plan.mark = f"{name} was marked as a success. That mark goes: it turns failed unless every share then succeeds."
    to_clear = [part for part in parts if part.request and part.instance["state"] in ENDED]
    if plan.is_paused and not plan.clears_renew_id and not all(part.is_clear_number_known for part in to_clear):
        raise Refused(
            f"{task.dag_id} is paused, and its run may have had other clears since {name} began. The task could "
            "not tell this rerun from a plain clear. Unpause the Dag, and ask again."
        )
    return plan


async def clear_body(rest: Rest, instances: list[Instance], *, collector: str | None = None) -> dict[str, Any]:
    body: dict[str, Any] = {"dag_run_id": instances[0]["dag_run_id"], "only_failed": False, "dry_run": False}
    if not await rest.clear_keeps_state():
        body["keep_task_state"] = True
    if instances[0].get("in_loop") and not collector:  # A task id would mean every pass.
        return {**body, "task_instance_ids": [instance["id"] for instance in instances]}
    named = [[each["task_id"], each["map_index"]] if each["map_index"] >= 0 else each["task_id"] for each in instances]
    return {**body, "task_ids": [*named, *filter(None, [collector])]}


async def clear(rest: Rest, task: Task, body: dict[str, Any]) -> list[Instance]:
    answer = await rest.request("POST", f"{task.dag_path}/clearTaskInstances", {}, body)
    return answer["task_instances"] if answer else []


async def _records_to_go_by(rest: Rest, instance: Instance) -> InstanceRecords | None:
    if (state := instance["state"]) in ENDED:
        # Another rerun may clear it at this very moment.
        return await records_of(rest, instance) or await records_in_a_request(rest, instance)
    if state in NOT_STARTED and (records := await records_in_a_request(rest, instance)):
        return records
    doing = "has not started" if state in NOT_STARTED else f"is {state.replace('_', ' ')}"
    raise Refused(f"{task_of(instance)} {doing}. Items can be run again once it has ended.")


async def _has_left_items(rest: Rest, share: Instance) -> bool:
    """One that was only marked a success has no summary."""
    is_marked = share["state"] == "success" and await rest.xcoms(share).get(SHARE_KEY) is None
    return is_marked or share["state"] == "failed"


async def _refuse_a_custom_state_store(rest: Rest, task: Task, known: list[InstanceRecords]) -> None:
    if (is_custom := await rest.is_state_store_custom(task)) is None:
        is_custom = any(records.account.has_custom_state_store for records in known)
    if is_custom:
        raise Refused(
            f"{task} would not see which items are chosen: it reads its state from a custom [state_store] backend, and "
            "Airflow's REST API writes only to the database. A clear resumes a task that failed, and runs all of one "
            "that succeeded. [workers] state_store_backend keeps state elsewhere and allows reruns."
        )


def _is_clear_number_known(records: InstanceRecords, queued_at: str | None) -> bool:
    account, started_at = records.account, records.instance["start_date"]
    if account.clear_number is None or account.ti_id != records.instance["id"] or not started_at:
        return False
    return queued_at is None or datetime.fromisoformat(queued_at) <= datetime.fromisoformat(started_at)


async def _why_more(rest: Rest, records: InstanceRecords) -> list[str]:
    account, requests = records.account, await requests_to(rest, records.instance)
    reasons = {
        "a source may list other items now, and those run too": account.has_source is not False,
        "the last try had not read all of its input": not account.is_total_known,
        "the last try was killed, and its checkpoint may lack items that it had finished": account.state == "running",
        "the items of an earlier request for a rerun have yet to run": any(
            receipt or not request.gets_receipt for request, receipt in requests
        ),
        "the task has been cleared already, and unless that was for a rerun, it counts as a plain clear": (
            records.instance["state"] in NOT_STARTED
        ),
    }
    return [reason for reason, holds in reasons.items() if holds]


def _why_fewer(records: InstanceRecords, choice: Choice, header: Any) -> str | None:
    if records.account.state == "running":
        return "any that the checkpoint has and the records, after a kill, do not"
    # A header without that field is a reference into a worker's backend.
    if isinstance(header, dict) and header.get("holds", "inputs" not in header) and not choice.failed:
        return "any whose failure an earlier rerun left standing"
    return None


def _with_known_step(choice: Choice, name: str, steps: list[str]) -> Choice:
    """A step may also be named by the task id that it would have had."""
    if choice.step is None or (choice.step == "" and steps):
        return choice
    if not steps:
        raise Refused(f"{name} is no task group, and so has no steps.")
    for step in (choice.step, choice.step.removeprefix(f"{name}.")):
        if step in steps:
            return replace(choice, step=step)
    raise Refused(f"{name} has no step {choice.step!r}; its steps are {', '.join(steps)}.")


def _refuse_unknown_indexes(name: str, choice: Choice, known: list[Account]) -> None:
    covered = reduce(or_, (bits_of(each.start, each.stop, each.own) for each in known))
    for asked in choice.indexes:
        rest = covered >> asked.start  # Its lowest bit that is not set is the first index that none has.
        if (index := asked.start + (~rest & (rest + 1)).bit_length() - 1) < asked.stop:
            raise Refused(
                f"{name} has no record of an item {index}; its last is {max(each.stop for each in known) - 1}."
            )


def _choose(records: InstanceRecords, choice: Choice, entries: Entries) -> InstancePlan:
    request = reruns.Request(
        version=reruns.VERSION,
        failed=choice.failed,
        account=records.account,
        copied=[],
        gets_receipt=True,
        step=choice.step,
    )
    finished = sum(entries.count(state) for state in ("success", "skipped", "failed"))
    plan = InstancePlan(records.instance, request, unfinished=len(records.indexes) - finished)
    plan.failures_left = entries.count("failed")
    chosen: set[int] = set()
    for entry in _chosen(records.indexes, choice, entries):
        chosen.add(entry.index)
        plan.chosen += 1
        plan.unfinished -= entry.state == "unfinished"
        plan.failures_left -= entry.state == "failed"
        plan.first += [entry] if len(plan.first) < ITEMS_NAMED else []
        plan.keys_found |= choice.keys_of(entry)
        if choice.failed and entry.state == "failed":
            continue
        if is_policy_key(entry.key):  # Its row may have the index of an earlier try.
            request.keys.append(entry.key)
        elif request.indexes and sum(last := request.indexes[-1]) == entry.index:
            request.indexes[-1] = last[0], last[1] + 1
        else:
            request.indexes.append((entry.index, 1))
    if plan.chosen or (choice.failed and plan.unfinished):
        plan.unchosen = unchosen_in(records.account, entries, chosen)
    return plan


def _chosen(indexes: range | Selection, choice: Choice, entries: Entries) -> Iterator[Entry]:
    """In index order, and reading only the segments that it must."""
    wanted = {
        each
        for asked in choice.indexes
        for each in range(max(asked.start, indexes.start), min(asked.stop, indexes.stop))
        if each in indexes
    }
    if choice.failed:
        wanted.update(entry.index for entry in entries.all("failed"))
    if choice.keys:
        return (entry for entry in map(entries.of, indexes) if entry.index in wanted or choice.keys_of(entry))
    return map(entries.of, sorted(wanted))


async def _keys_to_copy(rest: Rest, records: InstanceRecords, header: Any) -> list[str]:
    """Refuse if the outcomes that are to be kept are not there."""
    instance, account = records.instance, records.account
    has_outcomes = account.result.records.keys() - {"failed"}
    if not account.is_finished and has_outcomes and header is None:
        raise Refused(f"The checkpoint of {task_of(instance)} is no longer stored. A clear runs all its items.")
    keys: list[str] = []
    while not records.request and (some := (await rest.xcoms(instance).listing(len(keys), 100))[0]):
        keys += some
    if records.request or (missing := _linked_keys(account) - set(keys)):
        if other := records.request or getattr(await records_in_a_request(rest, instance), "request", None):
            return other.copied
        raise Refused(f"The outcomes of {task_of(instance)} are no longer stored: the XCom {min(missing)} is gone.")
    return [
        key
        for key in keys
        if key.startswith((f"{RECORDS_KEY}.", PAGE_KEY) if account.is_finished else f"{RECORDS_KEY}.")
    ]


def _linked_keys(account: Account) -> set[str]:
    result = account.result
    lists = [*result.records.values()]
    lists += [result.values, *result.inputs.values(), *account.pushed.values()] if account.is_finished else []
    return {key for links in lists for link in links for key in link.xcom_keys()}
