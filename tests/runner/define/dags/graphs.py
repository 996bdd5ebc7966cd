"""Values that refer back to themselves, share their parts or nest deeply, as items and as partial arguments."""

from dataclasses import dataclass, field

import sqlalchemy as sa
from airflow.sdk import DAG, BaseOperator, task


@dataclass(eq=False, repr=False)
class Branch:
    parent: object = None
    children: list = field(default_factory=list)


def leaves(count=2):
    root = Branch()
    root.children += [Branch(root) for _ in range(count)]
    return root.children


def table(name="id"):
    metadata = sa.MetaData()
    sa.Table("users", metadata, sa.Column("id", sa.Integer, primary_key=True))
    columns = (sa.Column(name, sa.Integer, primary_key=True), sa.Column("user", sa.ForeignKey("users.id"), index=True))
    return sa.Table("orders", metadata, *columns, sa.UniqueConstraint("user"), sa.CheckConstraint("user > 0"))


def diamonds(depth=100, bottom=0):
    value = [bottom]
    for level in range(depth):
        value = [value, value] if level % 2 else {"left": value, "right": (value,)}
    return value


def ring(size=1):
    first = last = []
    for _ in range(size - 1):
        last.append(last := [])
    last.append(first)
    return first


def nested(depth=6000, bottom=0):
    value = bottom
    for level in range(depth):
        value = ([value], (value,), {"in": value})[level % 3]
    return value


def friends(*pairs):
    """Objects that differ only in whom they hold, in sets."""
    people = [Branch() for _ in range(1 + max(map(max, pairs)))]
    for number, person in enumerate(people):
        person.children = {people[sum(pair) - number] for pair in pairs if number in pair}
    return people[0]


def all_kinds():
    return [*leaves(), table(), diamonds(), ring(), nested(), friends((0, 1), (0, 2), (2, 3))]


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
            "plain": task(report, task_id="plain").partial(beside={**beside, "index": None}).iterate(value=all_kinds()),
            "rendered": task(report, task_id="rendered").partial(beside=beside).iterate(value=all_kinds()),
            "classic": Measure.partial(task_id="classic", beside=beside).iterate(value=all_kinds()).output,
        }
    )
