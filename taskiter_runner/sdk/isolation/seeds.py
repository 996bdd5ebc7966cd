"""
Telling whether a random generator was given a seed.

Under ``.expand()`` each item's process makes the generator anew. With a seed all draw the same numbers, as copies do.
Without one they all draw different numbers, as they do from one that they share.
"""

from __future__ import annotations

import functools
import random
import sys
from itertools import accumulate
from typing import Any

_LEAST_ENTROPY = 2**100
"""NumPy takes 128 bits from the system, and people choose smaller numbers."""
_WORD = 2**32
_COMPARED = range(4, 260)


def is_seeded(generator: Any) -> bool:
    """False if it can't be told, and for the generators behind functions such as ``random.choice``."""
    if isinstance(generator, random.Random):
        is_own = generator is not vars(random)["_inst"] and not isinstance(generator, random.SystemRandom)
        return is_own and _has_short_seed(random.Random.getstate(generator)[1])
    if generator is getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None):
        return False
    sequence = getattr(getattr(generator, "_bit_generator", None), "_seed_seq", False)
    entropy = getattr(sequence, "entropy", _LEAST_ENTROPY)
    return sequence is None or not isinstance(entropy, int) or entropy < _LEAST_ENTROPY


def _has_short_seed(state: tuple[int, ...]) -> bool:
    """
    Undo the two passes of the Mersenne Twister's ``init_by_array``, which works until the first number is drawn.

    The first pass adds the words of the seed over and over. A seed from the system is too long to repeat.
    """
    first = {at: ((state[at] + at) ^ _mixed(state[at - 1], 1566083941)) % _WORD for at in range(3, _COMPARED.stop)}
    added = {(first[at] - (_unseeded()[at] ^ _mixed(first[at - 1], 1664525))) % _WORD for at in _COMPARED}
    return len(added) < len(_COMPARED) // 2


@functools.cache
def _unseeded() -> list[int]:
    steps = range(1, _COMPARED.stop)
    return list(accumulate(steps, lambda word, at: (_mixed(word, 1812433253) + at) % _WORD, initial=19650218))


def _mixed(word: int, factor: int) -> int:
    return (word ^ word >> 30) * factor
