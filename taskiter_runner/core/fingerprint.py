"""
Digests of values that are the same in every process.

A value's canonical text tells types apart, also in keys, and ignores order where the type's equality does. Objects are
described by what pickle would ask them for; nothing is pickled. Stored checkpoints depend on these texts.
"""

from __future__ import annotations

import copy
import copyreg
import functools
import inspect
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from itertools import chain
from types import CodeType, MappingProxyType
from typing import Any, Literal

from taskiter_runner.core import callables
from taskiter_runner.core.canonical_text import Outline, text_of

SCALARS = frozenset({int, str, float, bool, bytes, type(None)})

NONE = 0
"""The fingerprint of an item that has none. It matches nothing."""

_SHORT = 200
_FEW = 8
"""A longer list of scalars gets an outline with no members, so that it is written once however often it occurs."""

_BLIND_TO_ORDER: tuple[Any, ...] = (dict.__eq__, Mapping.__eq__, set.__eq__, frozenset.__eq__, object.__eq__)

_new_digest = blake2b(digest_size=8).copy


class _NoTree(Exception):
    pass


class _ClassOfObject:
    """A class that pickle names in order to make an object. It is no callable that someone has passed."""

    def __init__(self, kind: type) -> None:
        self.outline = Outline(name_of(kind), [([], None, None)])


