"""Pools that are stopped, killed, or held up by a handler."""

import os
import signal
import subprocess
import sys

import pytest

from support import TIDELOG, tidelog, wait_for
from support.nodes import group_members
from support.pools import dead_list, drain, lag, lines, listed, pool_process, work_command
from tidelog.client import Event

both_ways = pytest.mark.parametrize("processes", [0, 1])

WAITS = """
def handle(event):
    note("began", event.id)
    try:
        wait_for_file("go")
        note("finished", event.id)
    finally:
        note("finally", event.id)
"""


@pytest.mark.soak
@pytest.mark.sampled
@both_ways
def test_sigterm_lets_a_job_finish_while_a_standby_waits(shared, channel, tmp_path, processes):
    shared.bus.publish_many(channel, [Event(id="a"), Event(id="b")])
    work = work_command(shared, channel, tmp_path, WAITS, "--processes", processes)
    options, log = {"cwd": tmp_path, "stderr": subprocess.PIPE}, tmp_path / "log"
    with pool_process(*work, **options) as first:
        wait_for(lambda: lines(log))
        with pool_process(*work, "--drain", **options) as second:
            assert "standing by" in second.stderr.readline()
            first.terminate()
            assert "running jobs have 30s to finish" in first.stderr.readline()
            stopped_at = listed(shared, channel)["running"][0]["seconds"]
            # Longer than a lease lasts, so it is being renewed.
            wait_for(lambda: listed(shared, channel)["running"][0]["seconds"] > stopped_at + 4.5)
            (tmp_path / "go").touch()
            assert (first.wait(), second.wait()) == (0, 0)
    assert lines(log) == [
        f"{step} {id}" for id in "ab" for step in ("began", "finished", "finally")
    ]


@both_ways
def test_past_its_grace_a_job_is_cut_with_a_log_and_no_try_is_spent(
    shared, channel, tmp_path, processes
):
    shared.bus.publish(channel, id="a")
    flags = "--processes", processes, "--grace", "100ms", "--attempts", 1
    work = work_command(shared, channel, tmp_path, WAITS, *flags)
    with pool_process(*work, cwd=tmp_path, stderr=subprocess.PIPE) as pool:
        wait_for(lambda: lines(tmp_path / "log"))
        pool.terminate()
        said = pool.stderr.read()
        assert pool.wait() == 0
    assert lines(tmp_path / "log") == ["began a", "finally a"]
    assert "event 'a' was cut short" in said and "grace of 100ms" in said
    assert 'wait_for_file("go")' in said
    drain(shared, channel, (seen := []).append, attempts=1)
    assert ([event.id for event in seen], shared.data(f"dead.{channel}")) == (["a"], [])


def test_script_that_gets_sigterm_in_every_process_finishes_its_job(shared, channel, tmp_path):
    """That is how systemd stops a service."""
    shared.bus.publish(channel, id="a")
    work_command(shared, channel, tmp_path, WAITS.replace("event.id)", "os.getpid())", 1))
    script = "import sys, job, tidelog.client as c; _, dir, name = sys.argv\n"
    script += "c.connect(dir).work(name, job.handle, consumer=name, processes=1); sys.exit(9)"
    command = sys.executable, "-c", script, shared.dir, channel
    with pool_process(*command, cwd=tmp_path, stderr=subprocess.PIPE) as pool:
        (began,) = wait_for(lambda: lines(tmp_path / "log"))
        os.killpg(pool.pid, signal.SIGTERM)
        os.kill(int(began.split()[1]), signal.SIGTERM)
        assert "stopping" in pool.stderr.readline()
        (tmp_path / "go").touch()
        assert pool.wait() == 0
    assert (lines(tmp_path / "log")[1], lag(shared, channel)) == ("finished a", 0)


