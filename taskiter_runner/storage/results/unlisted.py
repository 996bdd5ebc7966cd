"""The results that have no XCom of their own: one of very many keys, and what a setup made before it failed."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import finals
from taskiter_runner.storage.keys import COMBINED_KEY, Origin
from taskiter_runner.storage.results import keyed
from taskiter_runner.storage.results.fetching import accounts_of, fetch_for, whole_handle
from taskiter_runner.storage.results.format import Account, Handle, Link, joined, marked
from taskiter_runner.storage.results.iterable import XComIterable
from taskiter_runner.storage.xcom_access import XComOwner


def find(origin: Origin, node: Any) -> XComIterable[Any] | None:
    """:param node: The iterated task that was asked, or None if the reader does not have its Dag."""
    may_be_combined = origin.key != xcoms.RETURN_KEY and origin.map_index in (None, -1)
    handle = _in_combined_column(origin) if may_be_combined else None
    if handle is None and node is not None and node.is_setup:
        handle = _in_accounts(origin, node)
    return None if handle is None else XComIterable([handle], fetch_for(handle))


def _in_combined_column(origin: Origin) -> Handle | None:
    holder = XComOwner(origin.dag_id, str(origin.run_id), origin.task_id)
    stored = xcoms.fetch_one_stored(*holder[:3], COMBINED_KEY, -1, prior_dates=origin.prior_dates)
    if (found := None if stored is None else xcoms.load(stored)) is not None:
        holder = holder._replace(run_id=found["run_id"])
    if found is not None or xcoms.is_iterated(origin.dag_id, origin.task_id):
        found = finals.latest(holder, COMBINED_KEY, found, -1)
    return None if found is None else keyed.handle_for(origin.key, whole_handle(found, False)[0])


def _in_accounts(origin: Origin, node: Any) -> Handle | None:
    is_spread = hasattr(type(node), "shares_id")
    holder = XComOwner(origin.dag_id, str(origin.run_id), node.shares_id if is_spread else node.task_id)
    own_index = -1 if origin.map_index is None else origin.map_index
    if not (accounts := accounts_of(holder, None if is_spread else own_index)):
        return None
    whole = joined(accounts)
    if origin.key != xcoms.RETURN_KEY:
        whole = replace(
            whole, values=[link for each in accounts for link in marked(_pushed(each, origin.key), share=each.share)]
        )
    return whole if whole.values else None


def _pushed(account: Account, key: str) -> list[Link]:
    if COMBINED_KEY not in account.pushed:
        return account.pushed.get(key, [])
    handle = keyed.handle_for(key, replace(account.result, values=account.pushed[COMBINED_KEY]))
    return handle.values if handle else []
