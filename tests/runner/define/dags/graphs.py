"""Values that refer back to themselves, share their parts or nest deeply, as items and as partial arguments."""

from dataclasses import dataclass, field

import sqlalchemy as sa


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
