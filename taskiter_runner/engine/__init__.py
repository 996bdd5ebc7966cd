"""
Taking items to their outcomes, so many at a time.

`admission` says when one may start and `attempt` what happens to it then; neither has a thread, a loop or a clock.
The former is a `scope` with its `windows`, and has a `waitlist` for calls whose `charges` name `values` of ``per``.
`loop` drives attempts on the event loop and in `threads`, and `processes` in worker processes.
`feed` gives it the calls of a task, and `flow` takes the items of a group from one `stage` to the next.
"""
