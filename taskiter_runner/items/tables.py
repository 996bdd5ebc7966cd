"""The rows of a DataFrame, a table or an array, as plain Python. It imports none of their libraries."""

from __future__ import annotations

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


def _of_pandas(table: Any, names: Any) -> list[Any]:
    if names is not None:
        columns = [_of_pandas(table.iloc[:, at], None) for at in range(len(names))]
        return _joined(names, columns) if columns else [{} for _ in range(len(table))]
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