@pytest.mark.sampled
@both_ways
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_hung_handler_is_ended_at_job_timeout_and_that_is_a_try(
    shared, channel, tmp_path, processes, kind
):
    shared.bus.publish_many(channel, [Event(id=id, subject="s") for id in ("hangs", "next")])
    code = f"""
        import asyncio
        {kind} handle(event):
            try:
                {"await asyncio" if "async" in kind else "time"}.sleep(600 * (event.id == "hangs"))
            except Exception:
                note("swallowed")
            finally:
                note(event.id)
    """
    flags = "--processes", processes, "--job-timeout", "1s", "--attempts", 2, "--backoff", 0
    _, *work = work_command(shared, channel, tmp_path, code, *flags, "--drain")
    tidelog(*work, cwd=tmp_path)
    assert lines(tmp_path / "log") == ["hangs", "hangs", "next"]
    assert [(row["id"], row["attempts"], row["error"]) for row in dead_list(shared, channel)] == [
        ("hangs", 2, "it ran past its job_timeout of 1s")
    ]


@pytest.mark.soak
def test_handler_that_cannot_be_interrupted_is_killed(shared, channel):
    def handle(event):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        signal.pause()

    shared.bus.publish(channel)
    drain(shared, channel, handle, processes=1, job_timeout=1, attempts=1)
    assert "job_timeout" in dead_list(shared, channel)[0]["error"]


def test_command_gets_sigterm_at_job_timeout_and_a_line_for_each_of_a_batch(
    shared, channel, tmp_path
):
    shared.bus.publish_many(channel, [Event(1), Event(2)])
    script = "trap 'echo trap >> log; exit 0' TERM; n=$(wc -l); echo $n >> log\n"
    script += "if [ $n = 2 ]; then sleep 600; fi"
    flags = "--consumer", channel, "--batch", 5, "--job-timeout", "2s", "--processes", 0, "--drain"
    tidelog("work", channel, *flags, "--dir", shared.dir, "--", "sh", "-c", script, cwd=tmp_path)
    assert (lines(tmp_path / "log"), lag(shared, channel)) == (["2", "trap", "1", "1"], 0)


ONE_HANGS = """
def handle(event):
    note(event.data)
    if event.data == 0:
        wait_for_file("go")
"""


@pytest.mark.soak
def test_one_hung_job_is_listed_and_a_restart_does_not_repeat_those_after_it(start, tmp_path):
    node = start()
    first, *_ = node.fill("c", 1500)
    work = work_command(node, "c", tmp_path, ONE_HANGS, "--processes", 2)
    with pool_process(*work, cwd=tmp_path) as pool:
        wait_for(lambda: lag(node, "c") == 1 and len(listed(node, "c")["running"]) == 1)
        (job,) = listed(node, "c")["running"]
        assert (job["id"], job["cursor"], job["attempt"]) == (first.id, first.cursor, 1)
        assert listed(node, "c")["cursor"] < first.cursor
        assert f"{first.id} for " in tidelog("consumer", "list", "--dir", node.dir).stdout
        assert listed(node, "c")["running"][0]["seconds"] > job["seconds"]
    wait_for(lambda: not group_members(pool.pid))
    node.restart()
    assert (lag(node, "c"), listed(node, "c")["running"]) == (1, [])
    node.bus.publish("c", "new")
    drain(node, "c", (seen := []).append)
    assert ([event.data for event in seen], lag(node, "c")) == ([0, "new"], 0)

    tidelog("consumer", "reset", "c", "--after", "0", "--dir", node.dir)
    assert lag(node, "c") == 1501


def test_job_that_runs_for_long_with_no_job_timeout_is_a_problem(
    shared, channel, monkeypatch, caplog
):
    monkeypatch.setattr("tidelog.client.pool.dispatcher._STUCK_S", 0.1)
    shared.bus.publish(channel, id="a")
    problems = []

    def handle(event):
        problems.append(wait_for(lambda: listed(shared, channel)["problem"]))

    drain(shared, channel, handle, attempts=1)
    assert problems[0].startswith("event a has run for") and "no job_timeout" in caplog.text
    assert listed(shared, channel)["problem"] is None


KILLS = """
import multiprocessing
def handle(event):
    note(event.data)
    if event.data == "kills":
        os.killpg(os.getpgid(multiprocessing.parent_process().pid), signal.SIGKILL)
        time.sleep(600)
"""


def run_until_drained(work, folder, after_death=lambda: None):
    for _ in range(5):
        with pool_process(*work, "--drain", cwd=folder) as pool:
            if pool.wait() == 0:
                return
        after_death()
    raise AssertionError("the pool goes on dying")


