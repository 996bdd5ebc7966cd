"""Telling which values need rendering at all, and a Jinja environment that compiles each template once."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from airflow.sdk import BaseOperator, ObjectStoragePath
from jinja2 import Environment, nodes

from taskiter_runner.sdk import pattern
from taskiter_runner.sdk.isolation import members

_NEVER_RENDERED = frozenset({int, float, bool, bytes, type(None)})
_CONTAINERS = frozenset({list, tuple, set, dict})

# Besides its own syntax, Jinja changes line endings and drops a final one.
_CHANGED_BY_JINJA = re.compile(r"\{[{%#]|\r|\n\Z").search

# A template of only these parts, which call nothing, over only these names, gives every item the same text.
_STEADY_PARTS = (nodes.Output, nodes.TemplateData, nodes.Const, nodes.Getattr, nodes.Getitem, nodes.Concat)
_STEADY_NAMES = frozenset(
    {"dag_run", "run_id", "params", "logical_date", "data_interval_start", "data_interval_end"}
    | {"ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz"}
)


class _Part(NamedTuple):
    """Of a template: literal text, or a name in the context and the attributes and keys to follow from it."""

    literal: str = ""
    name: str | None = None
    steps: tuple[tuple[Callable[[Any, Any], Any], Any], ...] = ()


class Templates:
    """Any thread may use it, once `settled` is filled."""

    def __init__(self, node: BaseOperator) -> None:
        dag, native = node.dag, node.render_template_as_native_obj
        self._node = node
        self.environment = node.get_template_env()
        for method in ("from_string", "get_template"):
            setattr(self.environment, method, _remembering(getattr(self.environment, method)))
        self._parts_of = lru_cache(maxsize=256)(partial(_parts_of, self.environment))
        self.settled: set[int] = set()
        """The ids of values, alive for the whole run, that are known to need no rendering or that must get none."""
        self._rendered: list[str] = []
        is_native = dag.render_template_as_native_obj if native is None else native
        self._renders_all_text = is_native or bool(dag.jinja_environment_kwargs)

    def rendered_ahead(self, value: Any, extensions: tuple[str, ...], context: Any) -> Any:
        """Return the text of a template that is the same for all items, as settled. Return any other value as it is."""
        if type(value) is not str or self._renders_all_text or value.endswith(extensions) or "{{" not in value:
            return value
        with suppress(Exception):  # Each item then fails on it.
            if all(map(_is_steady, self.environment.parse(value).find_all(nodes.Node))):
                value = self._node.render_template(value, context, self.environment)
                self._rendered.append(value)
                self.settled.add(id(value))
        return value

    def render(self, operator: BaseOperator, fields: list[str], context: Any, settled: set[int]) -> None:
        """Render these fields in place and in order, as Airflow would."""
        is_usual = operator.render_template_as_native_obj is self._node.render_template_as_native_obj
        if is_usual and not (self._renders_all_text or pattern.renders_its_own_way(operator.__class__)):
            for field in fields:
                if (text := self._filled_in(getattr(operator, field), operator, context, settled)) is None:
                    pattern.render(operator, [field], context, self.environment, settled)
                else:
                    setattr(operator, field, text)
        else:
            pattern.render(operator, fields, context, self.environment, settled)

    def _filled_in(self, value: Any, operator: BaseOperator, context: Any, settled: set[int]) -> str | None:
        """Return the text of a template that only looks values up, in a third of Jinja's time. Otherwise None."""
        if type(value) is not str or id(value) in settled or value.endswith(tuple(operator.template_ext)):
            return None
        try:
            if (parts := self._parts_of(value)) is None:
                return None
            text = ""
            for literal, name, steps in parts:
                if name is None:
                    text += literal
                    continue
                found = context[name]
                for look_up, key in steps:
                    found = look_up(found, key)
                text = "".join((text, str(found)))  # `+` would let a subclass of str, such as Markup, escape the rest.
        except Exception:  # Jinja may know a name that the context lacks. If not, Airflow logs the error and raises it.
            return None
        return text

    def is_dynamic(self, value: Any, extensions: tuple[str, ...], settled: set[int]) -> bool:
        """
        Say whether Airflow's rendering could give anything but an equal value.

        :param extensions: The endings that make a string the name of a template file.
        :param settled: More ids of the kind in `settled`. Those of the parts that need no rendering are added.
        """
        if (known := self._is_dynamic_itself(value, extensions, settled)) is not None:
            return known
        dynamic: set[int] = set()
        path = [(value, iter(members(value)))]
        settled.add(id(value))  # For now, in case it contains itself.
        while path:
            holder, rest = path[-1]
            for member in rest:
                known = id(member) in dynamic or self._is_dynamic_itself(member, extensions, settled)
                if known is None:
                    settled.add(id(member))
                    path.append((member, iter(members(member))))
                    break
                if known:
                    dynamic.add(id(holder))
            else:
                path.pop()
                if id(holder) in dynamic or (type(holder) not in _CONTAINERS and _is_rendered_as_a_whole(holder)):
                    settled.discard(id(holder))
                    dynamic.update((id(holder), id(path[-1][0] if path else holder)))
        return id(value) in dynamic

    def _is_dynamic_itself(self, value: Any, extensions: tuple[str, ...], settled: set[int]) -> bool | None:
        """None if that depends on its members."""
        kind = type(value)
        if kind in _NEVER_RENDERED or id(value) in settled:
            return False
        if id(value) not in self.settled:
            if kind is not str:
                return None
            if self._renders_all_text or value.endswith(extensions) or _CHANGED_BY_JINJA(value) is not None:
                return True
        settled.add(id(value))
        return False


