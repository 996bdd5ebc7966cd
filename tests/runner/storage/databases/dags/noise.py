"""Values that don't compress, and a note of what has happened that outlasts a try."""

import base64
import os
import random
from pathlib import Path


def noise(seed, length):
    """It has characters that JSON must escape."""
    return base64.b85encode(random.Random(seed).randbytes(length)).decode().replace("!", '"')[: length - 1] + "é"


def note(context, what):
    with Path(os.environ["AIRFLOW_HOME"], f"{context['run_id']}.{what}").open("a") as file:
        file.write(f"{context['ti'].try_number}:{context['ti'].map_index}\n")
