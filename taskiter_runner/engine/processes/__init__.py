"""
``ItemPolicy(run_in="process")``.

The task forks a server before its threads start, and the server forks a worker whenever one is needed. A worker so
begins with the Dag parsed and the shared arguments resolved, and the death of one is nothing to the others. It runs
one whole attempt at a time, waits included. Retries, limits, checkpoints and callbacks stay with the task.
Where the task can't be forked, the server is a fresh interpreter; see `taskiter_runner.task.workers`.
"""
