"""The command line, as a new user meets it."""

import json
import os
import signal
import socket
import subprocess

import pytest

from support import TIDELOG, json_lines, only_error, tidelog, wait_for
from support.nodes import group_members


@pytest.fixture
def stopping():
    """Stops the nodes that a test started with `tidelog start`."""
    directories = []
    yield lambda directory: directories.append(directory) or directory
    for directory in directories:
        if directory.exists():
            tidelog("stop", "--dir", directory)


def test_start_publish_read_stop_in_the_default_directory(tmp_path, stopping):
    home = stopping(tmp_path / "tidelog-data")
    tidelog("start", "--name", "lab", cwd=tmp_path)
    flags = "--type", "t", "--subject", "s", "--id", "1", "--ext", "k=v"
    data = '{"a":\n1.10}'
    receipt = json.loads(tidelog("publish", "c", data, *flags, cwd=tmp_path).stdout)
    tidelog("publish", "c", "plain words", cwd=tmp_path)
    tidelog("publish", "c", "12", "--text", cwd=tmp_path)

    first = json_lines(tidelog("read", "c", cwd=tmp_path).stdout)[0]
    assert receipt == {"id": "1", "cursor": first["cursor"], "duplicate": False}
    assert first.pop("time") and first == {
        "specversion": "1.0",
        "id": "1",
        "source": "lab",
        "type": "t",
        "subject": "s",
        "k": "v",
        "data": {"a": 1.1},
        "channel": "c",
        "cursor": receipt["cursor"],
        "origin": "lab",
    }
    assert (
        tidelog("read", "c", "--data", "--dir", home).stdout == '{"a": 1.10}\n"plain words"\n"12"\n'
    )
    assert "lab (tidelog" in tidelog("status", env=os.environ | {"TIDELOG_DIR": str(home)}).stdout
    assert (home.stat().st_mode & 0o777, (home / ".gitignore").read_text()) == (0o700, "*\n")

    pid = json.loads(tidelog("status", "--json", cwd=tmp_path).stdout)["pid"]
    tidelog("stop", cwd=tmp_path)
    assert not group_members(pid)
    tidelog("start", cwd=tmp_path)
    assert json.loads(tidelog("status", "--json", cwd=tmp_path).stdout)["name"] == "lab"


