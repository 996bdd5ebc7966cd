import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from taskiter_conformance.stack import in_dag_file
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.sdk.isolation import private_copy
from taskiter_runner.sdk.isolation.sharing import SharedValueChanged, Sharing

DAGS = "dags/graphs.py"
FILE = str(Path(__file__).parent / DAGS)


@pytest.fixture(scope="module")
def make():
    return SimpleNamespace(**runpy.run_path(FILE))


if in_dag_file():
    from airflow.sdk import DAG, BaseOperator, task
    from graphs import all_kinds

    class Measure(BaseOperator):
        template_fields = ("value", "beside")

        def __init__(self, *, value, beside, **kwargs):
            super().__init__(**kwargs)
            self.value, self.beside = value, beside

        def execute(self, context):
            return report(self.value, self.beside, context["ti"])

    def report(value, beside, ti):
        if ti.index == 1 and ti.try_number == 1:
            raise ConnectionError
        return [type(value).__name__, beside["index"], ti.try_number]

    @task(multiple_outputs=False)
    def collect(results):
        return {name: list(values) for name, values in results.items()}

    with DAG("graphs_run_and_are_kept_for_a_retry", default_args={"retries": 1}):
        beside = {"index": "{{ ti.index }}", "graphs": all_kinds()}
        collect(
            {
                "plain": task(report, task_id="plain")
                .partial(beside={**beside, "index": None})
                .iterate(value=all_kinds()),
                "rendered": task(report, task_id="rendered").partial(beside=beside).iterate(value=all_kinds()),
                "classic": Measure.partial(task_id="classic", beside=beside).iterate(value=all_kinds()).output,
            }
        )


def test_graphs_run_and_are_kept_for_a_retry(run):
    kinds = ["Branch", "Branch", "Table", "list", "list", "dict", "Branch"]
    for name, results in run.xcom("collect").items():
        assert results == [
            [kind, None if name == "plain" else str(index), 2 if index == 1 else 1] for index, kind in enumerate(kinds)
        ]


def test_different_graphs_have_different_digests(make):
    graphs = [
        *(*make.leaves(2), *make.leaves(3), make.table("id"), make.table("key")),
        *(make.diamonds(100), make.diamonds(101), make.diamonds(100, bottom=1), *map(make.ring, (1, 2, 3))),
        *(make.nested(), make.nested(6003), make.nested(bottom="0")),
        *(
            make.friends((0, 1), (0, 2), (2, 3)),
            make.friends((0, 1), (0, 2), (0, 3)),
            make.friends((0, 1), (1, 2), (2, 3)),
        ),
    ]
    assert len({Fingerprinter("name").digest(each) for each in graphs}) == len(graphs)


def test_the_order_of_a_set_of_lookalikes_does_not_count(make):
    pairs = [(0, 1), (0, 2), (0, 3), (1, 4), (2, 5), (5, 6), (3, 7), (7, 8), (7, 9), (4, 9)]
    graphs = [make.friends(*pairs) for _ in range(30)]  # Alive together, so that their addresses differ.
    assert len({Fingerprinter("name").digest(each) for each in graphs}) == 1


def test_graphs_have_the_same_digests_in_every_process():
    script = (
        "import runpy, sys; from taskiter_runner.inputs.fingerprinter import Fingerprinter\n"
        "values = runpy.run_path(sys.argv[1])['all_kinds']()\n"
        "print(','.join(Fingerprinter(callables).digest(each) for each in values for callables in ('name', 'ignored')))"
    )
    runs = [
        subprocess.Popen([sys.executable, "-c", script, FILE], env={**os.environ, "PYTHONHASHSEED": seed}, stdout=-1)
        for seed in "12"
    ]
    one, other = (run.communicate()[0].split()[-1].split(b",") for run in runs)
    assert len(one) == 14
    assert one == other


def test_a_part_is_not_described_each_time_that_it_occurs():
    class Counted:
        descriptions = 0

        def __getstate__(self):
            Counted.descriptions += 1

    value = Counted()
    for _ in range(12):
        value = [value, value]
    Fingerprinter("name").digest(value)
    assert Counted.descriptions <= 2


def test_a_tree_with_shared_parts_keeps_the_digest_that_checkpoints_hold(make):
    assert Fingerprinter("name").digest(make.diamonds(14)) == "4c38ec2d8fcafee5c784054ae4482557"
    assert Fingerprinter("name").digest(make.nested(300)) == "a333ee0b6669e8663f1afcf2181ecbd6"


def test_a_copy_has_the_shape_of_its_original_and_none_of_its_parts(make):
    for value in (make.leaves()[0], make.diamonds(), make.ring(3), make.nested()):
        clone = private_copy(value)
        assert clone is not value
        assert Fingerprinter("name").digest(clone) == Fingerprinter("name").digest(value)
    leaf = private_copy(original := make.leaves()[0])
    assert leaf.parent.children[0] is leaf
    assert leaf.parent is not original.parent


@pytest.mark.parametrize("kind", ["diamonds", "nested"])
def test_a_change_at_the_bottom_of_a_shared_graph_is_refused(make, kind):
    sharing = Sharing("work", lambda error: None)
    sharing.add("x", getattr(make, kind)(bottom=(bottom := [0])))
    with pytest.raises(SharedValueChanged):
        sharing.stand_in(bottom).append(1)
