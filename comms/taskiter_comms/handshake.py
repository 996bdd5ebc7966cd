"""What a task and a patched supervisor agree on beyond Airflow's own protocol. Every supervisor imports this."""

OFFER_VARIABLE = "_TASKITER_SUPERVISOR_PROTOCOL"
"""A patched supervisor sets this to `VERSION` in the environment of the task it starts."""

VERSION = "1"

HELLO = "TaskiterHello"
"""The type of the one message, never answered, by which a task accepts the offer."""

LAST_WORDS = "TaskiterLastWords"
"""The type of the request for the memory that `taskiter_comms.last_words` describes. It has `heading` and `lines`."""

PULSE = "TaskiterPulse"
"""The type of the request for the memory that `taskiter_comms.pulse` describes. It has `limits`."""

MAX_READS = 32
MAX_REQUESTS = 40
"""How many reads, and requests of any kind, a task may have in flight. The gap keeps room for writes."""
