"""Taking up what earlier tries have left, and any rerun that has been asked for."""

from __future__ import annotations

import logging
from functools import partial

from airflow.sdk.configuration import conf

from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.items.fingerprints import ItemFingerprints
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk.features import airflow_version
from taskiter_runner.sdk.state import CheckpointStorage
from taskiter_runner.storage import orphans
from taskiter_runner.storage.basis import Basis, bounded
from taskiter_runner.storage.checkpoints.rerun import Rerun, start_of
from taskiter_runner.storage.checkpoints.resumption import Resumption
from taskiter_runner.storage.checkpoints.trust import REVISION, Try
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.resuming.stored import StoredOutcomes
from taskiter_runner.task.incremental import Incremental

log = logging.getLogger("taskiter")


def this_try(parent: Parent, fingerprints: ItemFingerprints, upstreams: dict[str, str] | None) -> Try:
    ti, retries = parent.ti, parent.node.retries or 0
    first = max(1, min(ti.try_number, ti.max_tries - retries + 1))
    # What an incremental task's source no longer gives is removed, and not owed.
    has_source = parent.recipe.inputs.source is not None and not parent.policy.incremental
    shared = dict(fingerprints.shared_digests)
    shared[REVISION] = Fingerprinter("name").digest(parent.policy.revision)[:12]  # Also if the others have none.
    return Try(
        number=ti.try_number,
        # A clear moves max_tries, and a retry does not. Editing retries as well could move it back.
        round=f"{ti.max_tries}/{retries}",
        is_retry=ti.try_number > first,
        inputs=fingerprints.inputs_digest,
        code=fingerprints.code_digest(),
        basis=Basis(
            bounded(shared, "another argument or param") | {REVISION: shared[REVISION]},
            upstreams,
            parent.policy.key if has_source else None,
            first,
            first,
        ),
        has_source=has_source,
        is_wiped_on_success=conf.getboolean("state_store", "clear_on_success", fallback=False),
        clear_number=parent.context["dag_run"].clear_number,
        may_hide_clear=airflow_version() == "3.3",
        splits_pushes=parent.policy.batch_size is not None and not parent.node.multiple_outputs,
    )


def resume(
    parent: Parent, this: Try, ledger: Ledger, stored: StoredOutcomes, incremental: Incremental | None
) -> Resumption:
    storage = CheckpointStorage(parent.ti, parent.context["task_state_store"])
    resumption = Resumption(storage, ledger, stored, this, parent.stop.check)
    rerun = Rerun(storage, start_of(parent.context), parent.stop.check) if this.number > 1 else None
    checkpoint = resumption.run(rerun, partial(incremental.inherit, this) if incremental else None)
    if incremental:
        incremental.resume(checkpoint, this)
    if rerun is None:
        return resumption
    orphans.purge(storage)
    if rerun:
        log.info("This is a rerun of chosen items, and the other outcomes of try %s are kept", rerun.account.try_number)
    if not rerun.remove(parent.ti):
        checkpoint.outdate_requests()
    return resumption
