import asyncio
import json

import httpx
import pytest

from taskiter_runner.cli import main
from taskiter_runner.cli.server import Login, address_in
from taskiter_runner.report.overview import Overview
from taskiter_runner.report.rest import RestError


@pytest.fixture
def watch(monkeypatch, capsys):
    def command(*answers):
        script = iter(answers)

        def fetch(url, login, task, try_number=None):
            assert url == "http://127.0.0.1:8080"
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


@pytest.mark.parametrize(
    ("given", "address"),
    [
        ("airflow.example.com", "https://airflow.example.com"),
        ("airflow.example.com:8080/team/api/v2/", "https://airflow.example.com:8080/team"),
        ("localhost.example.com", "https://localhost.example.com"),
        ("127.0.0.1@airflow.example.com", "https://127.0.0.1@airflow.example.com"),
        ("10.0.0.5:8080", "https://10.0.0.5:8080"),
        ("http://airflow.example.com", "http://airflow.example.com"),
        ("LOCALHOST:8080", "http://LOCALHOST:8080"),
        ("127.0.0.2", "http://127.0.0.2"),
        ("[::1]:8080", "http://[::1]:8080"),
    ],
)
def test_an_address_without_a_scheme_is_https_unless_it_is_this_machine(given, address):
    assert address_in(given) == address


class Server:
    """It takes only the token that it gave last, until that expires."""

    def __init__(self):
        self.logins, self.token, self.refusal, self.is_down = 0, "first", (401, "Token Expired"), False

    def answer(self, request):
        if request.url.path == "/auth/token":
            if self.is_down:
                return httpx.Response(503)
            assert json.loads(request.content) == {"username": "me", "password": "secret"}
            self.logins += 1
            self.token = f"token-{self.logins}"
            return httpx.Response(201, json={"access_token": self.token})
        if request.headers["Authorization"] != f"Bearer {self.token}":
            return httpx.Response(self.refusal[0], json={"detail": self.refusal[1]})
        return httpx.Response(403 if request.url.path == "/private" else 200)

    def get(self, login, path="/"):
        async def get():
            async with httpx.AsyncClient(transport=httpx.MockTransport(self.answer), auth=login) as client:
                return (await client.get(f"http://127.0.0.1{path}")).status_code

        return asyncio.run(get())


@pytest.mark.parametrize("refusal", [(401, "Token Expired"), (403, "Invalid JWT token")])
def test_a_login_outlives_its_tokens(monkeypatch, refusal):
    for name, value in {
        "AIRFLOW_CLI_TOKEN": "first\n",
        "TASKITER_USERNAME": "me",
        "TASKITER_PASSWORD": "secret",
    }.items():
        monkeypatch.setenv(name, value)
    server, login = Server(), Login("http://127.0.0.1")
    assert (server.get(login), server.get(login, "/private"), server.logins) == (200, 403, 0)
    server.token, server.refusal, server.is_down = None, refusal, True
    with pytest.raises(RestError) as outage:
        server.get(login)
    assert outage.value.status == 503  # Which watching outlasts.
    server.is_down = False
    assert (server.get(login), server.get(login), server.logins) == (200, 200, 1)


def test_a_token_that_cannot_be_renewed_names_the_way_out(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CLI_TOKEN", "old")
    monkeypatch.delenv("TASKITER_USERNAME", raising=False)
    with pytest.raises(RestError, match=r"may have expired.*TASKITER_USERNAME"):
        Server().get(Login("http://127.0.0.1"))
