"""
Digests of values that are the same in every process.

A value's canonical text tells types apart, also in keys, and ignores the order of sets and dicts. Objects are described
by what pickle would ask them for; nothing is pickled. Stored checkpoints depend on these texts.
"""

from __future__ import annotations

import copyreg
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from types import CodeType
from typing import Any, Literal

from taskiter_runner.core.outlines import Outline, text_of

SCALARS = frozenset({int, str, float, bool, bytes, type(None)})

NONE = 0
"""The fingerprint of an item that has none. It matches nothing."""

_SHORT = 200
_FEW = 8
"""A longer list of scalars gets an outline with no members, so that it is written once however often it occurs."""

_new_digest = blake2b(digest_size=8).copy


class _NoTree(Exception):
    pass


class PlainFingerprinter:
    """
    Writes canonical texts of Python's own values. Any thread may use one.

    :param callables: What counts of a callable: nothing, its name, or its code.
    :param lenient: Stand in a type's name for a value that can't be described, instead of raising.
    :param on_read: Called before each value of a lazy upstream is read.
    :param on_unreadable: Called with the error when such a value can't be read. A marker stands in for it.
    """

    lazy_types: tuple[type[Sequence[Any]], ...] = ()
    """The sequences whose values take requests to read."""

    def __init__(
        self,
        callables: Literal["ignored", "name", "code"],
        *,
        lenient: bool = False,
        on_read: Callable[[], None] = lambda: None,
        on_unreadable: Callable[[BaseException], None] = lambda error: None,
    ) -> None:
        self._is_remembering = False
        self._known: dict[int, tuple[str, Any]] = {}
        self._callables = callables
        self._lenient = lenient
        self._on_read = on_read
        self._on_unreadable = on_unreadable

    def digest(self, value: Any) -> str:
        return blake2b(self.text(value).encode(), digest_size=16).hexdigest()

    def remember(self, value: Any) -> None:
        """From now on, let a digest stand for this very object, which must not change."""
        self._known[id(value)] = self.digest(value), value

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Meanwhile, each lazy upstream that is met is remembered, so that it is read only once."""
        self._is_remembering = True
        try:
            yield
        finally:
            self._is_remembering = False

    def text(self, value: Any) -> str:
        try:
            if type(value) is dict and id(value) not in self._known:  # Most items are a few named scalars or rows.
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
            text = "{" + ",".join(sorted(pairs)) + "}"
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
                return Outline("{", [Outline("", pair, separator=":") for pair in value.items()], "}", is_ordered=False)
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
        if isinstance(value, set | frozenset):
            return Outline(f"{name_of(type(value))}(", list(value), ")", is_ordered=False)
        if callable(value):
            return self._callable(value)
        reduce = copyreg.dispatch_table.get(type(value))
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return f"global({reduced!a})"
        _, arguments, state, members, pairs = (*reduced, None, None, None)[:5]
        return Outline(name_of(type(value)), [(arguments, state, list(members or ()), dict(pairs or ()))])

    def _callable(self, value: Any) -> Outline | str:
        if self._callables == "ignored" and not isinstance(value, type):
            return "code"
        if self._callables == "code":
            return self._code(value)
        if hasattr(value, "__qualname__"):
            cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
            bound = getattr(value, "__self__", None) if inspect.ismethod(value) else None
            return Outline(name_of(value), [(cells, getattr(value, "__defaults__", None), bound)])
        return Outline(name_of(type(value)), [value.__reduce_ex__(4)[1:3]])

    def _code(self, value: Any) -> Outline | str:
        if isinstance(value, type):
            functions = [vars(value)[name] for name in sorted(vars(value)) if inspect.isfunction(vars(value)[name])]
            return Outline("", [functions])
        if isinstance(value, functools.partial):
            return Outline("", [(value.func, value.args, value.keywords)])
        function = inspect.unwrap(value)
        return self._compiled(function.__code__) if hasattr(function, "__code__") else name_of(type(value))

    def _compiled(self, code: CodeType) -> str:
        constants = [self._compiled(each) if isinstance(each, CodeType) else self.text(each) for each in code.co_consts]
        return self.text((code.co_code, code.co_names, constants))

    def _lazy(self, sequence: Sequence[Any]) -> str:
        digest = blake2b(digest_size=16)
        for text in self._read(sequence):
            digest.update(f"{text},".encode())
        text = f"sequence({digest.hexdigest()})"
        if self._is_remembering:
            self._known[id(sequence)] = text, sequence
        return text

    def _read(self, sequence: Sequence[Any]) -> Iterable[str]:
        for position in range(len(sequence)):
            self._on_read()
            try:
                value = sequence[position]
            except Exception as error:
                self._on_unreadable(error)
                yield "unreadable"
            else:
                yield self.text(value)


def of_text(text: str) -> int:
    """Return the 64-bit fingerprint of a canonical text. It is never `NONE`."""
    digest = _new_digest()
    digest.update(text.encode())
    return int.from_bytes(digest.digest()) or 1


def joined(of_arguments: int, whole: int) -> int:
    """Return the fingerprint of an item that has more to it than its own arguments, such as rendered templates."""
    return of_arguments << 64 | whole


def parts_of(fingerprint: int) -> tuple[int, int]:
    """Return that of an item's own arguments, and that of all its input. Only the second says whether it is kept."""
    of_arguments, whole = divmod(fingerprint, 1 << 64)
    return of_arguments or whole, whole


def name_of(named: Any) -> str:
    """Leave out the module: that of a Dag file holds a hash of its path, which differs between workers."""
    return ascii(named.__qualname__)
