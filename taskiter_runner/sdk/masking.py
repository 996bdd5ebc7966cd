"""Makes users' text fit to be stored and shown: masked, short, and valid in any database."""

from __future__ import annotations

import re
from functools import lru_cache

from airflow.sdk.log import redact

from taskiter_runner.core.errors import message_of
from taskiter_runner.core.keys import LONGEST_KEY, SUFFIX_LENGTH, digest_of, is_altered

LABEL_LENGTH = 120
ERROR_LENGTH = 500

# PostgreSQL's JSON holds neither NUL nor half a surrogate pair, and a terminal would obey the other controls.
_UNFIT = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_HARMLESS = re.compile(
    r"""(?<![a-z]) (?: secretar(?:y|ies|iat) | tokeni[sz]er
        | (?:max|min|num|n|total|input|output|prompt|completion|reasoning) [_-]? (?:new[_-]?)? tokens
        | tokens? [_-]? (?:count|limit|budget|usage) | ^ tokens [_-]? (?:used|per) ) (?![a-z])""",
    re.VERBOSE | re.IGNORECASE,
)
_ESCAPE = re.compile(r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4})""")


def masked(text: str, limit: int, *, keep_end: bool = False) -> str:
    """Mask first and cut second: half a secret would no longer be recognised."""
    text = without_secrets(text)
    if len(text) > limit:
        text = "…" + text[1 - limit :] if keep_end else text[: limit - 1] + "…"
    return _UNFIT.sub("\ufffd", text)


def fit_to_store(key: str) -> str:
    """A key that has to be masked or cut ends in a digest, so that it stays unique."""
    shown = masked(key, LONGEST_KEY)
    return key if shown == key and not is_altered(key) else f"{shown[: LONGEST_KEY - SUFFIX_LENGTH]}~{digest_of(key)}"


def are_fit_to_store(keys: list[str]) -> bool:
    """A quick test for many. If it says no, ask `fit_to_store` about each."""
    text = "\n".join(keys)
    is_plain = "~" not in text and (text.replace("\n", "").isprintable() or not _UNFIT.search(text))
    return is_plain and max(map(len, keys), default=0) <= LONGEST_KEY and not holds_a_secret(text)


def masked_key(key: str) -> str:
    """For one that `fit_to_store` has returned, before more secrets were known."""
    return without_secrets(key[:-SUFFIX_LENGTH]) + key[-SUFFIX_LENGTH:] if is_altered(key) else fit_to_store(key)


def one_line(label: str | None) -> str | None:
    return label and masked(label, LABEL_LENGTH).replace("\n", " ")


def describe(error: BaseException) -> str:
    return masked(f"{type(error).__name__}: {message_of(error)}".removesuffix(": "), ERROR_LENGTH)


def without_secrets(text: str) -> str:
    """Also those that ``repr()`` has escaped, as it does inside a list or a dict."""
    if "\\" not in (text := str(redact(text))):
        return text
    plain = _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)
    return text if (hidden := str(redact(plain))) == plain else hidden


def holds_a_secret(text: str) -> bool:
    return without_secrets(text) != text


@lru_cache(maxsize=4096)
def is_sensitive(name: str) -> bool:
    """Say whether Airflow hides whatever has this name, such as ``password``, and not for a word that only looks so."""
    return redact("", _HARMLESS.sub("_", name)) != ""
