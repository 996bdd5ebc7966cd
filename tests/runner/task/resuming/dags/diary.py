"""Notes that outlast a try, for items, Dag files and tests."""

import os
import time
from pathlib import Path

from airflow.sdk import get_current_context

FOLDER = Path(os.environ["AIRFLOW_HOME"]) / "diary"


def path(name):
    FOLDER.mkdir(exist_ok=True)
    return FOLDER / name


def write(name, text=""):
    with path(name).open("a") as file:
        file.write(f"{text}\n")


def lines(name):
    return path(name).read_text().splitlines() if path(name).exists() else []


def wait_for(name, count):
    while len(lines(name)) < count:
        time.sleep(0.01)


def try_number():
    return get_current_context()["ti"].try_number