def test_two_nodes_exchange_a_file(tmp_path, stopping):
    a, b = stopping(tmp_path / "a"), stopping(tmp_path / "b")
    key_a, key_b = (tidelog("key", "--dir", node).stdout.strip() for node in (a, b))
    assert key_a.isalnum()
    added = tidelog("peer", "add", "b", "--key", key_b, "--dir", a)
    assert "every channel" in added.stderr
    tidelog("start", "--dir", a, "--listen", "127.0.0.1:0")
    address = json.loads(tidelog("status", "--json", "--dir", a).stdout)["address"]
    tidelog("start", "--dir", b)
    tidelog("peer", "add", "a", "--key", key_a, "--address", address, "--dir", b)
    rows = "".join(f'{{"n": {n}, "price": 1.10, "é": null}}\n' for n in range(5000))

    summary = json.loads(tidelog("publish", "c", "--file", "-", "--dir", a, input=rows).stdout)
    tidelog("sync", "--dir", b)

    assert (summary["published"], summary["duplicates"]) == (5000, 0)
    assert tidelog("read", "c", "--data", "--dir", b).stdout == rows
    assert key_a in tidelog("peer", "list", "--dir", b).stdout
    tidelog("peer", "remove", "a", "--dir", b)
    assert key_a not in tidelog("peer", "list", "--dir", b).stdout


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_run_ends_cleanly_on_a_signal_to_its_group(tmp_path, how):
    with subprocess.Popen(
        [TIDELOG, "run", "--dir", tmp_path / "d"],
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as node:
        assert "is ready" in node.stderr.readline()
        os.killpg(node.pid, how)
        assert node.wait() == 0
        assert [line.split()[1] for line in node.stderr] == ["node_stopped:"]
    assert not group_members(node.pid)


def test_second_run_on_one_directory_harms_nothing(shared, channel):
    shared.bus.publish(channel, 1)
    for command in ("run", "start"):
        error = only_error(tidelog(command, "--dir", shared.dir, status=78))
        assert f"already running there (pid {shared.process.pid})" in error
    shared.bus.publish(channel, 2)
    assert tidelog("read", channel, "--data", "--dir", shared.dir).stdout == "1\n2\n"


@pytest.mark.sampled
@pytest.mark.parametrize("command", ["run", "start"])
def test_port_in_use_stops_the_node_once(tmp_path, stopping, command):
    home = stopping(tmp_path / "d")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        error = only_error(tidelog(command, "--dir", home, "--listen", address, status=78))
    assert error.startswith(f"invalid_config: listen: cannot listen on {address}: Address already")
    tidelog("start", "--dir", home)


def test_bad_setting_is_named_wherever_it_came_from(tmp_path):
    home = tmp_path / "d"
    error = only_error(tidelog("start", "--dir", home, "--write-timeout", "soon", status=78))
    assert error.startswith("invalid_config: write_timeout")
    variable = os.environ | {"TIDELOG_QUEUE_SIZE": "big"}
    assert "TIDELOG_QUEUE_SIZE" in only_error(
        tidelog("run", "--dir", home, env=variable, status=78)
    )
    assert not home.exists()
    home.mkdir()
    (home / "tidelog.toml").write_text('retension_age = "7d"')
    assert "Did you mean retention_age?" in only_error(tidelog("run", "--dir", home, status=78))


def test_malformed_line_stops_an_import_and_says_how_far_it_got(shared, channel):
    command = "publish", channel, "--file", "-", "--dir", shared.dir
    error = only_error(tidelog(*command, input='{"n": 1}\n\n{"n": 2}\n{oops\n{"n": 3}\n', status=1))
    assert "line 4" in error and "2 events" in error
    assert shared.data(channel) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("command", [("publish", "c", "1"), ("read", "c"), ("status",), ("sync",)])
def test_node_that_is_not_running_is_one_error_and_creates_nothing(tmp_path, command):
    error = only_error(tidelog(*command, cwd=tmp_path, status=1))
    assert error.startswith("node_unavailable: no node is running") and "tidelog start" in error
    assert list(tmp_path.iterdir()) == []


def test_wrong_usage_exits_2(tmp_path):
    assert only_error(tidelog("read", cwd=tmp_path, status=2)).startswith("usage: ")
    assert only_error(tidelog("sync", "--timeout", "soon", status=2)).startswith("usage: ")


def test_bad_key_is_refused_before_anything_is_written(tmp_path):
    key = tidelog("key", "--dir", tmp_path / "a").stdout.strip()
    typo = ("b" if key[0] == "a" else "a") + key[1:]
    result = tidelog("peer", "add", "a", "--key", typo, "--dir", tmp_path / "b", status=1)
    assert "is not a key" in only_error(result)
    assert not (tmp_path / "b").exists()


def test_long_path_with_spaces_and_accents(tmp_path, stopping):
    home = stopping(tmp_path / ("répertoire très long " * 8) / ("données " * 10).strip())
    tidelog("start", "--dir", home)
    tidelog("publish", "c", "1", "--dir", home)
    assert tidelog("read", "c", "--data", "--dir", home).stdout == "1\n"


def test_follow_prints_events_as_they_come(shared, channel):
    command = [TIDELOG, "read", channel, "--follow", "--data", "--limit", "2", "--dir", shared.dir]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        for n in (1, 2):
            shared.bus.publish(channel, n)
            assert follower.stdout.readline() == f"{n}\n"
        assert follower.wait() == 0


def test_audit_follows(start):
    node = start()
    command = [TIDELOG, "audit", "--follow", "--dir", node.dir]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert json.loads(follower.stdout.readline())["kind"] == "node_started"
            node.kill_actor("reader")
            assert json.loads(follower.stdout.readline())["kind"] == "actor_restarted"
        finally:
            follower.terminate()
    wait_for(lambda: "actor_restarted" in (node.dir / "tidelog.log").read_text())


@pytest.mark.soak
def test_closed_standard_stream_fails_only_the_commands_that_need_it(start, tmp_path):
    node = start()
    node.fill("c", 3)
    env = os.environ | {"TIDELOG_DIR": str(node.dir), "PYTHONUNBUFFERED": ""}

    def shell(line, status=0):
        options = {"program": "sh", "status": status, "env": env, "cwd": tmp_path}
        return tidelog("-c", f'exec "$0" {line}', TIDELOG, **options)

    for line in (
        "read c --format csv >&-",
        "read c --consumer x >&-",
        "channel list >&-",
        "key >&-",
        "publish c --file - <&-",
        "join - <&-",
    ):
        assert "Bad file descriptor" in only_error(shell(line, status=1))
    assert shell("read c --consumer x --data <&- 2>&-").stdout == "0\n1\n2\n"
    assert shell("consumer remove x 2>&-").stdout == ""
    shell("verify <&- >&- 2>&-")

    (tmp_path / "loud.py").write_text(
        "import os, signal\n"
        "def handle(event):\n"
        "    try:\n"
        "        print(event.data, flush=True)\n"
        "        open('printed', 'w').close()\n"
        "    finally:\n"
        "        os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    shell("work c --consumer y --handler loud:handle --processes 0 >&-")
    assert (tmp_path / "printed").exists()
