"""Which finished items a rerun would run although nobody chose them, as the function that decides it says."""

from __future__ import annotations

from typing import NamedTuple

from taskiter_runner.core import fingerprint
from taskiter_runner.core.block import Block
from taskiter_runner.core.outcome_block import OWES_CALLBACK
from taskiter_runner.storage.results.entries import Entries
from taskiter_runner.storage.results.format import Account
from taskiter_runner.storage.resuming.resolve import Resolver
from taskiter_runner.storage.resuming.stored import StoredOutcomes


class Unchosen(NamedTuple):
    without_fingerprint: int = 0
    in_calls: int = 0
    """Their batch's call pushed XComs or owes a callback, and is kept whole or not at all."""


def unchosen_in(account: Account, entries: Entries, chosen: set[int]) -> Unchosen:
    """Play the start of the next try on the records, for an input that has not changed."""
    stored, to_run = StoredOutcomes(range(account.start, account.stop)), []
    stored.holds_failures_up_to = account.try_number
    for records in (block for reader in entries.records.values() for block in reader):
        # Each item is where it was, so its index serves for its key. A try that has ended has run its callbacks.
        records = records.without_flags(0 if account.state == "running" else OWES_CALLBACK)
        records.keys, first = [], len(stored)
        stored.add(records)
        if positions := [at for at, index in enumerate(records.indexes) if index in chosen]:
            stored.add(stored.withdrawal([first + at for at in positions], records.take(positions), account.try_number))
    resolver = Resolver(stored, is_batched=True)
    for start in range(account.start, account.stop, 10_000):
        block = Block(list(range(start, min(account.stop, start + 10_000))))
        block.stored_rows = stored.rows_for(block)
        block.fingerprints = [
            fingerprint.NONE if row is None else stored.fingerprints[row] for row in block.stored_rows
        ]
        to_run.append(resolver.resolve(block).to_run)
    block = Block.joined([*to_run, resolver.rest().to_run])
    items = zip(block.indexes, block.stored_rows, block.fingerprints, strict=True)
    others = [own for index, row, own in items if row is not None and index not in chosen]
    return Unchosen(without := others.count(fingerprint.NONE), len(others) - without)
