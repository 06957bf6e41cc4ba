"""Dead letters: how they come about, and how they are listed and run again."""

import asyncio
import subprocess
import time
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
from msgspec.structs import replace

from support import only_error, tidelog, wait_for
from support.pools import dead_list, drain, lag, lines, listed, pool_process, work_command
from tidelog.client import ConflictError, Event, InvalidCursorError, TooLargeError, connect
from tidelog.model.cursor import Cursor
from tidelog.model.expiry import has_expired
from tidelog.model.ledger import Ledger, Running, Stage, Stretch
from tidelog.model.ranges import RangeSet
from tidelog.tools.bridge.member import Member
from tidelog.tools.bridge.node import Node as BridgeNode
from tidelog.tools.common.access import ask
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.messages.client import Done
from tidelog.transport.messages.consumers import Held, Hold, SaveLedger


def fail(event):
    raise ValueError("broken")


def retry(node, name, *flags, status=0):
    return tidelog("dead", "retry", name, *flags, "--dir", node.dir, status=status)


def states(node, name):
    return [(row["id"], row["state"]) for row in dead_list(node, name)]


def test_retry_runs_an_event_again_in_that_pool_alone(shared, channel, tmp_path):
    code = """
        def handle(event):
            if not os.path.exists("mended"):
                json.loads("{")
            note(event.id)
    """
    shared.bus.publish(channel, id="a")
    drain(shared, channel, (other := []).append, consumer=f"{channel}-other")
    work = work_command(shared, channel, tmp_path, code, "--processes", 1, "--attempts", 1)
    with pool_process(*work, cwd=tmp_path, stderr=subprocess.PIPE) as pool:
        wait_for(lambda: shared.data(f"dead.{channel}"))
        (row,) = dead_list(shared, channel)
        assert "(job.py:" in row["error"]
        assert row["error"] in tidelog("dead", "list", channel, "--dir", shared.dir).stdout
        (tmp_path / "mended").touch()
        assert "will run 1 event again now" in retry(shared, channel).stderr
        wait_for(lambda: dead_list(shared, channel) == [])
        pool.terminate()
        said = pool.stderr.read().splitlines()
    assert said[1] == "Traceback (most recent call last):" and "job.py" in said[2]
    assert said[3].strip() == 'json.loads("{")'
    drain(shared, channel, other.append, consumer=f"{channel}-other")
    assert (lines(tmp_path / "log"), len(other), shared.ids(channel)) == (["a"], 1, ["a"])
    assert "no dead letters" in retry(shared, channel).stderr


@pytest.mark.parametrize("channels", ["c", "c,d", "*"])
def test_handler_gets_the_event_as_it_was_however_often_it_has_failed(start, channels):
    node, seen = start(), []
    node.bus.publish("c", b"\0", id="a", subject="s", source="shop", extensions={"k": 1})

    def handle(event):
        seen.append(replace(event, cursor=None))
        assert len(seen) == 4, f"try {len(seen)}"

    for tries in (1, 2, 3):
        drain(node, channels, handle, consumer="x", attempts=1)
        (row,) = dead_list(node, "x")
        assert (f"try {tries}" in row["error"], row["channel"]) == (True, "c")
        assert "None is working now" in retry(node, "x").stderr
    node.restart()
    drain(node, channels, handle, consumer="x", attempts=1)
    assert (seen, dead_list(node, "x")) == (seen[:1] * 4, [])


def test_one_id_is_retried_and_the_others_stay(shared, channel):
    shared.bus.publish_many(channel, [Event(id=id) for id in "abc"])
    drain(shared, channel, fail, attempts=1)
    retry(shared, channel, "--id", "b")
    assert states(shared, channel) == [("a", "failed"), ("b", "retrying"), ("c", "failed")]
    drain(shared, channel, (seen := []).append)
    assert states(shared, channel) == [("a", "failed"), ("c", "failed")]
    assert "no dead letter with the id" in only_error(retry(shared, channel, "--id", "b", status=1))
    retry(shared, channel)
    drain(shared, channel, seen.append)
    assert ([event.id for event in seen], states(shared, channel)) == ([*"bac"], [])


def test_more_letters_than_a_pool_holds_at_once_are_each_run_once_in_order(shared, channel):
    why = {"error": "x", "attempts": 1, "fromchannel": channel}
    shared.fill(f"dead.{channel}", 2500, subject="s", extensions=why)
    shared.bus.subscribe(channel, consumer=channel)
    retry(shared, channel)
    drain(shared, channel, (seen := []).append)
    assert ([event.data for event in seen], dead_list(shared, channel)) == ([*range(2500)], [])


def test_event_that_fails_after_a_reset_has_one_letter_and_the_log_is_true(start, caplog):
    def fail_after_reset():
        caplog.clear()
        tidelog("consumer", "reset", "c", "--after", "0", "--dir", node.dir)
        drain(node, "c", fail, attempts=1)
        assert states(node, "c") == [("a", "failed")]
        return caplog.messages[-1]

    node = start()
    node.bus.publish("c", id="a")
    node.restart()
    drain(node, "c", fail, attempts=1)
    assert fail_after_reset() == "event 'a' failed again, and is already in dead.c"
    retry(node, "c")
    drain(node, "c", lambda event: None)
    assert fail_after_reset() == "event 'a' was set aside in dead.c"
    assert fail_after_reset() == "event 'a' failed again, and is already in dead.c"


