"""What says whether an earlier try's outcome is for the same input, and by the same code."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

from airflow.sdk import XComArg
from jinja2 import TemplateNotFound

from taskiter_runner.core import fingerprint
from taskiter_runner.core.block import Block, Slice
from taskiter_runner.core.canonical_text import Outline
from taskiter_runner.inputs import own_code
from taskiter_runner.inputs.calls import GeneratorCall, calls_in
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.items import context_reads, previews
from taskiter_runner.items.parent import Parent
from taskiter_runner.items.shared import SharedArguments
from taskiter_runner.sdk.masking import describe

log = logging.getLogger("taskiter")

_KINDS = ("argument", "argument", "param", "default argument")


class _OfItems(Fingerprinter):
    def _other(self, value: Any) -> Outline | str:
        """The value of a task's output among an item's arguments counts once it is rendered."""
        return f"reference({value!r})" if isinstance(value, XComArg) else super()._other(value)


class ItemFingerprints:
    """
    Once it is made, any thread may use it.

    :param shared: The operator's partial arguments, the function's, the params and the default arguments.
    """

    def __init__(self, parent: Parent, shared: Sequence[SharedArguments]) -> None:
        self._parent = parent
        self._shared = shared
        self._warned: set[str] = set()
        self._of_items = _OfItems("item", on_read=parent.stop.check)
        self._of_held = _OfItems("item", minds_order=True, on_read=parent.stop.check)
        self._of_shared = Fingerprinter("name", on_read=parent.stop.check)
        self._is_off = parent.step is not None  # The fingerprint of an item is that of the group.
        self._steps: list[ItemFingerprints] = []
        self.shared_digests: dict[str, str] = {}
        """Those of the parts of `inputs_digest`, by what a message calls them."""
        self.inputs_digest = self._digest_shared_inputs()
        """Covers what all indexes share. None if something in it has no fingerprint."""
        if parent.whole.policy.incremental:
            self._add_what_differs_between_runs()

    def take(self, block: Block) -> None:
        """Give its items the fingerprints of their arguments, which are final unless there is something to render."""
        if not self._take_flat(block):
            errors = block.filled(block.errors)
            items = zip(block.arguments, block.indexes, errors, strict=True)
            block.of_arguments = [fingerprint.NONE if error else self.of(own, index) for own, index, error in items]
        block.fingerprints = (
            [fingerprint.NONE] * len(block) if self.inputs_digest is None else block.of_arguments.copy()
        )

    def of(self, arguments: dict[str, Any], index: int, rendered: list[Any] | None = None) -> int:
        """:param rendered: The values of the fields that had anything to render."""
        try:
            return fingerprint.of_text(
                self._of_items.text(arguments) + (self._of_shared.text(rendered) if rendered else "")
            )
        except Exception as error:
            return self._none(index, error)

    def of_held(self, value: Any, index: int) -> int:
        """For what a step hands on in memory. Two readers of a set may pair their results by position."""
        try:
            return fingerprint.of_text(self._of_held.text(value))
        except Exception as error:
            return self._none(index, error)

    def complete(self, given: Slice, rendered: list[Any] | None) -> None:
        """
        Make the fingerprint of a single item final. Those of a batch are final before it is gathered.

        :param rendered: As for `of`; or None if they are not known, which leaves the item without one.
        """
        if self._is_off or given.is_batch:
            return
        block, at = given.block, given.positions.start
        if rendered is None or self.inputs_digest is None:
            block.fingerprints[at] = fingerprint.NONE
        else:
            block.fingerprints[at] = (
                self.of(given.arguments, given.index, rendered) if rendered else block.of_arguments[at]
            )

    def include(self, steps: Mapping[str, ItemFingerprints], wiring: Mapping[str, Any]) -> None:
        """Before any item's is taken."""
        self._steps = list(steps.values())
        for step, own in steps.items():
            self.shared_digests |= {f"{name} of {step}": digest for name, digest in own.shared_digests.items()}
        try:
            digests = {name: self._of_shared.digest(part) for name, part in wiring.items()}
        except Exception as error:
            self._warn_of_none("shared", f"The arguments of the steps of {self._parent.name}", error)
            self.inputs_digest = None
            return
        self.shared_digests |= {name: digest[:12] for name, digest in digests.items()}
        parts = [self.inputs_digest, *(own.inputs_digest for own in self._steps)]
        self.inputs_digest = None if None in parts else self._of_shared.digest([parts, digests])

    def switch_off(self) -> None:
        """For a worker process, where pickling may have changed how an item reads."""
        self._is_off = True

    def code_digest(self) -> str:
        pattern = self._parent.recipe.pattern
        arguments = [value for shared in self._shared[:2] for value in shared.values.values()]
        code = [pattern.operator_class, pattern.function, *filter(callable, arguments)]
        code += [each.code_digest() for each in self._steps]
        return Fingerprinter("code", lenient=True).digest(code)

    def _take_flat(self, block: Block) -> bool:
        """A short cut to the same fingerprints, a column at a time, for items of a few scalars or rows."""
        names, rows = list(block.arguments[0]), block.arguments
        if block.errors or not names or set(map(len, rows)) != {len(names)} or "%" in "".join(names):
            return False
        texts: dict[str, list[str]] = {}
        for name in names:
            try:
                if (column := fingerprint.flat_texts(list(map(itemgetter(name), rows)))) is None:
                    return False
            except (KeyError, ValueError):  # Its items have other names, or an int has too many digits.
                return False
            texts[name] = column
        block.of_arguments = fingerprint.of_columns(texts)
        if self._parent.policy.keep_inputs != "none" and (len(names) == 1 or set(map(tuple, rows)) == {tuple(names)}):
            block.previews = previews.of_flat(texts)
        return True

    def _digest_shared_inputs(self) -> str | None:
        fingerprinter, node = self._of_shared, self._parent.node
        try:
            with fingerprinter.remembering():  # These values may also be part of each item's rendered fields.
                for large in (large for shared in self._shared for large in shared.large):
                    fingerprinter.remember(large)
                values = [shared.values for shared in self._shared]
                stored, revision = (node.do_xcom_push, node.multiple_outputs), self._parent.policy.revision
                parts = named_parts(values, node) | {"the revision": revision}
                self.shared_digests = {name: fingerprinter.digest(part)[:12] for name, part in parts.items()}
                return fingerprinter.digest([values, stored, revision])
        except Exception as error:
            self._warn_of_none("shared", f"The partial arguments of {self._parent.name}", error)
            return None

    def _add_what_differs_between_runs(self) -> None:
        """That is the code, and what is taken from the context where no item would notice."""
        parent, pattern = self._parent, self._parent.recipe.pattern
        hooks = [parent.item_fields.get(name) for name in ("pre_execute", "post_execute")]
        values = [shared.values for shared in self._shared]
        given = parent.recipe.inputs.value
        # A step's source and .map() are part of it. A task's only make its items, of which some may be functions.
        inputs = [given, parent.step.taken] if parent.step else _callables_in(given)
        code = own_code.behind([pattern.operator_class, pattern.function, values, hooks, inputs])
        has_revision = parent.policy.revision is not None or parent.whole.policy.revision is not None
        parts = {} if has_revision else code.digests
        for name in (text for text in code.texts if text.endswith(tuple(pattern.mapped.template_ext))):
            with suppress(TemplateNotFound):  # As @task.bash may return it.
                source = (environment := parent.node.get_template_env()).loader.get_source(environment, name)[0]
                parts[f"the file {name}"] = self._of_shared.digest(source)[:12]
        calls: list[GeneratorCall] = [supply.resource for shared in self._shared for supply in shared.supplies]
        calls += calls_in([given]) if parent.step else []
        if flags := context_reads.unseen(code, calls, pattern):
            taken = context_reads.values_for(parent.context, flags)
            parts["what a resource, a helper or a script takes from the context"] = self._of_shared.digest(taken)[:12]
        self.shared_digests |= parts
        self.inputs_digest = self.inputs_digest and self._of_shared.digest([self.inputs_digest, parts])

    def _none(self, index: int, error: Exception) -> int:
        origin = f" from {source.of}" if (source := self._parent.recipe.inputs.source) else ""
        self._warn_of_none("item", f"Items such as {self._parent.shown_name}[{index}]{origin}", error)
        return fingerprint.NONE

    def _warn_of_none(self, topic: str, subject: str, error: BaseException) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s can't be fingerprinted (%s), so a retry runs them again", subject, describe(error))


def _callables_in(given: Any) -> list[Any]:
    """Return those among the items that are written in the Dag file."""
    columns = given.values() if isinstance(given, dict) else [given]
    items = (each for column in columns if isinstance(column, list | tuple) for each in column)
    return [each for item in items for each in (item.values() if type(item) is dict else [item]) if callable(each)]


def named_parts(shared: Sequence[dict[str, Any]], node: Any) -> dict[str, Any]:
    """
    Return all that the items share, by what a message calls each part.

    :param shared: As for `ItemFingerprints`.
    """
    parts = {f"the {kind} {name!r}": each[name] for kind, each in zip(_KINDS, shared, strict=True) for name in each}
    return parts | {"do_xcom_push or multiple_outputs": (node.do_xcom_push, node.multiple_outputs)}
