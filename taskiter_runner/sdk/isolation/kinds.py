"""What a value is to a copier, and which values are directly inside it."""

from __future__ import annotations

import copyreg
import dis
import functools
import gc
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum, auto
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any, TypeVar

from airflow.sdk import DAG, BaseOperator

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.sdk.xcom_args import LAZY_SEQUENCES, Node, Reference

T = TypeVar("T")


class Kind(Enum):
    FIXED = auto()
    """It can't be changed, or there is meant to be only one of it."""
    CLIENT = auto()
    RANDOM = auto()
    """A random generator."""
    CONTAINER = auto()
    TUPLE = auto()
    RECORD = auto()
    """An object that is copied even if it holds a client, such as a dataclass or a hook."""
    OBJECT = auto()
    """Any other whose attributes are all of it."""
    WRAPPER = auto()
    """It is made from its parts and can't be given others, such as a bound method."""
    FUNCTION = auto()
    CELL = auto()
    ARRAY = auto()
    FRAME = auto()
    """Of pandas."""
    OPAQUE = auto()
    """Only its own code can copy it."""


_DATA_MARKS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__", "template_fields", "openapi_types")

# By name, as many of these need not be installed.
_FIXED = frozenset(
    {f"builtins.{name}" for name in ("int", "float", "complex", "str", "bytes", "range", "slice", "type", "module")}
    | {f"builtins.{name}" for name in ("NoneType", "ellipsis", "code", "property", "method_descriptor")}
    | {f"datetime.{name}" for name in ("date", "time", "timedelta", "tzinfo")}
    | {"enum.Enum", "decimal.Decimal", "fractions.Fraction", "uuid.UUID", "re.Pattern", "re.Match"}
    | {"logging.Logger", "logging.LoggerAdapter", "structlog._base.BoundLoggerBase"}
    | {"structlog._config.BoundLoggerLazyProxy", "functools._lru_cache_wrapper", "numpy.number", "numpy.dtype"}
    | {"numpy.bool", "numpy.datetime64", "numpy.ufunc", "numpy._ArrayFunctionDispatcher", "ipaddress._IPAddressBase"}
    | {"sqlalchemy.engine.row.Row", "sqlalchemy.engine.row.RowMapping", "sqlite3.Row", "asyncpg.protocol.record.Record"}
    | {"asyncpg.Record", "pandas._libs.missing.C_NAType", "types.UnionType", "jinja2.environment.Template"}
    | {"sqlalchemy.sql.visitors.Visitable", "_struct.Struct", "sklearn.tree._tree.Tree"}
    | {"scipy.spatial._ckdtree.cKDTree", "pandas._libs.tslibs.period._Period", "pandas._libs.interval.IntervalMixin"}
    | {"time.struct_time", "os.stat_result", "pydantic.networks._BaseUrl"}
    | {f"pyarrow.lib.{name}" for name in ("_Tabular", "Array", "ChunkedArray", "Schema", "DataType", "Scalar")}
    | {f"kubernetes{flavor}.client.configuration.Configuration" for flavor in ("", "_asyncio")}
)
_CLIENTS = frozenset(
    {"_thread.lock", "_thread.RLock", "_thread._local", "threading.Condition", "asyncio.mixins._LoopBoundMixin"}
    | {"weakref.ReferenceType", "weakref.finalize", "unittest.mock.NonCallableMock", "numpy.memmap"}
    | {"os._Environ", "multiprocessing.synchronize.SemLock", "multiprocessing.managers.BaseProxy"}
    | {"botocore.client.BaseClient", "botocore.session.Session"}
)
_RANDOM = frozenset({"_random.Random", "numpy.random._generator.Generator", "numpy.random.mtrand.RandomState"})
_FRAMES = frozenset({"pandas.core.generic.NDFrame"})
_OWN_COPYING = ("__deepcopy__", "__reduce__", "__reduce_ex__")


def _by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.lru_cache(maxsize=4096)(function)


def _viewed(view: Any) -> list[Any]:
    return gc.get_referents(view)[:1]


