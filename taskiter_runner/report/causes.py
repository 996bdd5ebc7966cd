"""Which cause a failure belongs to. It is the same in every process, so shares add up and a reader can tell too."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Container
from typing import NamedTuple

from taskiter_runner.core.outcome import Fault

OTHER = "other"
MESSAGE_LENGTH = 300
MOST_VARIANTS = 5
"""With more different quoted words than this, they are taken for the items' own data."""

# What differs from item to item within one cause: quoted text, paths, addresses and words with a digit.
# An HTTP status is the exception, because a 404 and a 503 call for different remedies.
_PARTICULARS = re.compile(
    r"""(?P<status> (?i: \b(?:http|status|code|error) ) \W{1,3} [45]\d\d \b
                  | ^ [45]\d\d (?= \W{1,3} (?: [A-Z] | message= ) ) )
        | (?P<word> '[^'\d/@]*' | "[^"\d/@]*" )
        | '[^']*' | "[^"]*" | (?<!\S) \S* [/@] \S* | (?<![\w.-]) [\w.-]* \d [\w.-]*""",
    re.VERBOSE,
)
_ABOUT_HTTP = re.compile("HTTP|Http|Status|Response|Api|API")
_LEADING_STATUS = re.compile(r"^(?=[45]\d\d\b)")


class CauseIds(NamedTuple):
    """The causes that a failure may be counted under, the narrowest first."""

    variant: str
    """Its type, its place, the shape of its message and the quoted words in that."""
    shape: str
    """The same without those words."""
    place: str
    """Only its type and its place."""

    def among(self, known: Container[str]) -> str:
        return next((each for each in self if each in known), OTHER)


def ids_of(fault: Fault) -> CauseIds:
    line = shortened(fault.message).partition("\n")[0]
    if _ABOUT_HTTP.search(fault.type):
        line = _LEADING_STATUS.sub("status ", line)
    variant = _PARTICULARS.sub(lambda match: match["status"] or match["word"] or "*", line)
    shape = _PARTICULARS.sub(lambda match: match["status"] or "*", line)
    return CauseIds(*(_digest(fault.type, fault.where, each) for each in (variant, shape, None)))


def shortened(message: str) -> str:
    return message if len(message) <= MESSAGE_LENGTH else message[: MESSAGE_LENGTH - 1] + "…"


def _digest(*parts: str | None) -> str:
    return hashlib.blake2s(ascii(parts).encode(), digest_size=4).hexdigest()
