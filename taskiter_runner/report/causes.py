"""Which cause a failure belongs to. It is the same in every process, so shares add up and a reader can tell too."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Container, Iterable
from http import HTTPStatus
from typing import NamedTuple

from taskiter_runner.core.outcome import Fault

OTHER = "other"
MESSAGE_LENGTH = 300
MOST_VARIANTS = 5
"""With more different words in one place than this, they are taken for the items' own data."""

_MAY_BE_A_STATUS = "?"
"""It ends the id of a variant that differs by a number which may be a status, and may be an id."""
_CODE = f"(?:{'|'.join(str(each.value) for each in HTTPStatus if each >= 400)}|52[0-9])"
_PHRASE = "|".join(re.escape(each.phrase) for each in HTTPStatus if each >= 400)
# What differs from item to item within one cause: quoted text, paths, addresses and words with a digit.
# An HTTP status is the exception, because a 404 and a 503 call for different remedies.
_PARTICULARS = re.compile(
    rf"""(?P<status> (?i: \b(?:http|status|status_?code|code|error) ) \W{{1,3}} [45]\d\d \b
                   | (?: (?i: \b(?:returned|answered|responded|replied|response|received|got|gave|said|says|with)
                              (?:\ an?)? ) | -> ) \W{{1,3}} {_CODE} \b (?! [.,]\d | \ [a-z]+[^su]s\b )
                   | (?<![\w./-]) {_CODE} (?= \W{{1,3}} (?i: {_PHRASE} | from\b | response\b | error\b ) )
                   | ^ [45]\d\d (?= \W{{1,3}} (?: [A-Z] | message= ) ) )
        | (?P<word> '[^'\d/@]*' | "[^"\d/@]*" )
        | (?P<number> (?<![\w./#-]) {_CODE} (?! [\w/@-] | [.,]\d ) )
        | '[^']*' | "[^"]*" | (?<!\S) \S* [/@] \S* | (?<![\w.-]) [\w.-]* \d [\w.-]*""",
    re.VERBOSE,
)
_ABOUT_HTTP = re.compile("HTTP|Http|Status|Response|Api|API")
_LEADING_STATUS = re.compile(r"^(?=[45]\d\d\b)")
_OF_PYDANTIC = re.compile(
    r"(?P<title>\d+ validation errors? for [^\n]*)\n(?:(?P<field>\S[^\n]*)\n)?  (?P<what>[^\n]*?)"
    r"(?: [\[(]type=(?P<kind>[\w.]+)|\n|$)"
)


class CauseIds(NamedTuple):
    """The causes that a failure may be counted under, the narrowest first."""

    variant: str
    """Its type, its place, the shape of its message and the quoted words in that."""
    shape: str
    """The same without those words."""
    families: tuple[str, ...]
    """The same with only two words from the ends of the message, for one that has an unquoted name."""
    place: str
    """Only its type and its place."""

    def among(self, known: Container[str]) -> str:
        return next((each for each in (self.variant, self.shape, *self.families, self.place) if each in known), OTHER)


def ids_of(fault: Fault) -> CauseIds:
    if invalid := _OF_PYDANTIC.match(fault.message):
        # Its first line is always the same. The first field and what is wrong with that make the cause.
        text = re.sub(r"\d+", "*", f"{invalid['title'].partition(' for ')[2]} {invalid['field']}")
        own = _digest(fault, f"{text} {invalid['kind'] or invalid['what']}")
        return CauseIds(own, own, (), _digest(fault, None))
    line = shortened(fault.message).partition("\n")[0]
    if _ABOUT_HTTP.search(fault.type):
        line = _LEADING_STATUS.sub("status ", line)
    found = list(_PARTICULARS.finditer(line))
    statuses = [match["status"][-3:] for match in found if match["status"]]
    keeps_numbers = not statuses and any(match["number"] for match in found)
    variant = _PARTICULARS.sub(lambda m: m["status"] or m["word"] or (keeps_numbers and m["number"]) or "*", line)
    shape = _PARTICULARS.sub(lambda match: match["status"] or "*", line)
    words = shape.split()
    ends = [(0,), (1,)] if len(words) == 2 else [(0, 1), (-2, -1), (0, -1)] if len(words) > 2 else []
    families = tuple(_digest(fault, [statuses, *((at, words[at]) for at in end)]) for end in ends)
    own = _digest(fault, variant) + _MAY_BE_A_STATUS * keeps_numbers
    return CauseIds(own, _digest(fault, shape), families, _digest(fault, None))


def are_data(variants: Collection[str], shape: str) -> bool:
    """Say whether the words that tell these variants apart are the items' own. A 404 beside a 17 is no status."""
    return len(variants) > MOST_VARIANTS or (shape in variants and any(_MAY_BE_A_STATUS in each for each in variants))


def largest_family(shapes: Iterable[CauseIds], least: int) -> str | None:
    """Return the id of the one that most of these belong to, if that is so many."""
    sizes = Counter(family for ids in shapes for family in ids.families)
    return next((family for family, size in sizes.most_common(1) if size >= least), None)


def headline(message: str) -> str:
    """Return the line that says what is wrong."""
    if invalid := _OF_PYDANTIC.match(message):
        return ": ".join(filter(None, invalid.group("title", "field", "what")))
    return message.partition("\n")[0]


def shortened(message: str) -> str:
    return message if len(message) <= MESSAGE_LENGTH else message[: MESSAGE_LENGTH - 1] + "…"


def _digest(fault: Fault, part: object) -> str:
    return hashlib.blake2s(ascii((fault.type, fault.where, part)).encode(), digest_size=4).hexdigest()
