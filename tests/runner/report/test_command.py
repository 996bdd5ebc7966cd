import json

import httpx
import pytest

from taskiter_runner.cli import main
from taskiter_runner.report.overview import Overview
from taskiter_runner.report.rest import RestError


@pytest.fixture
def watch(monkeypatch, capsys):
    def command(*answers):
        script = iter(answers)

        def fetch(url, token, task, try_number=None):
            assert (url, token) == ("http://127.0.0.1:8080", "token")
            if isinstance(answer := next(script), Exception):
                raise answer
            return answer

        monkeypatch.setenv("AIRFLOW_CLI_TOKEN", "token\n")
        monkeypatch.setattr("taskiter_runner.cli.report.fetch", fetch)
        monkeypatch.setattr("taskiter_runner.cli.report.sleep", lambda _: None)
        code = main(["report", "d", "r", "t", "--watch", "--json", "--url", "127.0.0.1:8080/api/v2/"])
        return code, *capsys.readouterr()

    return command


def overview(rig, done, state):
    report = rig.finish(4, map(rig.outcome, range(done)), state)
    return Overview(task_state=state, finished=state != "running", notes=[], report=report)


def test_watching_shows_each_change_and_outlasts_a_restart_of_the_server(rig, watch):
    one, two = overview(rig, 1, "running"), overview(rig, 2, "running")
    code, result, progress = watch(
        one, one, httpx.ConnectError(""), RestError(502, ""), two, overview(rig, 4, "success")
    )
    assert [line.split()[1] for line in progress.splitlines()] == ["1/4", "2/4"]
    assert (code, json.loads(result)["report"]["counts"]["success"]) == (0, 4)


def test_watching_ends_when_the_login_does_or_the_server_stays_away(rig, watch):
    running = overview(rig, 1, "running")
    assert watch(running, RestError(401, "Token Expired"))[2].endswith("Token Expired\n")
    assert "no answer from http://127.0.0.1:8080" in watch(running, *[httpx.ConnectError("refused")] * 16)[2]
