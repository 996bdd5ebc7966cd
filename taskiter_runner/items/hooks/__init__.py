"""
Reusing what hooks build.

Each item makes hooks of its own, so nothing that it sets on one reaches another item. What is kept is the outcome of
a *set-up*: a call with which a hook builds its client, such as its constructor or ``get_conn()``. The same set-up of a
hook in the same state gets what that built for an earlier item on the thread.

Only `start` is imported until an item makes a hook.
"""