def settle(value: Any, settled: set[int]) -> None:
    """Mark a value from an upstream task as data, and its parts too, since an operator may take it apart."""
    waiting = [value]
    while waiting:
        if type(value := waiting.pop()) not in _NEVER_RENDERED and id(value) not in settled:
            settled.add(id(value))
            if type(value) is not str:
                waiting += members(value)


def _parts_of(environment: Environment, source: str) -> list[_Part] | None:
    """None if the template does anything but look values up. The environment does that, so its sandbox applies."""
    parts = []
    for statement in environment.parse(source).body:
        if not isinstance(statement, nodes.Output):
            return None
        for node in statement.nodes:
            steps: list[tuple[Callable[[Any, Any], Any], Any]] = []
            while isinstance(node, nodes.Getattr | nodes.Getitem):
                if isinstance(node, nodes.Getattr):
                    steps.append((environment.getattr, node.attr))
                elif isinstance(node.arg, nodes.Const):
                    steps.append((environment.getitem, node.arg.value))
                else:
                    return None
                node = node.node
            if isinstance(node, nodes.TemplateData):
                parts.append(_Part(node.data))
            elif isinstance(node, nodes.Name) and node.name != "self":
                parts.append(_Part(name=node.name, steps=tuple(reversed(steps))))
            else:
                return None
    return parts


def _is_steady(part: nodes.Node) -> bool:
    return part.name in _STEADY_NAMES if isinstance(part, nodes.Name) else isinstance(part, _STEADY_PARTS)


def _is_rendered_as_a_whole(value: Any) -> bool:
    if isinstance(value, str | list | tuple | set | dict | ObjectStoragePath):  # A subclass comes back as its base.
        return True
    return hasattr(value, "template_fields") or (hasattr(value, "resolve") and not isinstance(value, os.PathLike))


def _remembering(load: Callable[..., Any]) -> Callable[..., Any]:
    @lru_cache(maxsize=256)
    def remembered(source: Any) -> Any:
        template = load(source)
        template.globals = dict(template.globals)  # Airflow walks them for each rendering, and a ChainMap is slow.
        return template

    return lambda source, *more, **options: load(source, *more, **options) if more or options else remembered(source)
