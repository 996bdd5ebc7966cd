"""
What a seed stands for. The faults that are no signal:

- timeout: The alarm of ``execution_timeout``, brought forward.
- mark-failed, clear: Through the REST API.
- upstream-cleared: An instance of a mapped upstream is cleared and loses its value: of the input at the moment
  ``input``, and else of a ``.partial()`` argument that each item reads. The value is back before the task gets its
  next chunk, or only after the try. Chunks hold two values.
- too-large: Status 413, as nginx sends it: for every write above a limit of 20 to 98 KB, or for the next 1 to 40
  writes of a checkpoint's rows however small. Results have 20 KB each, on the default XCom backend.
- api-errors: Status 500 for the next 1 to 40 requests.
- outage: Every connection is dropped for 0.5 to 7 s, heartbeats included.
- lost-reply: The server acts on the next 1 to 40 requests, and its replies are dropped.

The moments:

- input: Reading its items.
- fingerprint: Reading a mapped upstream that is a ``.partial()`` argument.
- mid-item: In a chosen item, while the others go on.
- mid-write: Writing a checkpoint, which has landed or not.
- after-last: Pushing its result, marking the checkpoint finished, reporting its success, or cleaning up.

In a group, over twice as many items are in flight as ``work`` can run, so a fault finds some between these steps:

- first: Its value is stored.
- side: In some plans. It takes the value of ``first``, and is plain, batched or iterates over that value.
- carry: It has ``do_xcom_push=False``, and hands ``work`` a value that can't be serialized.
- work: What the whole task is in other plans, with the same kinds, failures, batches and resources.
- last: In some plans. It joins ``work`` and ``side``, which then run side by side. Without it, ``side`` comes before
  ``carry``.
"""

from __future__ import annotations

import random
from typing import Literal, Self, get_args

import msgspec

from taskiter_runner.inputs.items import Items
from taskiter_runner.task.spread.dealing import dealt

Fault = Literal[
    "sigterm-task",
    "sigkill-task",
    "sigterm-supervisor",
    "sigkill-supervisor",
    "timeout",
    "mark-failed",
    "clear",
    "upstream-cleared",
    "too-large",
    "api-errors",
    "outage",
    "lost-reply",
]
Moment = Literal["input", "fingerprint", "mid-item", "mid-write", "after-last"]
Kind = Literal["sync", "async", "operator", "process"]
Change = Literal["nothing", "item", "shared"]
Rerun = Literal["of a success", "of a failure"]
LastStep = Literal["result", "finished", "success", "clean-up"]
Side = Literal["plain", "nested", "batched"]

FAULTS: tuple[Fault, ...] = get_args(Fault)
MOMENTS: tuple[Moment, ...] = get_args(Moment)
API_FAULTS = FAULTS[-4:]
SHARES = 2
KEY = "{item[0]}"
MAPPED_ITEMS = 24
MAPPED_CHUNK = 2
WORK = "work"
"""The step that has the plan's kind, failures and resources. A task that is no group has only this one."""
ONLY_GROUPS_FROM = 10**6
_SECONDS_OF_ITEMS = 5  # Time for three checkpoints, at their default interval.


