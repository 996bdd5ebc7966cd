"""A customer API on a loopback port, with the habits of a real one: cursors, tokens that expire, and limits."""

from taskiter_conformance.crm.control import Account, Crm

__all__ = ["Account", "Crm"]
