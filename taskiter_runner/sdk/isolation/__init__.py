"""
Keeping what one indexed task does to its arguments away from the others.

- An item gets its own copy of a value, all the way down.
- A large part of a value that all items take is shared, as a twin that refuses changes or that is copied on write.
- What can't be copied is a client, and is shared as it is. So is an object that the task's code knows by name.
"""

from taskiter_runner.sdk.isolation.copier import COPY, Copier, Copies, copy_of_tree, own_copy, private_copy
from taskiter_runner.sdk.isolation.kinds import is_data, members

__all__ = ["COPY", "Copier", "Copies", "copy_of_tree", "is_data", "members", "own_copy", "private_copy"]
