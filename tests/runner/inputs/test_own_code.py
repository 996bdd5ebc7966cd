"""Which edits of a Dag file and its modules count as a change of an incremental task's code."""

import importlib
import sys

import pytest

from taskiter_runner.inputs.own_code import behind
from taskiter_runner.storage.checkpoints.trust import differing

FILES = {
    "job.py": """
import dataclasses, functools, json, logging, re, threading
from os import environ
import tools
from tools import shout

PROMPT, UNUSED = "be brief", 1
PATTERN, LOCK, log = re.compile("a+"), threading.Lock(), logging.getLogger(__name__)

@dataclasses.dataclass
class Splitter:
    size: int = 500
    def split(self, text): return text[: self.size]
    @property
    def overlap(self): return 20

@functools.lru_cache
def cached(): return "v1"

def make(suffix):
    def work(text, limit=3):
        from lazy import inner
        log.info("%s %s %s", LOCK, environ, __file__)
        parts = [PATTERN.sub(PROMPT, each) for each in Splitter().split(text)]
        return json.dumps([shout(parts), tools.RATE, cached(), inner.go(), suffix])  # a comment
    return work

def other(): return "other"
work = make("!")
""",
    "tools.py": "RATE = 5\nSPARE = 6\ndef shout(text): return again(text).upper()\ndef again(text): return text * 2\n",
    "lazy/__init__.py": "",
    "lazy/inner.py": "exit('it must not be imported')\nfrom . import deep\ndef go(): return 7\n",
    "lazy/deep.py": "DEPTH = 8\n",
}


@pytest.fixture
def digests(tmp_path, monkeypatch):
    def of(old="", new=""):
        (folder := tmp_path / str(len(list(tmp_path.iterdir()))) / "dags").joinpath("lazy").mkdir(parents=True)
        assert not old or sum(text.count(old) for text in FILES.values()) == 1
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, new))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.setenv("AIRFLOW_CTX_DAG_RUN_ID", str(folder))
            try:
                return behind([importlib.import_module("job").work]).digests
            finally:
                del sys.modules["job"], sys.modules["tools"]

    return of


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("limit=3", "limit=4", "the code of work"),
        ("be brief", "be kind", "the value of PROMPT"),
        ('"a+"', '"b+"', "the value of PATTERN"),
        ('make("!")', 'make("?")', "the value of suffix"),
        ("text * 2", "text * 3", "the code of again"),
        ("RATE = 5", "RATE = 4", "the value of RATE"),
        ("int = 500", "int = 400", "the code of Splitter"),
        ("[: self.size]", "[self.size :]", "the code of split"),
        ("return 20", "return 30", "the code of overlap"),
        ('"v1"', '"v2"', "the code of cached"),
        ("return 7", "return 9", "the module lazy.inner"),
        ("DEPTH = 8", "DEPTH = 9", "the module lazy.deep"),
    ],
)
def test_an_edit_of_what_the_function_uses_is_named(digests, old, new, name):
    assert name in differing(digests(), digests(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [("# a comment", "# another"), ('brief", 1', 'brief", 2'), ('"other"', '"else"'), ("SPARE = 6", "\n\nSPARE = 7")],
)
def test_any_other_edit_or_another_folder_changes_nothing(digests, old, new):
    assert digests() == digests(old, new)
