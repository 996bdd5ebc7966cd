"""`IteratedOperator`, the node that stands for an iterated task in its Dag."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from airflow.sdk import BaseOperator, XComArg
from airflow.sdk.exceptions import AirflowTaskTimeout

from taskiter_runner import options
from taskiter_runner.core.stop import Stop
from taskiter_runner.define import templated
from taskiter_runner.define.fields import OperatorFields
from taskiter_runner.define.recipe import with_option
from taskiter_runner.inputs.calls import calls_in, outputs_in
from taskiter_runner.items.recipe import Group, Recipe
from taskiter_runner.sdk import node as nodes
from taskiter_runner.sdk.constructor import BASE_PARAMETERS
from taskiter_runner.task.killing import kill, switch_channel_on

if TYPE_CHECKING:
    from taskiter_runner.core.policy import ItemPolicy
    from taskiter_runner.items.parent import Parent
    from taskiter_runner.sdk.assets import AssetEvents
    from taskiter_runner.sdk.pattern import Pattern
    from taskiter_runner.task.conclude import Conclusion
    from taskiter_runner.task.job import Job


class IteratedOperator(nodes.DisguisedOperator):
    """An ordinary task to the scheduler. On a worker it hands its recipe to an `Iteration`."""

    is_taskiter_node = True
    """For the patches, which must not import this module."""

    shallow_copy_attrs: Sequence[str] = ("recipe", "_stop")

    recipe: Recipe
    """As the Dag file gave it; on the copy that runs, with what has been set on the node since."""
    _stop: Stop
    _operator_fields: OperatorFields
    _assigned: dict[str, Any]
    _is_facing_policy = False
    _item_fields: dict[str, Any]
    _conclusion: Conclusion

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        """Make the node and add it to its Dag."""
        node = cls.made_of(recipe)
        XComArg.apply_upstream_relationship(node, node.taken)
        return node

    @classmethod
    def made_of(cls, recipe: Recipe) -> Self:
        """The same, without edges."""
        node = cls(**nodes.arguments_for(recipe.pattern))
        node.stand_for(recipe)
        return node

    def stand_for(self, recipe: Recipe) -> None:
        self.look_like(recipe.pattern)
        vars(self).update(recipe=recipe, _stop=Stop(), _operator_fields=OperatorFields(), _assigned={})

    @property
    def item_policy(self) -> ItemPolicy:
        return self.recipe.policy

    @item_policy.setter
    def item_policy(self, policy: ItemPolicy | None) -> None:
        self.recipe = with_option(self.recipe, "item_policy", policy)

    @property
    def task_concurrency(self) -> Any:
        return self.recipe.concurrency

    @task_concurrency.setter
    def task_concurrency(self, concurrency: int | str | None) -> None:
        self.recipe = with_option(self.recipe, "task_concurrency", concurrency)

    # -- Answering for the operator

    @property
    def operator_class(self) -> type[BaseOperator]:  # type: ignore[override]
        return self.recipe.pattern.operator_class

    @contextmanager
    def facing_policy(self) -> Iterator[None]:
        """Meanwhile, ``isinstance`` takes the node for its operator. Airflow itself must never do so."""
        self._is_facing_policy = True
        try:
            yield
        finally:
            del self._is_facing_policy

    if not TYPE_CHECKING:  # Or a type checker would accept any attribute.

        @property
        def __class__(self):
            return self.operator_class if self._is_facing_policy else type(self)

        def __getattr__(self, name):
            if not name.startswith("_") and "recipe" in vars(self):
                if name in self._assigned:
                    return self._assigned[name]
                with suppress(AttributeError):
                    return self._operator_fields.read(name, self.recipe, self)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)

    def __setattr__(self, name: str, value: Any) -> None:
        if "recipe" not in vars(self) or self._is_its_own(name):
            super().__setattr__(name, value)
            return
        self._assigned[name] = value
        if name in self.recipe.pattern.mapped.template_fields and not self._lock_for_execution:
            XComArg.apply_upstream_relationship(self, outputs_in(value))

    def assign(self, name: str, value: Any) -> None:
        """Like ``setattr``, but a private name that any operator lacks is the wrapped operator's too."""
        if name.startswith("_") and name not in vars(self):
            self._assigned[name] = value
        else:
            setattr(self, name, value)

    def _is_its_own(self, name: str) -> bool:
        if name == "map_index_template":  # It names items.
            return False
        return name.startswith("_") or name in vars(self) or name in BASE_PARAMETERS or hasattr(type(self), name)

    def _pattern_in_force(self) -> Pattern:
        return self._with_fields_assigned(self.recipe.pattern)

    def _with_fields_assigned(self, pattern: Pattern) -> Pattern:
        fields = self._operator_fields.changed() | self._assigned
        return pattern.with_fields_assigned(fields) if fields else pattern

    def recipe_in_force(self) -> Recipe:
        """Return the recipe with what has been set on the node since, by a cluster policy for one."""
        return self.recipe if self._lock_for_execution else replace(self.recipe, pattern=self._pattern_in_force())

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        conclusion = vars(self).get("_conclusion")
        return conclusion.assets.datasets.as_lineage() if conclusion else None

    # -- In its Dag

    @property
    def taken(self) -> list[Any]:
        """The references to other tasks' values among the arguments."""
        pattern = self.recipe.pattern
        rendered = [
            value for name, value in pattern.operator_arguments.items() if name in pattern.mapped.template_fields
        ]
        resources = calls_in([pattern.operator_arguments, pattern.defaults])  # In any field.
        of_steps = self.recipe.group.taken if self.recipe.group else []
        return outputs_in([self.recipe.inputs.value, rendered, pattern.function_arguments, resources, of_steps])

    @property
    def iterated(self) -> str:
        """All that the serialized Dag holds of the input."""
        return self.recipe_in_force().digest()

    @classmethod
    def get_serialized_fields(cls) -> frozenset[str]:
        # Airflow would store the source of pre_execute and post_execute.
        return frozenset({*(name for name in BaseOperator.get_serialized_fields() if "_hook" not in name), "iterated"})

    # -- On a worker

    def prepare_for_execution(self) -> Self:
        running = super().prepare_for_execution()
        running.recipe, running._assigned = self.recipe_in_force(), self._assigned.copy()
        running._item_fields = nodes.take_item_fields(running, self.recipe.pattern)
        return running

    def execute(self, context: Any) -> None:
        nodes.check_runnable(self, self._item_fields)
        vars(self.dag.get_task(self.task_id))["_stop"] = Stop()  # For the next try, under dag.test().
        # Before any request: on the stock socket, a timeout during one would give the later ones the wrong replies.
        switch_channel_on(self._stop)
        self._conclusion = self._run(self.job_for(context))
        self.on_success_callback = [self._clean_up]
        if self._conclusion.error is not None:
            raise self._conclusion.error

    def job_for(self, context: Any) -> Job:
        """Also for a worker process that has parsed the Dag file itself."""
        from taskiter_runner.sdk.lookups import Lookups
        from taskiter_runner.task.job import Job

        recipe = templated.with_revision(self.recipe, context)
        job = Job(self, recipe, self._item_fields, context, self._stop, Lookups(options.lookup_cache_seconds()))
        return replace(job, steps=self._steps_for(job, recipe.group)) if recipe.group else job

    def _steps_for(self, job: Job, group: Group) -> tuple[Parent, ...]:
        from taskiter_runner.items.parent import Parent
        from taskiter_runner.sdk.groups import dag_with
        from taskiter_runner.sdk.pattern import params_of

        dag, steps = dag_with(group.task_group, self.dag), []
        for step in group.steps:
            node = step.node.prepare_for_execution()
            nodes.check_runnable(node, node._item_fields)
            recipe = replace(node.recipe, pattern=node.recipe.pattern.in_dag(dag))
            recipe = templated.with_revision(recipe, job.context)
            context = {**job.context, "params": params_of(node, job.context)}
            if name := context.get("task_instance_key_str"):
                start = f"{self.dag_id}__{job.ti.task_id}"
                context["task_instance_key_str"] = name.replace(start, f"{self.dag_id}__{node.task_id}", 1)
            given = recipe.pattern.base_arguments
            fields = {
                name: each
                for name, each in node._item_fields.items()
                if name in given or name not in step.of_constructor
            }
            steps.append(Parent(node, recipe, fields, context, job.stop, job.lookups))
        return tuple(steps)

    def on_kill(self) -> None:
        """Airflow calls this from its SIGTERM handler, and after execution_timeout has ended `execute`."""
        if isinstance(handled := sys.exception(), AirflowTaskTimeout):
            self._stop.set(handled)
        elif not isinstance(self._stop.cause, AirflowTaskTimeout):
            kill(self._stop, f"{self.task_id} was told to stop (SIGTERM)")

    def confirm_success(self) -> AssetEvents:
        """Raise if the task was killed after its last item; otherwise return what it emits."""
        if self._stop.cause:
            raise self._stop.cause
        return self._conclusion.assets

    def _run(self, job: Job) -> Conclusion:
        from taskiter_runner.task.iteration import Iteration

        return Iteration(job).run()

    def _clean_up(self, context: Any) -> None:
        # Airflow runs this callback even if it could not report the success, and then the retry needs the checkpoint.
        ti = context["ti"]
        index = ti.map_index if ti.map_index >= 0 else None
        states = ti.get_task_states(ti.dag_id, index, task_ids=[ti.task_id], run_ids=[ti.run_id]).get(ti.run_id)
        if states and set(states.values()) == {"success"}:
            self._conclusion.clean_up()