class PlainFingerprinter:
    """
    Writes canonical texts of Python's own values. Any thread may use one.

    :param counted: What counts of a callable: nothing; its name and the data that it carries; those and its code, as
        for an item; or only its code.
    :param lenient: Stand in a type's name for a value that can't be described, instead of raising. Different values
        may then share a text, so no outcome may rest on it.
    :param takes_clients: Describe a client by its settings wherever it stands, and not only inside a callable.
    :param minds_order: Count the order of every dict and set, which code that loops over one depends on.
    :param on_read: Called before each value of a lazy upstream is read.
    """

    lazy_types: tuple[type[Sequence[Any]], ...] = ()
    """The sequences whose values take requests to read."""

    def __init__(
        self,
        counted: Literal["ignored", "name", "item", "code"],
        *,
        lenient: bool = False,
        takes_clients: bool = False,
        minds_order: bool = False,
        on_read: Callable[[], None] = lambda: None,
    ) -> None:
        self._is_remembering = False
        self._known: dict[int, tuple[str, Any]] = {}
        self._counted = counted
        self._lenient = lenient
        self._takes_clients = takes_clients
        self._minds_order = minds_order
        self._is_inside_callable = False
        self._on_read = on_read

    def digest(self, value: Any) -> str:
        return blake2b(self.text(value).encode(), digest_size=16).hexdigest()

    def remember(self, value: Any) -> None:
        """From now on, let a digest stand for this very object, which must not change."""
        self._known[id(value)] = self.digest(value), value

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Meanwhile, each lazy upstream or callable that is met is remembered as it is now, and read only once."""
        self._is_remembering = True
        try:
            yield
        finally:
            self._is_remembering = False

    def text(self, value: Any) -> str:
        try:
            # Most items are a few named scalars or rows.
            if type(value) is dict and not self._minds_order and id(value) not in self._known:
                pairs = []
                for k, v in value.items():
                    if type(k) is not str or not (text := ascii(v) if type(v) in SCALARS else self._of_row(v)):
                        break
                    pairs.append(f"{k!a}:{text}")
                else:
                    pairs.sort()
                    return f"{{{','.join(pairs)}}}"
            return self._of_tree(value, {})
        except Exception:
            pass  # Not within the handler, or any later error would be chained to this one.
        try:
            return text_of(value, self._outline)
        except RecursionError:
            if self._lenient:
                return name_of(type(value))
            raise

    def _of_row(self, value: Any) -> str | None:
        """A short cut to the same text, for a small container of scalars."""
        kind = type(value)
        if kind not in (tuple, dict, list) or len(value) > _SHORT or id(value) in self._known:
            return None
        if not SCALARS.issuperset(map(type, value)):
            return None
        if kind is not dict:
            text = ascii(value)
        elif SCALARS.issuperset(map(type, value.values())):
            text = f"{{{','.join(sorted([f'{k!a}:{v!a}' for k, v in value.items()]))}}}"
        else:
            return None
        return text if len(text) <= _SHORT else None

    def _of_tree(self, value: Any, seen: dict[int, tuple[str | None, Any]]) -> str:
        """A short cut to the same text, for a value in which no large part occurs twice. It reads no upstream."""
        kind = type(value)
        if kind in SCALARS:
            return ascii(value)
        if known := self._known.get(identity := id(value)):
            return known[0]
        if met := seen.get(identity):
            if met[0] is None:
                raise _NoTree
            return met[0]
        seen[identity] = None, value  # Alive, for its id's sake.
        if kind is dict:
            pairs = [
                f"{ascii(k) if type(k) is str else self._of_tree(k, seen)}:"
                f"{ascii(v) if type(v) in SCALARS else self._of_tree(v, seen)}"
                for k, v in value.items()
            ]
            text = "{" + ",".join(pairs if self._minds_order else sorted(pairs)) + "}"
        elif kind is list or kind is tuple:
            is_flat = SCALARS.issuperset(map(type, value))
            text = ascii(value) if is_flat else f"{kind.__name__}({','.join([self._of_tree(x, seen) for x in value])})"
        elif isinstance(value, self.lazy_types):
            raise _NoTree
        else:
            outline = self._other(value)
            text = (
                outline
                if isinstance(outline, str)
                else outline.filled([self._of_tree(x, seen) for x in outline.members])
            )
        if len(text) <= _SHORT:
            seen[identity] = text, value
        return text

    def _outline(self, value: Any) -> Outline | str:
        kind = type(value)
        if known := self._known.get(id(value)):
            return known[0]
        try:
            if kind in SCALARS:
                return ascii(value)
            if kind is dict:
                pairs = [Outline("", pair, separator=":") for pair in value.items()]
                return Outline("{", pairs, "}", is_ordered=self._minds_order)
            if kind is list or kind is tuple:
                if not SCALARS.issuperset(map(type, value)):
                    return Outline(f"{kind.__name__}(", value, ")")
                return Outline(ascii(value), ()) if len(value) > _FEW else ascii(value)
            return Outline(self._lazy(value), ()) if isinstance(value, self.lazy_types) else self._other(value)
        except Exception:
            if self._lenient:
                return name_of(kind)
            raise

    def _other(self, value: Any) -> Outline | str:
        kind = type(value)
        if kind is _ClassOfObject:
            return value.outline  # type: ignore[no-any-return]
        if isinstance(value, set | frozenset):
            is_ordered = kind.__eq__ not in _BLIND_TO_ORDER and inspect.isfunction(kind.__iter__)
            return Outline(f"{name_of(kind)}(", list(value), ")", is_ordered=is_ordered or self._minds_order)
        if (settings := callables.aws_settings_of(value)) is not None:
            return Outline(name_of(kind), [settings])
        if self._takes_clients:
            if callables.holds_no_data(value):
                return name_of(kind)
            if (settings := callables.settings_of(value)) is not None:
                return Outline(name_of(kind), [settings])
        if callable(value):
            return self._callable(value)
        if (contents := _contents_of(value)) is not None:
            return Outline(name_of(kind), [contents])
        if isinstance(reduced := self._reduced(value), str):
            return f"global({reduced!a})"
        _, arguments, *rest = reduced
        if not self._is_inside_callable:
            arguments = tuple([_ClassOfObject(each) if isinstance(each, type) else each for each in arguments])
        return Outline(name_of(kind), [(arguments, *rest)])

    def _reduced(self, value: Any) -> tuple[Any, ...] | str:
        """Return a global's name; or what makes the object, the arguments of that, its state, members and pairs."""
        reduce = copyreg.dispatch_table.get(type(value))
        try:
            reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            if not (self._takes_clients and callables.refuses_pickling(value)):
                raise
            reduced = type(value), (), object.__getstate__(value)
        if isinstance(reduced, str):
            return reduced
        make, arguments, state, members, pairs = (*reduced, None, None, None)[:5]
        pairs = list(pairs or ())
        is_ordered = len(pairs) > 1 and type(value).__eq__ not in _BLIND_TO_ORDER
        return make, arguments, state, list(members or ()), pairs if is_ordered else dict(pairs)

    def _callable(self, value: Any) -> Outline | str:
        if self._counted == "ignored":
            return _ClassOfObject(value).outline if isinstance(value, type) else "code"
        if self._counted == "code":
            return self._code(value)
        if not self._is_inside_callable:
            inside = copy.copy(self)
            inside._is_inside_callable = inside._takes_clients = True
            return self._noted(value, f"callable({inside.digest(value)})")
        if (data := callables.carried_by(value)) is None:
            data = callables.full_name(type(value)), self._reduced(value), getattr(value, "__wrapped__", None)
        functions = callables.functions_of(value) if self._counted == "item" else []
        code = [compiled(function.__code__) for function in functions]
        return Outline(ascii(callables.full_name(value)), [(data, code)])

    def _code(self, value: Any) -> Outline | str:
        if isinstance(value, type):
            functions = [vars(value)[name] for name in sorted(vars(value)) if inspect.isfunction(vars(value)[name])]
            return Outline("", [functions])
        if isinstance(value, functools.partial):
            return Outline("", [(value.func, value.args, value.keywords)])
        function = inspect.unwrap(value)
        return compiled(function.__code__) if hasattr(function, "__code__") else name_of(type(value))

    def _lazy(self, sequence: Sequence[Any]) -> str:
        digest = blake2b(digest_size=16)
        for position in range(len(sequence)):
            self._on_read()
            digest.update(f"{self.text(sequence[position])},".encode())
        return self._noted(sequence, f"sequence({digest.hexdigest()})")

    def _noted(self, value: Any, text: str) -> str:
        if self._is_remembering:
            self._known[id(value)] = text, value
        return text


