import contextvars
import multiprocessing
import sys
from types import SimpleNamespace

import pytest
import structlog

from taskiter_runner.core.current import CURRENT
from taskiter_runner.report.attribution import attribute_output


def inside(item, function, *args, **kwargs):
    context = contextvars.copy_context()
    context.run(CURRENT.set, item)
    context.run(function, *args, **kwargs)


def test_unfinished_lines_stay_with_their_items_and_everything_is_put_back(capsys):
    before = (sys.stdout, sys.stderr, list(structlog.get_config()["processors"]))
    first, second = SimpleNamespace(index=1, label_in_log="a\nb"), SimpleNamespace(index=2, label_in_log=None)
    undo = attribute_output("t")
    inside(first, print, "one", end="")
    inside(first, print, " more", end="")
    inside(second, sys.stdout.writelines, ["two\n", "three"])
    print("no item")
    with pytest.raises(TypeError):
        inside(first, sys.stdout.write, b"")
    undo()
    assert capsys.readouterr().out.splitlines() == ["t[1] (a b): one more", "t[2]: two", "no item", "t[2]: three"]
    assert (sys.stdout, sys.stderr, structlog.get_config()["processors"]) == before


def test_a_label_that_prints_does_not_recurse(capsys):
    class Noisy:
        index = 3
        label_in_log = property(lambda self: print("rendering") or "x")

    undo = attribute_output("t")
    inside(Noisy(), print, "hello")
    undo()
    assert capsys.readouterr().out.splitlines() == ["t[3]: rendering", "t[3] (x): hello"]


def test_a_forked_worker_loses_no_unfinished_line(capfd):
    undo = attribute_output("t")
    arguments = (SimpleNamespace(index=4, label_in_log=None), print, "half")
    worker = multiprocessing.get_context("fork").Process(target=inside, args=arguments, kwargs={"end": ""})
    worker.start()
    worker.join()
    undo()
    assert capfd.readouterr().out == "t[4]: half\n"
