"""
Taking items to their outcomes, so many at a time.

`admission` says when one may start and `attempt` what happens to it then; neither has a thread, a loop or a clock.
`loop` drives attempts on the event loop and in `threads`, and `processes` in worker processes.
"""
