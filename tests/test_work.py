"""Pools of workers: at least once, in order by subject, and never past an unfinished event."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from support import TIDELOG, only_error, tidelog, wait_for
from support.nodes import group_members
from support.pools import lag, lines, pool_process, working
from tidelog.client import ConflictError, Event, InvalidConfigError


def test_subject_is_handled_in_order_one_at_a_time_by_a_closure(shared, channel, tmp_path):
    def handle(event):
        for mark in "<>":
            with open(tmp_path / event.subject, "a") as log:
                log.write(f"{mark}{event.data} {os.getpid()}\n")
            time.sleep(0.005)

    shared.bus.publish_many(channel, [Event(n, subject=str(n % 4)) for n in range(400)])
    with working(shared, channel, handle, consumer=channel, processes=3):
        wait_for(lambda: lag(shared, channel) == 0)
    logs = [[line.split() for line in lines(tmp_path / str(n))] for n in range(4)]
    for first, log in enumerate(logs):
        assert [m for m, _ in log] == [f"{m}{n}" for n in range(first, 400, 4) for m in "<>"]
    assert len({pid for log in logs for _, pid in log}) > 1


def test_poison_events_are_set_aside_once_and_work_goes_on(start, tmp_path):
    def handle(event):
        with open(tmp_path / "log", "a") as log:
            log.write(f"{event.id}\n")
        if event.id == "raises":
            raise ValueError("no such customer")
        if event.id == "dies":
            os.kill(os.getpid(), signal.SIGKILL)

    node = start()
    data = {"raises": {"a": 1}, "dies": bytes(2**20), "fine": 0}
    node.bus.publish_many("c", [Event(data[id], id, subject="s") for id in data])
    node.restart(catalog="strict")
    for _ in ("first", "after a reset"):
        with working(node, "*", handle, consumer="x", attempts=2, backoff="10ms", processes=1):
            wait_for(lambda: lag(node, "x") == 0)
        assert lines(tmp_path / "log") == ["raises", "raises", "dies", "dies", "fine"]
        (tmp_path / "log").unlink()
        tidelog("consumer", "reset", "x", "--after", "0", "--dir", node.dir)

    raises, dies = node.bus.read("dead.x")
    assert [(event.id, event.data) for event in (raises, dies)] == list(data.items())[:2]
    assert raises.extensions["error"].startswith("ValueError: no such customer")
    assert dies.extensions == {
        "error": "the worker was killed by signal 9",
        "attempts": 2,
        "fromchannel": "c",
    }


SCRIPT = """
import sys, time
from tidelog.client import connect
directory, log, pause = sys.argv[1:]
print("ran", flush=True)
handle = lambda event: (time.sleep(float(pause)), print(event.data, file=open(log, "a")))
connect(directory).work("c", handle, consumer="x", processes=2)
"""


@pytest.mark.soak
def test_second_pool_stands_by_and_takes_over_from_one_killed_and_misses_nothing(start, tmp_path):
    node, script = start(), tmp_path / "unguarded.py"
    script.write_text(SCRIPT)
    node.fill("c", 2000)
    logs = tmp_path / "first", tmp_path / "second"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with pool_process(sys.executable, script, node.dir, logs[0], 0.05, **pipes) as first:
        wait_for(lambda: len(lines(logs[0])) > 20)
        with pool_process(sys.executable, script, node.dir, logs[1], 0, **pipes) as second:
            assert "standing by" in second.stderr.readline()
            node.kill_actor("broker")
            handled = len(lines(logs[0]))
            wait_for(lambda: len(lines(logs[0])) > handled + 60)
            assert lines(logs[1]) == []

            os.killpg(first.pid, signal.SIGKILL)

            wait_for(lambda: lag(node, "x") == 0)
            os.kill(second.pid, signal.SIGKILL)
            wait_for(lambda: not group_members(second.pid))
        assert first.stdout.read() == "ran\n"
    assert {int(line) for log in logs for line in lines(log)} == set(range(2000))
    assert "0" not in lines(logs[1])


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_command_gets_the_event_on_standard_input_and_the_pool_ends_on_a_signal(
    shared, channel, tmp_path, how, status
):
    shared.bus.publish_many(channel, [Event(word, subject="s") for word in ("ok", "bad", "hang")])
    script = f'read -r e; echo "$e" >> {tmp_path}/log; case $e in *\\"bad*) exit 3;; '
    script += '*\\"hang*) exec sleep 600;; esac'
    flags = "--consumer", channel, "--attempts", 1, "--grace", "100ms", "--dir", shared.dir
    with pool_process(TIDELOG, "work", channel, *flags, "--", "sh", "-c", script) as pool:
        wait_for(lambda: len(lines(tmp_path / "log")) == 3)
        os.kill(pool.pid, how)
        assert pool.wait() == status
        wait_for(lambda: not group_members(pool.pid))
    assert [json.loads(line)["data"] for line in lines(tmp_path / "log")] == ["ok", "bad", "hang"]
    (dead,) = shared.bus.read(f"dead.{channel}")
    assert "exit status 3" in dead.extensions["error"] and lag(shared, channel) == 1


def test_handler_is_imported_from_the_working_directory(shared, channel, tmp_path):
    (tmp_path / "shop.py").write_text("async def send(event): print('sent', event.data)")
    shared.bus.publish(channel, 1)
    work = "work", channel, "--consumer", channel, "--dir", shared.dir
    flags = "--handler", "shop:send"
    with pool_process(TIDELOG, *work, *flags, cwd=tmp_path, stdout=subprocess.PIPE) as pool:
        assert pool.stdout.readline() == "sent 1\n"
    work = "work", channel, "--consumer", f"{channel}2", "--dir", shared.dir
    assert "No module named 'nope'" in only_error(tidelog(*work, "--handler", "nope:f", status=1))
    assert "not found" in only_error(tidelog(*work, "--", "no-such-program", status=1))


def test_what_cannot_work_is_raised_to_the_caller(shared, channel):
    lock = threading.Lock()
    with pytest.raises(InvalidConfigError, match="cannot be sent"):
        shared.bus.work(channel, lambda event: lock, consumer=channel)
    shared.bus.subscribe("other", consumer=channel)
    with pytest.raises(ConflictError):
        shared.bus.work(channel, print, consumer=channel)


def test_handler_that_never_ran_or_that_forked_acknowledges_nothing_else(shared, channel, tmp_path):
    def handle(event):
        if event.data == "generator":
            return (line for line in ())
        if event.data == "forks" and (child := os.fork()):
            os.waitpid(child, 0)
        if event.data == "hangs":
            (tmp_path / "pid").write_text(f"{subprocess.Popen(['sleep', '600']).pid}\n")
            time.sleep(600)
        return None

    shared.bus.publish_many(channel, [Event(data) for data in ("generator", "forks", "hangs")])
    with working(shared, channel, handle, consumer=channel, attempts=1, processes=1, grace=0):
        (pid,) = wait_for(lambda: lines(tmp_path / "pid"))
        group = os.getpgid(int(pid))
        refused = tidelog(
            "consumer", "reset", channel, "--after", "0", "--dir", shared.dir, status=1
        )
    assert only_error(refused).startswith("conflict")
    assert (shared.data(f"dead.{channel}"), lag(shared, channel)) == (["generator"], 1)
    wait_for(lambda: not group_members(group))


AS_SUBREAPER = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
def test_children_that_commands_leave_become_no_zombies_and_hide_no_status(start, tmp_path):
    """A subreaper is handed orphans just as a container's first process is."""
    node, left = start(), tmp_path / "left"
    node.bus.publish_many("c", [*map(Event, range(30)), Event("exit"), Event("kill")])
    script = f"""read -r event; sleep 0.05 & echo $! >> {left}
        case $event in *'"exit"'*) exit 7;; *'"kill"'*) kill -9 $PPID;; esac"""
    work = "work", "c", "--consumer", "x", "--attempts", 1, "--processes", 2, "--dir", node.dir
    with pool_process(sys.executable, "-c", AS_SUBREAPER, TIDELOG, *work, "--", "sh", "-c", script):
        wait_for(lambda: lag(node, "x") == 0)
        assert len(lines(left)) == 32
        wait_for(lambda: not any(psutil.pid_exists(int(pid)) for pid in lines(left)))
    errors = {event.data: event.extensions["error"] for event in node.bus.read("dead.x")}
    assert "exit status 7" in errors["exit"] and "killed by signal 9" in errors["kill"]