@pytest.mark.soak
def test_event_that_kills_its_pool_is_set_aside_after_its_attempts(start, tmp_path):
    node, log = start(), tmp_path / "log"
    node.bus.publish_many("c", [Event(data) for data in ("before", "kills", "after")])
    work = work_command(node, "c", tmp_path, KILLS, "--processes", 1, "--attempts", 2)
    run_until_drained(work, tmp_path, node.restart)
    assert lines(log) == ["before", "kills", "kills", "after"]

    tidelog("dead", "retry", "c", "--dir", node.dir)
    run_until_drained((*work, "--attempts", 1), tmp_path)
    assert lines(log)[4:] == ["kills"]
    (row,) = dead_list(node, "c")
    assert (row["attempts"], row["error"]) == (1, "the pool died while it was running")


@pytest.mark.soak
def test_event_that_kills_a_busy_pool_gets_at_most_one_try_more(shared, channel, tmp_path):
    shared.bus.publish_many(channel, [Event(n) for n in (*range(900), "kills", *range(900, 999))])
    work = work_command(shared, channel, tmp_path, KILLS, "--processes", 1, "--attempts", 1)
    run_until_drained(work, tmp_path)
    assert lines(tmp_path / "log").count("kills") <= 2
    assert set(lines(tmp_path / "log")) == {"kills", *map(str, range(999))}
    assert shared.data(f"dead.{channel}") == ["kills"]


KILLS_SLOWLY = """
import itertools, multiprocessing
calls = itertools.count()
def handle(event):
    pool = multiprocessing.parent_process().pid
    if event.data == "kills":
        note(event.data)
        wait_for_file(f"busy-{pool}")
        os.killpg(os.getpgid(pool), signal.SIGKILL)
        time.sleep(600)
    if next(calls) == 600:
        open(f"busy-{pool}", "w").close()
        time.sleep(600)
"""


@pytest.mark.soak
@pytest.mark.parametrize("attempts", [1, 2])
def test_event_that_kills_its_pool_long_after_it_began_is_set_aside(
    shared, channel, tmp_path, attempts
):
    shared.bus.publish(channel, "kills")
    shared.fill(channel, 2000)
    flags = "--processes", 2, "--attempts", attempts
    work = work_command(shared, channel, tmp_path, KILLS_SLOWLY, *flags)
    for _ in range(2):
        with pool_process(*work, cwd=tmp_path) as pool:
            assert pool.wait(120) == -signal.SIGKILL
    drain(shared, channel, lambda event: None, attempts=attempts)
    assert (shared.data(f"dead.{channel}"), lines(tmp_path / "log")) == (["kills"], ["kills"] * 2)


def test_failed_tries_outlive_a_stop(shared, channel, tmp_path):
    shared.bus.publish(channel)
    flags = "--consumer", channel, "--backoff", "1h", "--processes", 1, "--dir", shared.dir
    with pool_process(TIDELOG, "work", channel, *flags, "false", stderr=subprocess.PIPE) as pool:
        assert "attempt 1 of 5" in pool.stderr.readline()
        pool.terminate()
        pool.wait()
    drain(shared, channel, lambda event: lines(tmp_path / "log")[0], attempts=2)
    (row,) = dead_list(shared, channel)
    assert row["attempts"] == 2


def test_pool_does_what_it_can_on_a_node_of_release_1(release1, start, tmp_path):
    def handle(events):
        if any(event.data == "bad" for event in events):
            raise ValueError
        seen.extend(event.data for event in events)

    node, seen = start(release=release1), []
    node.bus.publish_many("c", [Event(data) for data in (1, "bad", 2)])
    drain(node, "c", handle, batch=10, attempts=2, job_timeout="1m")
    assert (seen, lag(node, "c")) == ([1, 2], 0)
    assert [row["attempts"] for row in dead_list(node, "c")] == [2]
    assert "unsupported" in tidelog("dead", "retry", "c", "--dir", node.dir, status=1).stderr
    tidelog("consumer", "list", "--dir", node.dir)

    node.bus.publish("c", 3)
    node.upgrade()
    tidelog("dead", "retry", "c", "--dir", node.dir)
    drain(node, "c", (again := []).append)
    assert ({event.data for event in again}, dead_list(node, "c")) == ({"bad", 3}, [])
