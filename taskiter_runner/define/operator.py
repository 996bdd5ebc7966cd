"""`IteratedOperator`, the node that stands for an iterated task in its Dag."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from airflow.sdk import BaseOperator, XComArg
from airflow.sdk.exceptions import AirflowTaskTimeout

from taskiter_runner import options
from taskiter_runner.define.recipe import Recipe
from taskiter_runner.patches import install
from taskiter_runner.run.stop import Stop
from taskiter_runner.sdk import node as nodes

if TYPE_CHECKING:
    from taskiter_runner.conclude import Conclusion
    from taskiter_runner.job import Job
    from taskiter_runner.sdk.assets import AssetEvents


class IteratedOperator(nodes.DisguisedOperator):
    """An ordinary task to the scheduler. On a worker it hands its recipe to an `Iteration`."""

    is_taskiter_node = True
    """For the patches, which must not import this module."""

    shallow_copy_attrs: Sequence[str] = ("recipe", "_stop")

    recipe: Recipe
    _stop: Stop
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
        node.look_like(recipe.pattern)
        node.recipe, node._stop = recipe, Stop()
        return node

    @property
    def taken(self) -> list[Any]:
        """The arguments in which an upstream's output counts."""
        pattern = self.recipe.pattern
        templated = [
            value for name, value in pattern.operator_arguments.items() if name in pattern.mapped.template_fields
        ]
        return [self.recipe.inputs.value, templated, pattern.function_arguments]

    @property
    def iterated(self) -> str:
        """All that the serialized Dag holds of the input."""
        return self.recipe.digest()

    @classmethod
    def get_serialized_fields(cls) -> frozenset[str]:
        # Airflow would store the source of pre_execute and post_execute.
        return frozenset({*(name for name in BaseOperator.get_serialized_fields() if "_hook" not in name), "iterated"})

    def prepare_for_execution(self) -> Self:
        running = super().prepare_for_execution()
        running._item_fields = nodes.take_item_fields(running, self.recipe.pattern)
        return running

    def execute(self, context: Any) -> None:
        from taskiter_runner.indexed.lookups import Lookups
        from taskiter_runner.job import Job

        install.require()
        vars(self.dag.get_task(self.task_id))["_stop"] = Stop()  # For the next try, under dag.test().
        lookups = Lookups(options.lookup_cache_seconds())
        job = Job(self, self.recipe, self._item_fields, context, self._stop, lookups)
        self._conclusion = self._run(job)
        self.on_success_callback = [self._clean_up]
        if self._conclusion.error is not None:
            raise self._conclusion.error

    def on_kill(self) -> None:
        """Airflow calls this from its SIGTERM handler, and after execution_timeout has ended `execute`."""
        if not isinstance(self._stop.cause, AirflowTaskTimeout):
            self._stop.kill(f"{self.task_id} was told to stop (SIGTERM)")

    def confirm_success(self) -> AssetEvents:
        """Raise if the task was killed after its last item; otherwise return what it emits."""
        if self._stop.cause:
            raise self._stop.cause
        return self._conclusion.assets

    def _run(self, job: Job) -> Conclusion:
        from taskiter_runner.run.iteration import Iteration

        return Iteration(job).run()

    def _clean_up(self, context: Any) -> None:
        # Airflow runs this callback even if it could not report the success, and then the retry needs the checkpoint.
        ti = context["ti"]
        index = ti.map_index if ti.map_index >= 0 else None
        states = ti.get_task_states(ti.dag_id, index, task_ids=[ti.task_id], run_ids=[ti.run_id]).get(ti.run_id)
        if states and set(states.values()) == {"success"}:
            self._conclusion.clean_up()
