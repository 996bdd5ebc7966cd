"""The rows of a DataFrame, a table or an array, as plain Python. It imports none of their libraries."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_CONVERSIONS = ("to_dicts", "to_pylist", "tolist", "to_list")
"""Those of a polars DataFrame, of Arrow, of NumPy and pandas' Series, and of a polars Series."""


def is_table(value: Any) -> bool:
    return any(hasattr(type(value), name) for name in (*_CONVERSIONS, "iloc"))


def may_hold_objects(table: Any) -> bool:
    """Say whether a cell could be any Python object, such as an exception."""
    kinds = table.dtypes if hasattr(type(table), "columns") and hasattr(type(table), "dtypes") else None
    return any(str(kind).lower() == "object" for kind in ([getattr(table, "dtype", None)] if kinds is None else kinds))


def rows_of(table: Any) -> Any:
    """Return a list, with a dict for each row that has named columns. For a scalar, such as NumPy's, return that."""
    kind = type(table)
    names = table.column_names if hasattr(kind, "column_names") else table.columns if hasattr(kind, "columns") else None
    if names is not None and len(set(names)) < len(names):
        raise ValueError("two of its columns have the same name")
    if hasattr(kind, "iloc"):
        return _of_pandas(table, names)
    dtype: Any = getattr(table, "dtype", None)
    if (fields := getattr(dtype, "names", None)) and table.ndim == 1:
        return _joined(fields, [rows_of(table[field]) for field in fields])
    if getattr(dtype, "kind", None) in ("M", "m") and dtype.str.endswith("[ns]"):  # NumPy would give integers.
        table = table.astype(dtype.str.replace("[ns]", "[us]"))
    return next(getattr(table, name)() for name in _CONVERSIONS if hasattr(kind, name))


def is_reordered(table: Any, rows: list[Any], arguments: Mapping[str, Any]) -> bool:
    """
    Say whether the rows are seen to be in another order than the items, whose arguments are given as columns.

    That shows in an index, or a column that is named like an argument or a field of one, with the same values in
    another order. Or in pandas' own numbering, once that is shuffled. One that tells the items apart and is in their
    order settles it.
    """
    given = list(arguments.items())
    given += [field for values in arguments.values() for field in _fields(values)]
    columns = {_singular(name): values for name, values in _fields(rows)}
    levels = _levels(table) if hasattr(type(table), "iloc") else []
    numbering = list(range(len(rows)))
    pairs = [(columns[_singular(name)], values) for name, values in given if _singular(name) in columns]
    pairs += [
        (level, values) for name, level in levels if name is not None or level != numbering for _, values in given
    ]
    is_shuffled = False
    for found, wanted in pairs:
        with suppress(TypeError, ValueError):  # The values can't be hashed or compared.
            if Counter(found) == (counts := Counter(wanted)):
                if found == list(wanted) and len(counts) == len(rows):
                    return False
                is_shuffled |= found != list(wanted)
    unnamed = (level for name, level in levels if name is None and all(type(each) is int for each in level))
    return is_shuffled or any(level != numbering == sorted(level) for level in unnamed)


def _fields(rows: Any) -> list[tuple[Any, list[Any]]]:
    if not rows or not all(isinstance(row, dict) for row in rows):
        return []
    return [(name, [row.get(name) for row in rows]) for name in rows[0]]


def _singular(name: Any) -> str:
    return str(name).removesuffix("s")


def _levels(table: Any) -> list[tuple[Any, list[Any]]]:
    index = table.index
    return [(name, _of_pandas(index.get_level_values(at), None)) for at, name in enumerate(index.names)]


def _of_pandas(table: Any, names: Any) -> list[Any]:
    if names is not None:
        columns = [_of_pandas(table.iloc[:, at], None) for at in range(len(names))]
        named = dict(zip(names, columns, strict=True))
        levels = {name: values for name, values in _levels(table) if name is not None}
        if any(name in named and named[name] != values for name, values in levels.items()):
            raise ValueError("its index has the name of a column with other values; rename or drop one of them")
        named = levels | named
        return _joined(named, list(named.values())) if named else [{} for _ in range(len(table))]
    return [None if is_missing else _plain(each) for each, is_missing in zip(table.tolist(), table.isna(), strict=True)]


def _plain(cell: Any) -> Any:
    """Airflow can't store pandas' own types of time."""
    if hasattr(cell, "to_pydatetime"):
        return cell.to_pydatetime(warn=False)
    if hasattr(cell, "to_pytimedelta"):
        return cell.to_pytimedelta()
    return rows_of(cell) if hasattr(cell, "tolist") else cell


def _joined(names: Any, columns: list[list[Any]]) -> list[dict[Any, Any]]:
    names = list(names)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
