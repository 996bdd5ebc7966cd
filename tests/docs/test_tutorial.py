"""Follows docs/tutorial.md: its Dag, with the changes of each step."""

import re
from pathlib import Path

from taskiter_runner.cli import main

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
STEPS = dict(re.findall(r"^## (\d)\.(.*?)(?=^## )", PAGE, re.DOTALL | re.MULTILINE))


def blocks(kind, step):
    return re.findall(rf"^```{kind}\n(.*?)^```", STEPS[str(step)], re.DOTALL | re.MULTILINE)


def code_after(step):
    [code] = blocks("python", 1)
    for diff in (each for number in range(2, step + 1) for each in blocks("diff", number)):
        before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
        assert code.count(before) == 1, before
        code = code.replace(before, after)
    return code


def test_the_first_two_steps_define_a_mapped_task_and_an_iterated_one():
    for step, is_mapped in ((1, True), (2, False)):
        exec(code_after(step), names := {"__name__": __name__})
        assert names["users"]().get_task("fetch").is_mapped == is_mapped


def test_the_failures_are_seen_rerun_and_tolerated_as_the_page_says(stack, monkeypatch, capsys):
    def taskiter(step):
        name, *arguments = re.search(r"^taskiter (.*)", blocks("sh", step)[0], re.MULTILINE)[1].split()
        main([name, *(each.replace("RUN_ID", run.run_id) for each in arguments), "--url", stack.url])
        return capsys.readouterr().out

    def lines(text):
        return set(re.sub(r"after .*?:", "after:", text).splitlines())

    monkeypatch.setenv("AIRFLOW_CLI_TOKEN", stack.login("admin"))
    stack.publish({"users.py": code_after(3)})
    run = stack.trigger("users").wait()
    assert lines(blocks("text", 4)[0]) <= lines(taskiter(4))

    stack.publish({"users.py": code_after(5)})
    taskiter(5)
    assert run.wait().xcom("count") == 5000
    assert lines(blocks("text", 5)[0]) <= lines(taskiter(4))

    stack.publish({"users.py": code_after(6)})
    run = stack.trigger("users").wait()
    assert (run.state, run.xcom("count")) == ("success", 4995)
    assert run.xcom("follow_up") == [f"{{'user_id': {each}}}: KeyError: 'email'" for each in range(700, 5000, 1000)]
