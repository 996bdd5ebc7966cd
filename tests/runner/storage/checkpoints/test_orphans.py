import json
import random
from pathlib import Path

import pytest

from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import orphans

SAMPLE = json.loads(Path(__file__).with_name("leftovers-v1.json").read_text())


@pytest.fixture
def purged(monkeypatch):
    """What an XCom backend on Airflow 3.4 is asked to delete, by key."""
    asked = {}
    monkeypatch.setattr(orphans, "airflow_version", lambda: "3.4")
    monkeypatch.setattr(xcoms, "is_default_backend", lambda: False)
    monkeypatch.setattr(xcoms, "purge", asked.__setitem__)
    return asked


def test_the_objects_in_a_stored_list_of_version_1_are_deleted(storage, purged):
    storage.keys = {key: json.dumps(value) for key, value in SAMPLE.items()}
    orphans.purge(storage)
    assert purged == SAMPLE["taskiter.leftovers"]["references"] and not storage.keys


def test_a_list_too_long_for_one_value_is_deleted_whole(storage, purged):
    names = random.Random(1)
    references = {f"taskiter.page.a.{number}": names.randbytes(40).hex() for number in range(10_000)}
    orphans.note(storage, references)
    assert len(storage.keys) > 1
    orphans.purge(storage)
    assert purged == references and not storage.keys
