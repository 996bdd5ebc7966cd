"""Taking up what earlier tries have left, and any rerun that has been asked for."""

from __future__ import annotations

import logging
import secrets

from taskiter_runner.items.fingerprints import ItemFingerprints
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk.state import CheckpointStorage
from taskiter_runner.storage import leftovers
from taskiter_runner.storage.checkpoints.checkpoint import Checkpoint, Try
from taskiter_runner.storage.checkpoints.rerun import Rerun, start_of
from taskiter_runner.storage.earlier import Earlier
from taskiter_runner.storage.ledger import Ledger

log = logging.getLogger("taskiter")


def this_try(parent: Parent, fingerprints: ItemFingerprints) -> Try:
    ti, retries = parent.ti, parent.node.retries or 0
    return Try(
        number=ti.try_number,
        # A clear moves max_tries, and a retry does not. Editing retries as well could move it back.
        round=f"{ti.max_tries}/{retries}",
        is_retry=ti.try_number > ti.max_tries - retries + 1,
        inputs=fingerprints.inputs_digest or secrets.token_hex(16),
        code=fingerprints.code_digest(),
    )


def resumed(parent: Parent, this: Try, ledger: Ledger, earlier: Earlier) -> Checkpoint:
    storage = CheckpointStorage(parent.ti, parent.context["task_state_store"])
    checkpoint = Checkpoint(storage, ledger, earlier, this)
    if this.number == 1:
        checkpoint.resume(parent.stop.check)
        return checkpoint
    checkpoint.resume(parent.stop.check, rerun := Rerun(storage, start_of(parent.context), parent.stop.check))
    if rerun.withdraw_overtaken(earlier):
        checkpoint.save(ledger.end)
    leftovers.purge(storage)
    if rerun:
        log.info("This is a rerun of chosen items, and the other outcomes of try %s are kept", rerun.account.try_number)
    if not rerun.remove(parent.ti):
        checkpoint.outdate_requests()
    return checkpoint