def _partial_like(old: Any, new: Any) -> Any:
    count = len(old.args) + 1
    made = functools.partial(new[0], *new[1:count], **dict(zip(old.keywords, new[count:], strict=True)))
    vars(made).update(vars(old))
    return made


WRAPPERS: dict[Any, tuple[Callable[[Any], list[Any]], Callable[[Any, list[Any]], Any]]] = {
    frozenset: (list, lambda _, new: frozenset(new)),
    MethodType: (lambda old: [old.__self__], lambda old, new: MethodType(old.__func__, *new)),
    BuiltinMethodType: (lambda old: [old.__self__], lambda old, new: getattr(new[0], old.__name__)),
    functools.partial: (lambda old: [old.func, *old.args, *old.keywords.values()], _partial_like),
    MappingProxyType: (_viewed, lambda _, new: MappingProxyType(*new)),
    **{
        type(getattr(mapping, name)()): (_viewed, lambda _, new, name=name: getattr(new[0], name)())
        for mapping in (dict[Any, Any](), OrderedDict[Any, Any]())
        for name in ("keys", "values", "items")
    },
}
"""By type: how to get the parts, and how to make one like it from others."""


@_by_class
def is_data(kind: Any) -> bool:
    """Say whether it is a container, or a class that declares its fields."""
    if issubclass(kind, (Reference, DAG, BaseOperator, type, *LAZY_SEQUENCES)):
        return False
    if issubclass(kind, tuple):
        return kind is tuple or hasattr(kind, "_fields")
    return issubclass(kind, dict | list | set | deque | bytearray | UserDict | UserList) or any(
        hasattr(kind, mark) for mark in _DATA_MARKS
    )


@_by_class
def has_slots(cls: Any) -> bool:
    return any(type(each) is MemberDescriptorType for base in cls.__mro__ for each in vars(base).values())


def is_array(kind: Any) -> bool:
    """Say whether it is something like a NumPy array or a DataFrame."""
    return hasattr(kind, "__array__") and hasattr(kind, "copy") and hasattr(kind, "shape")


@_by_class
def kind_of(cls: Any) -> Kind:
    names = {f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__}
    is_airflows = issubclass(cls, (Reference, DAG, Node, *LAZY_SEQUENCES))
    is_ours = cls.__module__.startswith("taskiter_") and not is_data(cls)
    if cls is object or is_airflows or is_ours or names & _FIXED or hasattr(cls, "joinpath"):
        return Kind.FIXED
    if names & _CLIENTS:
        return Kind.CLIENT
    if names & _RANDOM:
        return Kind.RANDOM
    if issubclass(cls, tuple):
        return Kind.TUPLE if is_data(cls) else Kind.OPAQUE
    if issubclass(cls, dict | list | set | deque | bytearray):
        return Kind.CONTAINER
    if is_data(cls) or hook_base(cls):
        return Kind.RECORD
    if cls in WRAPPERS:
        return Kind.WRAPPER
    if cls is FunctionType or cls is CellType:
        return Kind.FUNCTION if cls is FunctionType else Kind.CELL
    if "numpy.ndarray" in names or names & _FRAMES:
        return Kind.FRAME if names & _FRAMES else Kind.ARRAY
    if hasattr(cls, "__del__") and not hasattr(cls, "getvalue"):  # A copy would free what the original still uses.
        return Kind.CLIENT
    if cls is SimpleNamespace or _is_only_attributes(cls):
        return Kind.OBJECT
    return Kind.FIXED if _is_hashed_by_value(cls) else Kind.OPAQUE


def members(value: Any) -> Iterable[Any]:
    """Return the values directly inside a container or a data object."""
    if not is_data(value.__class__):
        return ()
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple | set | deque | bytearray) else attributes(value).values()


