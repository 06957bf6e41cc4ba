"""Pools that come back to a consumer which has changed, or that cannot go on."""

import os
import signal
from contextlib import contextmanager

import psutil
import pytest

from support import tidelog, wait_for
from support.carrying import restore
from support.nodes import group_members
from support.pools import drain, lag, lines, pool_process, work_command
from tidelog.client import ConflictError
from tidelog.tools.consumers.positions import reset_consumer
from tidelog.transport.directory.layout import NodeDirectory

SLOW_WAITS = """
def handle(event):
    note(event.id)
    if event.id == "slow":
        wait_for_file("go")
        note("finished")
"""


@contextmanager
def paused(pool):
    os.killpg(pool.pid, signal.SIGSTOP)
    members = list(map(psutil.Process, group_members(pool.pid)))
    wait_for(lambda: all(own.status() == psutil.STATUS_STOPPED for own in members))
    yield
    os.killpg(pool.pid, signal.SIGCONT)


@pytest.mark.soak
def test_pool_that_was_away_does_not_undo_a_reset(shared, channel, tmp_path):
    def reset():
        try:
            reset_consumer(NodeDirectory(shared.dir), channel, "0")
        except ConflictError:
            return False
        return True

    shared.bus.publish(channel, id="a")
    work = work_command(shared, channel, tmp_path, SLOW_WAITS, "--processes", 0)
    with pool_process(*work, cwd=tmp_path) as pool:
        wait_for(lambda: lag(shared, channel) == 0)
        with paused(pool):
            wait_for(reset)
            shared.bus.publish(channel, id="b")
        wait_for(lambda: lag(shared, channel) == 0)
    assert lines(tmp_path / "log").count("a") == 2


def test_ledger_from_a_history_that_a_restore_erased_hides_no_event(start, tmp_path):
    node, log = start(), tmp_path / "log"
    node.bus.publish("c", id="slow")
    work = work_command(node, "c", tmp_path, SLOW_WAITS, "--processes", 2, "--grace", 0)
    with pool_process(*work, cwd=tmp_path) as pool:
        wait_for(lambda: lines(log))
        tidelog("backup", tmp_path / "backup", "--dir", node.dir)
        node.bus.publish("c", id="erased")
        wait_for(lambda: "erased" in lines(log) and lag(node, "c") == 1)
        with paused(pool):
            restore(node, tmp_path / "backup").bus.publish("c", id="new")
        assert pool.wait() == 1
    drain(node, "c", (seen := []).append)
    assert [event.id for event in seen] == ["slow", "new"]


@pytest.mark.parametrize("processes", [0, 2])
def test_pool_that_cannot_go_on_gives_its_jobs_their_grace(start, tmp_path, processes):
    node, log = start(), tmp_path / "log"
    node.set_channel("brief", age="1ms")
    node.bus.publish("c", id="slow")
    program, _, _, *flags = work_command(node, "c", tmp_path, SLOW_WAITS, "--processes", processes)
    work = program, "work", "c,brief", *flags
    said = tmp_path / "said"
    with said.open("w") as stderr, pool_process(*work, cwd=tmp_path, stderr=stderr) as pool:
        wait_for(lambda: lines(log))
        with paused(pool):
            for _ in ("for the poll that waits", "for none"):
                node.bus.publish("brief")
                wait_for(lambda: not node.data("brief"))
        wait_for(lambda: "running jobs have 30s to finish" in said.read_text())
        (tmp_path / "go").touch()
        assert (pool.wait(), "cursor_expired" in said.read_text()) == (1, True)
    assert "finished" in lines(log)


def test_worker_that_cannot_load_a_changed_handler_cuts_no_other_job(shared, channel, tmp_path):
    code = (
        SLOW_WAITS
        + """
    if event.id == "breaks":
        os.remove("job.py")
        os._exit(1)
"""
    )
    shared.bus.publish(channel, id="slow")
    work, said = work_command(shared, channel, tmp_path, code, "--processes", 2), tmp_path / "said"
    with said.open("w") as stderr, pool_process(*work, cwd=tmp_path, stderr=stderr) as pool:
        wait_for(lambda: lines(tmp_path / "log"))
        shared.bus.publish(channel, id="breaks")
        wait_for(lambda: "running jobs have 30s to finish" in said.read_text())
        (tmp_path / "go").touch()
        assert (pool.wait(), "could not load it" in said.read_text()) == (1, True)
    assert (lines(tmp_path / "log")[-1], lag(shared, channel)) == ("finished", 1)
