"""Starting the API on a stack, and steering it from outside."""

from __future__ import annotations

import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx

if TYPE_CHECKING:
    from taskiter_conformance.stack import Stack


class Crm:
    """The server, which ends with the stack. `server` lists its routes."""

    def __init__(self, stack: Stack) -> None:
        self.url = stack.serve("crm", sys.executable, "-P", Path(__file__).with_name("server.py"))

    def account(self, name: str | None = None, **settings: Any) -> Account:
        """Open an account with customers, limits and counts of its own. ``settings`` are `server.Settings`."""
        account = Account(f"{self.url}/{name or secrets.token_hex(4)}")
        account.change(**settings)
        return account


class Account:
    def __init__(self, url: str) -> None:
        self.url = url
        """What the routes follow, as in ``f"{url}/customers"``."""

    def change(self, **settings: Any) -> None:
        """Takes effect at once, also while it is being called."""
        self._ask("PATCH", "settings", json=settings)

    def usage(self) -> dict[str, Any]:
        """Return `server.Usage` as a dict."""
        return self._ask("GET", "usage")

    def _ask(self, method: str, route: str, **options: Any) -> dict[str, Any]:
        response = httpx.request(method, f"{self.url}/{route}", trust_env=False, timeout=60, **options)
        if response.is_error:
            raise ValueError(f"{method} {route} answered {response.status_code}: {response.text}")
        return dict(response.json())