def parts(value: Any) -> list[Any]:
    """Return the values directly inside any value, as far as they can be seen."""
    cls: Any = type(value)
    if cls is list or cls is tuple:
        return list(value)
    if cls is dict:
        return [*value.values(), *(() if SCALARS.issuperset(map(type, value)) else value)]
    match kind_of(cls):
        case Kind.CONTAINER | Kind.TUPLE:
            keys = value if isinstance(value, dict) else ()
            return [*(() if isinstance(value, bytearray) else members(value)), *keys, *attributes(value).values()]
        case Kind.RECORD | Kind.OBJECT:
            return list(attributes(value).values())
        case Kind.WRAPPER:
            return WRAPPERS[cls][0](value)
        case Kind.FUNCTION:
            return [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())] if has_state(value) else []
        case Kind.CELL:
            return gc.get_referents(value)
        case Kind.ARRAY:
            return _changeable_cells(value)
        case Kind.FRAME:
            return [cell for _, column in object_columns(value) for cell in _changeable_cells(column)]
    return []


def attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, dict | list | set | deque | bytearray | tuple | SimpleNamespace):
        return dict(getattr(value, "__dict__", {}))
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def object_columns(frame: Any) -> list[tuple[int, Any]]:
    """Return, with their positions, the arrays of those that hold anything that can be changed."""
    dtypes = [frame.dtype] if frame.ndim == 1 else frame.dtypes
    positions = [at for at, dtype in enumerate(dtypes) if str(dtype) == "object"]
    columns = [(at, (frame if frame.ndim == 1 else frame.iloc[:, at]).to_numpy()) for at in positions]
    return [(at, column) for at, column in columns if _changeable_cells(column)]


def has_state(function: Any) -> bool:
    """Say whether it has data to itself. That of a function at the top of a module is the module's."""
    if "<" not in function.__qualname__:
        return False
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    held += gc.get_referents(*function.__closure__ or ())
    return _assigns_outside(function.__code__) or any(
        kind_of(type(each)) not in (Kind.FIXED, Kind.FUNCTION) for each in held
    )


def can_copy_itself(value: Any) -> bool:
    if hasattr(cls := type(value), "__deepcopy__") or cls is memoryview or cls in copyreg.dispatch_table:
        return True
    if is_hasher(cls):
        return True
    with suppress(Exception):
        value.__reduce_ex__(4)
        return True
    return False


def is_hasher(cls: Any) -> bool:
    """Those of ``hashlib`` can't be pickled, and have a method that copies them."""
    return hasattr(cls, "hexdigest") and hasattr(cls, "copy")


def hook_base(cls: type) -> Any:
    """Return Airflow's ``BaseHook`` if it is among the bases. A task that has no hook need not import it."""
    return next((base for base in cls.__mro__ if base.__module__ == "airflow.sdk.bases.hook"), None)


def is_hook(value: Any) -> bool:
    return hook_base(type(value)) is not None


def is_told_by_identity(value: Any) -> bool:
    """Say whether a copy of this object would not be equal to it."""
    cls: Any = type(value)
    return cls.__eq__ is object.__eq__ and kind_of(cls) in (Kind.OBJECT, Kind.RECORD)


def _changeable_cells(array: Any) -> list[Any]:
    if array.dtype.kind != "O":
        return []
    changeable = {cls for cls in set(map(type, array.flat)) if kind_of(cls) is not Kind.FIXED}
    return [cell for cell in array.flat if type(cell) in changeable] if changeable else []


@functools.lru_cache(maxsize=1024)
def _assigns_outside(code: CodeType) -> bool:
    return any(each.opname == "STORE_DEREF" and each.argval in code.co_freevars for each in dis.get_instructions(code))


def _is_hashed_by_value(cls: Any) -> bool:
    """Such as a URL or a geometry. By Python's rules, it then never changes."""
    is_hashed = cls.__hash__ not in (None, object.__hash__) and cls.__eq__ is not object.__eq__
    return is_hashed and not cls.__dictoffset__ and not hasattr(cls, "__setitem__")


def _is_only_attributes(cls: Any) -> bool:
    if any(getattr(cls, name, None) is not getattr(object, name, None) for name in _OWN_COPYING):
        return False
    try:
        object.__new__(cls)  # It refuses a class that is written in C, in whole or in part.
    except TypeError:
        return False
    slots = sum(len(vars(base).get("__slots__", ())) for base in cls.__mro__)
    return bool(cls.__basicsize__ <= object.__basicsize__ + 8 * (slots + 2))
