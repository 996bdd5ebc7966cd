"""
Which SQL is known to leave its session as it was, in any dialect. What is not understood here is not known to.

That is one statement which reads or writes rows, names no variable, and calls only the common built-in functions.
"""

from __future__ import annotations

import re
from functools import lru_cache

_TOKEN = re.compile(
    r"""
      (?P<blank>   \s+ | --(?=\s|$)[^\r\n]* | /\*(?!M?!)(?:(?!/\*).)*?\*/ )
    | (?P<value>   [nx]?'[^'\\]*' | %\(\w+\)s | [:$]\w+ | \d[\d.]* )
    | (?P<name>    "[^"\\]*" | `[^`]*` )
    | (?P<word>    [^\W\d]\w*+(?!') )
    | (?P<sign>    :: | (?!--|//|/\*)[-+*/%<>=!|&^~?.,;()\[\]] )
    | (?P<unknown> . )
    """,
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_LONGEST_REMEMBERED = 10_000


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WRITING_INTO = _words("insert replace merge upsert")
_FIRST = _WRITING_INTO | _words("select with values update delete")
_OF_TRANSACTIONS = (["begin"], ["begin", "transaction"], ["start", "transaction"], ["commit"], ["rollback"])
_BEFORE_INTO = _WRITING_INTO | _words("ignore abort fail")
_BEFORE_BRACKETS = _words(
    """
    select from join on using where and or not in exists as values value set by having when then else case between like
    is all any some distinct union intersect except over filter group conflict key limit offset top returning with row
    count sum avg min max abs round floor ceil ceiling mod power sqrt exp ln log sign greatest least stddev variance
    coalesce nullif ifnull isnull nvl if iif iff cast convert try_cast char varchar varchar2 nvarchar decimal numeric
    number lower upper length len char_length substr substring trim ltrim rtrim replace concat concat_ws left right lpad
    rpad instr position md5 hex group_concat string_agg listagg array_agg json_extract json_value json_object json_array
    date time datetime timestamp now getdate curdate current_date current_timestamp extract year month day strftime
    date_format date_add date_sub dateadd datediff date_trunc trunc to_char to_date to_timestamp to_number
    row_number rank dense_rank ntile lag lead first_value last_value
    """
)
"""Keywords, types and functions. Any other function may be one that sets something, or reads what was set."""
_OTHER_STATEMENTS = _words(
    "use exec execute declare create alter dbcc open setuser revert begin nextval currval identity"
)
"""SQL Server needs no semicolon between statements, and a sequence remembers its last value for the session."""


def is_harmless(sql: object) -> bool:
    return isinstance(sql, str) and (_remembered if len(sql) <= _LONGEST_REMEMBERED else _is_harmless)(sql)


def _is_harmless(sql: str) -> bool:
    statements: list[list[str]] = [[]]
    for token in _TOKEN.finditer(sql):
        if (kind := token.lastgroup) == "unknown":
            return False
        if token[0] == ";":
            statements.append([])
        elif kind != "blank":
            statements[-1].append({"value": "?", "name": "_"}.get(kind or "") or token[0].lower())
    return all(each in _OF_TRANSACTIONS or _is_about_rows(each) for each in statements if each)


_remembered = lru_cache(maxsize=256)(_is_harmless)


def _is_about_rows(tokens: list[str]) -> bool:
    if next((each for each in tokens if each != "("), None) not in _FIRST or not _OTHER_STATEMENTS.isdisjoint(tokens):
        return False
    may_set = in_target = False
    for before, token in zip(["", *tokens], tokens, strict=False):
        if token == "into" and before not in _BEFORE_INTO:
            return False
        if token == "set" and not may_set:
            return False
        if token == "(" and before.isidentifier() and before not in _BEFORE_BRACKETS and not in_target:
            return False
        may_set = token == "update" or (may_set and token != "set")
        in_target = token == "into" or (in_target and (before in ("into", ".") or token == "."))
    return True