@functools.lru_cache(maxsize=1024)
def compiled(code: CodeType) -> str:
    """Return the canonical text of some code, which comments and layout don't change."""
    text = PlainFingerprinter("code").text
    constants = [compiled(each) if isinstance(each, CodeType) else text(each) for each in code.co_consts]
    return text((code.co_code, code.co_names, constants))


def _contents_of(value: Any) -> tuple[Any, ...] | None:
    """Return the data of a view or of a database driver's row, if pickle can't give it. Otherwise None."""
    kind = type(value)
    if kind is memoryview:  # As psycopg2 gives for a binary column.
        return value.format, value.shape, value.tobytes()
    if kind is MappingProxyType:
        return (value.copy(),)
    if not hasattr(kind, "__getitem__"):
        return None
    if callables.is_a(value, "sqlite3.Row", "asyncpg.protocol.record.Record", "asyncpg.Record"):
        return list(value.keys()), list(value)
    is_sqlalchemys = callables.is_a(value, "sqlalchemy.engine.row.Row", "sqlalchemy.engine.row.RowMapping")
    # It files a column that has no label, such as count(*), under a name that holds an address.
    if is_sqlalchemys and any(isinstance(key, str) and "%(" in key for key in value._parent._keymap):
        return list(value._parent.keys), list(value._data)
    return None


def of_text(text: str) -> int:
    """Return the 64-bit fingerprint of a canonical text. It is never `NONE`."""
    digest = _new_digest()
    digest.update(text.encode())
    return int.from_bytes(digest.digest()) or 1


def of_columns(texts: dict[str, list[str]]) -> list[int]:
    """For items with the same names, none with a ``%``, from the `flat_texts` of each argument."""
    names = sorted(texts, key=lambda name: f"{name!a}:")
    template = "{" + ",".join([f"{name!a}:%s" for name in names]) + "}"
    return of_texts(map(template.__mod__, zip(*map(texts.__getitem__, names), strict=True)))


def of_previews(previews: Iterable[Any]) -> list[int]:
    """The whole preview of one flat argument is its canonical text, but for the space after the name."""
    return of_texts(text.replace("': ", "':", 1) for text in previews)


def of_texts(texts: Iterable[str]) -> list[int]:
    """The same for many."""
    digests = []
    for text in texts:
        (digest := _new_digest()).update(text.encode())
        digests.append(digest.digest())
    return list(struct.unpack(f">{len(digests)}Q", b"".join(digests)))


def flat_texts(values: list[Any]) -> list[str] | None:
    """Return their canonical texts if they are all scalars, or all short rows of scalars. Those read as in Python."""
    kinds = set(map(type, values))
    if kinds <= SCALARS:
        return list(map(ascii, values))
    is_short = kinds <= {tuple, list} and max(map(len, values)) <= _SHORT
    if not (is_short and SCALARS.issuperset(map(type, chain.from_iterable(values)))):
        return None
    texts = list(map(ascii, values))
    return texts if max(map(len, texts)) <= _SHORT else None


def name_of(named: Any) -> str:
    """Return a class's name as the texts of its objects have it, without the module."""
    return ascii(named.__qualname__)
