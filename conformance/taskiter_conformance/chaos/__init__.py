"""
The suite behind ``taskiter conformance --chaos``: iterated tasks that are killed, cleared and cut off, and then judged.

A seed gives a `plan`. A `trial` runs the plan's tries, a `saboteur` strikes each, the `items` keep a `journal`, and the
`verdict` is read off what was seen.
"""