class Strike(msgspec.Struct, frozen=True):
    """What is done to one try."""

    fault: Fault
    moment: Moment
    progress: float
    """For mid-item and mid-write: the share of the remaining items that comes before it."""
    last_step: LastStep
    """For after-last: which request."""
    lands: bool
    """Whether the server has acted on the request at which the try is held."""
    hangs: bool
    """Whether that request stays unanswered, or the cleared instance unfinished, for as long as the task lives."""
    size: int
    """How many requests fail, or for how many half seconds; or it sets the body limit, or picks the instance."""
    keeps_state: bool
    """Whether a clear asks Airflow 3.4 to keep the task state."""
    then_changes: Change

    @classmethod
    def drawn(cls, draw: random.Random, fault: Fault, moment: Moment) -> Self:
        return cls(
            fault,
            moment,
            progress=draw.uniform(0.1, 0.95),
            # Airflow disarms the timeout before it reports the success, and waits for the API to take the failure.
            # And after its result, a task writes nothing large.
            last_step=draw.choice(get_args(LastStep)[: {"timeout": 2, "too-large": 1}.get(fault)]),
            lands=draw.random() < 0.5,
            hangs=draw.random() < 0.4 and fault != "timeout",
            size=draw.choice([1, 2, 4, 8, 40] if fault != "outage" else [1, 3, 14]),
            keeps_state=draw.random() < 0.85,
            then_changes=draw.choices(get_args(Change), [5, 2, 1])[0],
        )

    @property
    def stops(self) -> bool:
        """Whether it tells the task to end, and does so before the task has reported its success."""
        is_late = self.moment == "after-last" and self.last_step in ("success", "clean-up")
        return self.fault not in (*API_FAULTS, "upstream-cleared") and not is_late

    @property
    def body_limit(self) -> int | None:
        """For too-large: the most bytes that a write may have. If None, ``size`` slots are refused however small."""
        return None if self.hangs and self.moment != "after-last" else 18_000 + 2_000 * self.size

    @property
    def upstream(self) -> str:
        """For upstream-cleared: the task whose instance it is."""
        return "items" if self.moment == "input" else "shared"

    def __str__(self) -> str:
        return f"{self.fault} at {self.moment}" + (f" ({self.last_step})" if self.moment == "after-last" else "")


class Group(msgspec.Struct, frozen=True):
    """Its steps are ``first``, ``carry``, whose value goes in memory, and ``work``; and those that it has besides."""

    side: Side | None
    """A step that takes the value of ``first``. It runs beside ``work`` if there is a last step, and else before."""
    has_last: bool
    reruns_from_work: bool

    @classmethod
    def of(cls, seed: int) -> Self | None:
        if seed < ONLY_GROUPS_FROM and seed % 7 not in (4, 5):
            return None
        draw = random.Random(f"group {seed}")
        return cls(draw.choice([None, *get_args(Side)]), draw.random() < 0.6, draw.random() < 0.5)

    @property
    def takes(self) -> dict[str, list[str]]:
        """For each step, those whose values it gets, in order. Each call of a nested step counts as a step."""
        sides = ["side0", "side1"] if self.side == "nested" else ["side"] if self.side else []
        takes = {"first": [], **{side: ["first"] for side in sides}, "carry": ["first"], WORK: ["carry"]}
        return takes | ({"last": [WORK, *sides]} if self.has_last else {"carry": ["first", *sides]})

    def __str__(self) -> str:
        return f"a group ({', '.join(self.takes)}{'; side is batched' * (self.side == 'batched')})"