def test_event_whose_letter_retention_took_is_set_aside_anew(start):
    node = start()
    node.bus.publish("c", id="a")
    drain(node, "c", fail, attempts=1)
    retry(node, "c")
    node.process.set_channel("dead.c", age="1s")
    wait_for(lambda: not node.data("dead.c"))
    node.process.unset_channel("dead.c")
    node.restart()
    tidelog("consumer", "reset", "c", "--after", "0", "--dir", node.dir)
    drain(node, "c", fail, attempts=1)
    assert states(node, "c") == [("a", "failed")]


def test_batch_that_fails_on_one_event_sets_aside_that_one(shared, channel):
    def handle(events):
        sizes.append(len(events))
        assert all(event.data != 13 for event in events)
        done.extend(event.data for event in events)

    sizes, done = [], []
    shared.fill(channel, 30, subject="s")
    drain(shared, channel, handle, batch=10, attempts=2)
    assert (done, sizes) == ([*range(13), *range(14, 30)], [10, 10, *[1] * 11, 10])
    assert shared.data(f"dead.{channel}") == [13]


def test_event_that_expires_between_tries_is_set_aside_and_not_run_again(shared, channel):
    def handle(event):
        seen.append(event.id)
        wait_for(lambda: event.id == "fresh" or has_expired(event, time.time()))
        assert event.id == "fresh"

    seen = []
    drain(shared, channel, handle)
    shared.bus.publish(channel, id="slow", ttl="3s")
    shared.bus.publish(channel, id="late", ttl=0)
    shared.bus.publish(channel, id="fresh", ttl="1h")
    drain(shared, channel, handle)
    rows = {row["id"]: row for row in dead_list(shared, channel)}
    assert (seen, rows["slow"]["attempts"], rows["late"]["attempts"]) == (["slow", "fresh"], 1, 0)
    assert all(row["error"].startswith("it expired at") for row in rows.values())
    assert "2 dead letters cannot be run again" in only_error(retry(shared, channel, status=1))


def test_retry_takes_expired_letters_off_the_list_and_leaves_them_in_the_channel(shared, channel):
    for id, ttl in (("a", 0), ("b", None), ("c", 0), ("d", 0)):
        shared.bus.publish(channel, id=id, ttl=ttl)
    drain(shared, channel, fail, attempts=1)
    assert "off the list" in only_error(retry(shared, channel, "--id", "c", status=1))
    assert states(shared, channel) == [("a", "expired"), ("b", "failed"), ("d", "expired")]
    retry(shared, channel)
    drain(shared, channel, (seen := []).append)
    assert ([event.id for event in seen], states(shared, channel)) == (["b"], [])
    assert shared.ids(f"dead.{channel}") == [*"abcd"]


def test_letters_of_a_bridge_are_listed_and_said_to_be_beyond_a_retry(shared, channel):
    async def set_aside():
        member = Member.of(NodeDirectory(shared.dir), channel)
        node = BridgeNode(member, mock.MagicMock(), True)
        with closing(node):
            await node.set_aside(Event(b"x", "m"), "in.a", "too large")

    assert "no consumer named" in only_error(retry(shared, channel, status=1))
    asyncio.run(set_aside())
    for _ in ("with no consumer", "with one"):
        assert states(shared, channel) == [("m", "bridge")]
        assert "set aside by a bridge" in only_error(retry(shared, channel, status=1))
        shared.bus.subscribe("in.*", consumer=channel)


def test_remote_pool_keeps_a_ledger_and_needs_to_read_its_letters(start, tmp_path, caplog):
    def grant(*read):
        node.process.add_client("app", key, read=read, write=["dead.x"])
        node.bus.status()  # The peer link reads its roster again before it answers this.

    node, home = start(listen=True), tmp_path / "client"
    key = tidelog("key", "--dir", home).stdout.strip()
    grant("c")
    node.bus.publish("c", id="a")
    with connect(f"tidelog://{node.address}/{node.key}", dir=home) as bus:
        work = partial(bus.work, "c", consumer="x", processes=0, drain=True, attempts=1)
        work(fail)
        retry(node, "app/x")
        work((seen := []).append)
        assert "may not read dead.x" in caplog.text
        assert states(node, "app/x") == [("a", "retrying")]
        grant("c", "dead.x")
        work(seen.append)
    assert (len(seen), dead_list(node, "app/x"), lag(node, "app/x")) == (1, [], 0)


def test_node_refuses_a_ledger_that_is_late_or_too_large_or_from_another_pool(shared, channel):
    def save(holder, ledger, resolved=()):
        ask(directory, SaveLedger(channel, holder, cursor, ledger, RangeSet([*resolved]), []), Done)

    directory, cursor = NodeDirectory(shared.dir), shared.bus.publish(channel).cursor
    shared.bus.subscribe(channel, consumer=channel)
    ask(directory, Hold(channel, "us"), Held)
    save("us", Ledger(serial=2))
    large = [Stretch(n, n, 1, 1, Stage.WAITING) for n in range(50_000)]
    for error, arguments in (
        (ConflictError, ("us", Ledger(serial=1))),
        (ConflictError, ("them", Ledger(serial=3))),
        (TooLargeError, ("us", Ledger(unfinished=large, serial=3))),
        (InvalidCursorError, ("us", Ledger(Cursor(10**9, 1), serial=3))),
        (InvalidCursorError, ("us", Ledger(serial=3), (1, 10**9))),
    ):
        with pytest.raises(error):
            save(*arguments)


def test_longest_job_that_a_pool_can_report_does_not_break_the_list(shared, channel):
    shared.bus.subscribe(channel, consumer=channel)
    job = Running("a", "0", 1, 1, 1e12, True)

    def running():
        ask(NodeDirectory(shared.dir), Hold(channel, "us", running=[job]), Held)
        return listed(shared, channel)["running"]

    assert [own["id"] for own in wait_for(running)] == ["a"]
