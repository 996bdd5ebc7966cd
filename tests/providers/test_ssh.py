"""SSH and SFTP hooks and operators against asyncssh's server, which runs no real command."""

import asyncio
import json
import threading
from types import SimpleNamespace

import asyncssh
import pytest
from airflow.providers.sftp.hooks.sftp import SFTPHook
from airflow.providers.sftp.operators.sftp import SFTPOperator
from airflow.providers.ssh.hooks.ssh import SSHHook
from airflow.providers.ssh.operators.ssh import SSHOperator

from tests.runner.items.hooks.steps import as_items


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It has the ``logins`` so far, and the connection ``box`` leads to it."""
    logins, loop = [], asyncio.new_event_loop()
    host_key, own_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    (tmp_path / "root" / "inner").mkdir(parents=True)

    class Server(asyncssh.SSHServer):
        def connection_made(self, connection):
            logins.append(connection)

    async def answer(process):
        await process.stdin.read()
        process.stdout.write(f"{process.get_extra_info('username')} {process.command}")
        process.exit(0)

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(own_key.export_public_key().decode()),
            process_factory=answer,
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(tmp_path / "root")),
        )

    async def hang_up():
        for each in logins:
            each.close()
            await each.wait_closed()

    listener = loop.run_until_complete(listen())
    (thread := threading.Thread(target=loop.run_forever)).start()
    keys = {"private_key": own_key.export_private_key().decode(), "host_key": host_key.export_public_key().decode()}
    fields = {"conn_type": "ssh", "host": "127.0.0.1", "port": listener.get_port(), "login": "ann"}
    monkeypatch.setenv("AIRFLOW_CONN_BOX", json.dumps(fields | {"extra": keys | {"look_for_keys": "false"}}))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    server = SimpleNamespace(logins=logins, hang_up=lambda: asyncio.run_coroutine_threadsafe(hang_up(), loop).result())
    yield server
    server.hang_up()
    loop.call_soon_threadsafe(listener.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def listing():
    return SFTPHook("box").list_directory(".")


def test_operators_log_in_once(server, tmp_path):
    (tmp_path / "file").write_text("text")

    def put():
        paths = {"local_filepath": str(tmp_path / "file"), "remote_filepath": "/inner/new/file"}
        SFTPOperator(task_id="put", ssh_conn_id="box", create_intermediate_dirs=True, **paths).execute({})

    def run():
        return SSHOperator(task_id="run", ssh_conn_id="box", command="hello").execute({})

    assert as_items(put, put, put) == [None] * 3
    assert (tmp_path / "root/inner/new/file").read_text() == "text"
    assert as_items(run, run, run) == ["YW5uIGhlbGxv"] * 3
    assert len(server.logins) == 2


@pytest.mark.parametrize("is_managed", [False, True])
def test_the_next_item_has_no_working_directory_of_the_last(server, is_managed):
    def wander(sftp):
        found = sftp.getcwd(), sftp.listdir()
        sftp.chdir("inner")
        return found

    def item():
        if not is_managed:
            return wander(SFTPHook("box").get_conn())
        with SFTPHook("box").get_managed_conn() as sftp:
            return wander(sftp)

    assert as_items(item, item, item) == [(None, ["inner"])] * 3
    assert len(server.logins) == 1


def test_another_user_has_another_login(server):
    def item(name):
        with (hook := SSHHook("box", username=name)).get_conn() as client:
            return hook.exec_ssh_client_command(client, "hello", False, None)[1]

    assert as_items(*(lambda name=name: item(name) for name in "abab")) == [b"a hello", b"b hello"] * 2
    assert len(server.logins) == 2


def test_a_login_that_has_ended_or_was_altered_is_replaced(server):
    def altering():
        SFTPHook("box").get_conn().get_channel().get_transport().default_window_size = 2**16

    assert as_items(listing, server.hang_up, listing, altering, listing)[::2] == [["inner"]] * 3
    assert len(server.logins) == 3


def test_a_session_that_is_held_beyond_its_item_stays_with_its_holder(server):
    held = []
    *_, found = as_items(lambda: held.append(SFTPHook("box").get_conn()), listing, lambda: held[0].listdir())
    assert (found, len(server.logins)) == (["inner"], 2)