class Plan(msgspec.Struct, frozen=True):
    """An item is known by its number, which is its index until the input is shuffled."""

    seed: int
    kind: Kind
    object_storage: bool
    spread: bool
    mapped: bool
    """Whether the items come from a mapped task, and mapped upstreams are read in several chunks."""
    items: int
    width: int
    padding: int
    """Bytes added to each result."""
    flaky: list[int]
    """The items whose first attempt in each try fails."""
    broken: list[int]
    """The items that fail for good in the first try."""
    on_kill: Literal["returns", "calls", "hangs"]
    strikes: list[Strike]
    clears_success: bool
    lost: list[int]
    """The items that fail in every try, and are tolerated."""
    keyed: bool
    """Whether items have keys, and are shuffled after each struck try that fails."""
    source: Literal["sync", "async"] | None
    resources: bool
    batch_size: int | None
    rerun: Rerun | None
    """If any, the last strike is on a try that runs `chosen` items again."""
    chosen: list[int]
    has_late_writes: bool
    """Whether the server carries out some of the task's writes and deletes again, in that try or after it."""
    upstream_runs_again: bool
    """Whether the task is cleared with an upstream task after the last struck try, if that has failed."""
    group: Group | None

    @classmethod
    def of(cls, seed: int) -> Self:
        """Any 12 seeds in a row have every fault, and any 60 have it at every moment."""
        draw = random.Random(seed)
        fault = FAULTS[seed % len(FAULTS)]
        strikes = [Strike.drawn(draw, fault, MOMENTS[(seed + seed // len(FAULTS)) % len(MOMENTS)])]
        if draw.random() < 0.5:  # Only a try that follows some work has anything to lose early on.
            earlier = Strike.drawn(draw, draw.choice(FAULTS[:5]), draw.choice(MOMENTS[2:4]))
            strikes.insert(0, earlier)
        is_mapped, is_large = fault == "upstream-cleared", fault == "too-large"
        items = MAPPED_ITEMS if is_mapped else draw.choice([24, 60, 200])
        last = strikes[-1]
        may_fail = len(strikes) == 1 and last.moment != "after-last" and fault in API_FAULTS
        spread, width = draw.random() < 0.15, draw.choice([1, 2, 4] if items < 100 else [4, 16])
        reruns: list[Rerun | None] = [None, None, None, None, *get_args(Rerun)]
        rerun, window = draw.choice(reruns), range(items // SHARES if spread else items)
        lost, *broken = draw.sample(window, 3)
        has_broken = rerun == "of a failure" or may_fail or draw.random() < 0.2 * (len(strikes) - 1)
        batch_size = min(draw.choice([1, 1, 3, 10]), len(window) // (4 * width))
        plan = cls(
            seed,
            kind=draw.choice(["sync", "sync", "async", "async", "operator", "operator", "process"]),
            object_storage=draw.random() < 0.5 and not is_large,
            spread=spread,
            mapped=is_mapped,
            items=items,
            width=width,
            padding=20_000 if is_large else draw.choice([0, 0, 500, 500, 20_000]),
            flaky=draw.sample(range(items), draw.choice([0, 3])),
            broken=broken if has_broken else [],
            on_kill=draw.choice(["returns", "calls", "hangs"]),
            strikes=strikes,
            clears_success=draw.random() < 0.15 or (last.moment, last.last_step) == ("after-last", "clean-up"),
            lost=[lost] if draw.random() < 0.3 else [],
            keyed=draw.random() < 0.4,
            source=None if spread else draw.choice([None, None, None, "sync", "async"]),
            resources=draw.random() < 0.5,
            batch_size=batch_size if batch_size > 1 else None,
            rerun=rerun,
            chosen=draw.sample(window, len(window) * 2 // 3) if rerun else [],
            has_late_writes=draw.random() < 0.4,
            upstream_runs_again=draw.random() < 0.25,
            group=Group.of(seed),
        )
        own = plan.own_items  # The numbers so far are places among these.
        of_own = {
            name: [own[at] for at in getattr(plan, name) if at < len(own)] for name in ("broken", "lost", "chosen")
        }
        return msgspec.structs.replace(plan, **of_own)

    @property
    def own_items(self) -> list[int]:
        """The numbers of those that the struck task instance has. They stay its own however they are shuffled."""
        if not self.spread:
            return list(range(self.items))
        items = Items(self.items, lambda indexes: (({"item": [number]}, (), None) for number in indexes))
        return list(dealt(0, SHARES, items, KEY if self.keyed else None, lambda: None))

    @property
    def dag_id(self) -> str:
        return "chaos" + "_spread" * self.spread + "_mapped" * self.mapped

    @property
    def shared_values(self) -> int:
        return 5 if self.mapped else 2

    @property
    def at_once(self) -> int:
        """How many items can be running."""
        return self.width * (self.batch_size or 1)

    @property
    def in_flight(self) -> int:
        """How many items of a group have begun. Some always wait between two steps."""
        return 2 * self.at_once + 1

    @property
    def stored_steps(self) -> list[str]:
        """The last gives the result."""
        return [step for step in self.group.takes if step != "carry"] if self.group else [WORK]

    @property
    def rerun_step(self) -> str | None:
        return WORK if self.rerun and self.group and self.group.reruns_from_work else None

    @property
    def call_seconds(self) -> float:
        return _SECONDS_OF_ITEMS * self.at_once * (SHARES if self.spread else 1) / self.items

    def __str__(self) -> str:
        traits = {
            self.kind: True,
            str(self.group): self.group,
            "spread": self.spread,
            "object storage": self.object_storage,
            "keyed": self.keyed,
            f"{self.source} source": self.source,
            "resources": self.resources,
            f"batches of {self.batch_size}": self.batch_size,
            f"rerun {self.rerun}" + " from a step" * bool(self.rerun_step): self.rerun,
            "late writes": self.has_late_writes,
            "an upstream that runs again": self.upstream_runs_again,
        }
        shown = ", ".join(name for name, applies in traits.items() if applies)
        return f"{', then '.join(map(str, self.strikes))}; {self.items} items, {shown}"
