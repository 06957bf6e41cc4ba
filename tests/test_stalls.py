"""P2 and P3: a publish is answered in time whatever the disk does, and rejected means never."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from support import wait_for
from support.nodes import link, steady_load, stored, wait_for_progress
from tidelog.client import (
    JournalWriteFailedError,
    JournalWriteTimeoutError,
    OutcomeUnknownError,
    WriterQueueFullError,
    connect,
)

GRACE_S = 0.3
"""What P2 allows beyond `write_timeout`."""


def time_out(node, point="before-sync.seg"):
    node.faults.set(point)
    began = time.monotonic()
    with pytest.raises(JournalWriteTimeoutError) as caught:
        node.bus.publish("c", "late", id="x")
    assert caught.value.retryable
    return time.monotonic() - began


@pytest.mark.alone
@pytest.mark.parametrize("ending", ["the sync ends late", "every process is killed"])
def test_timed_out_event_never_appears_here_or_on_a_peer(start, ending):
    a, b = start("a", faults=True, write_timeout="1s"), start("b", listen=True)
    link(a, b)
    a.bus.publish("c", "first")
    a.bus.sync()
    live = a.bus.subscribe("c")

    assert 0.7 <= time_out(a) <= 1 + GRACE_S
    if ending == "every process is killed":
        a.kill()
        a.faults.clear()
        a.start()
    else:
        assert wait_for(lambda: a.audit("journal_write_timeout"))
        a.faults.clear()

    a.bus.publish("c", "next")
    a.bus.sync()
    assert a.data() == b.data() == ["first", "next"]
    assert [event.data for event in live.poll().events] == ["next"]
    assert not a.bus.publish("c", "again", id="x").duplicate
    a.restart()
    a.bus.sync()
    assert a.data() == b.data() == ["first", "next", "again"]


def test_full_queue_is_refused_at_once(start):
    node = start(faults=True, queue_size="64KiB", write_timeout="60s")
    node.faults.set("before-sync.seg")
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(node.bus.publish, "c", "x" * 20_000) for _ in range(3)]
        wait_for(lambda: node.bus.status()["queue_bytes"] > 60_000)
        with pytest.raises(WriterQueueFullError):
            node.bus.publish("c", "y" * 20_000)
        assert not any(publish.done() for publish in waiting)
        node.faults.clear()
    assert sorted(node.ids()) == sorted(publish.result().id for publish in waiting)


def test_nothing_is_acknowledged_or_delivered_before_its_sync(start):
    node = start(faults=True, write_timeout="60s")
    live = node.bus.subscribe("c")
    node.faults.set("before-sync.seg")
    with ThreadPoolExecutor(1) as pool:
        publish = pool.submit(node.bus.publish, "c", 1)
        node.faults.wait_until_reached("before-sync.seg")
        assert live.poll(timeout=0.2).events == node.data() == []
        assert not publish.done()
        node.faults.clear()
        assert [event.id for event in live.poll(timeout=20).events] == [publish.result().id]


@pytest.mark.parametrize("victim", ["writer", "broker", "all"])
@pytest.mark.parametrize("point", ["before-write", "before-sync", "after-sync"])
def test_rejected_never_appears_and_acknowledged_always_does(start, point, victim):
    node = start(faults=True, write_timeout="1s")
    node.bus.publish("c", "before")
    time_out(node, f"{point}.seg")

    if victim == "all":
        node.kill()
        node.faults.clear()
        node.start()
    else:
        node.kill_actor(victim)
        node.faults.clear()
    wait_for(lambda: node.bus.status()["healthy"])

    publish_until_stored(node, "after")
    assert node.data() == node.restart().data() == ["before", "after"]


def publish_until_stored(node, data):
    def stored():
        with suppress(JournalWriteTimeoutError, JournalWriteFailedError):
            return node.bus.publish("c", data)

    return wait_for(stored)


@pytest.mark.soak
def test_write_that_cannot_be_fenced_is_outcome_unknown_and_safe_to_publish_again(start):
    node = start(faults=True, write_timeout="500ms")
    with connect(node.dir, timeout=2) as bus:
        node.faults.set("before-write.fence")
        node.faults.set("after-sync.seg")
        with pytest.raises(OutcomeUnknownError) as caught:
            bus.publish("c", "maybe")
    node.kill()
    node.faults.clear()
    node.start(write_timeout="10s")
    (id,) = caught.value.ids
    assert node.bus.publish("c", "maybe", id=id).duplicate
    assert node.data() == ["maybe"]


@pytest.mark.alone
def test_full_throughput_is_back_within_a_second_of_a_three_second_stall(start):
    node = start(faults=True)
    with steady_load(node, publishers=8) as ledgers:
        wait_for_progress(ledgers[0])
        node.faults.set("before-sync.seg")
        time.sleep(3)
        assert "the writer is stalled, waiting for the disk" in node.bus.status()["problems"]
        node.faults.clear()
        cleared = time.monotonic()
        for ledger in ledgers:
            wait_for_progress(ledger, 10)
        assert time.monotonic() - cleared < 1
        marks = [len(ledger) for ledger in ledgers]
        wait_for_progress(ledgers[0])

    for number, (ledger, mark) in enumerate(zip(ledgers, marks)):
        assert {outcome for _, outcome in ledger[:mark]} == {"stored", "journal_write_timeout"}
        assert {outcome for _, outcome in ledger[mark:]} == {"stored"}
        assert node.ids(subject=str(number)) == stored(ledger)
    assert node.bus.status()["actors"]["writer"]["restarts"] == 0


@pytest.mark.parametrize("point", ["before-write", "before-sync"])
def test_write_or_sync_that_fails_once_is_rejected_and_later_ones_survive(start, point):
    node = start(faults=True)
    node.bus.publish("c", "before")
    node.faults.set(f"{point}.seg", "fail-once")
    with pytest.raises(JournalWriteFailedError, match="Input/output error"):
        node.bus.publish("c", "failed")
    node.bus.publish("c", "after")
    assert node.bus.status()["healthy"]
    assert node.data() == node.restart().data() == ["before", "after"]
    assert node.audit("journal_write_failed")


def test_disk_that_keeps_failing_is_named_until_it_works_again(start):
    node = start(faults=True)
    node.faults.set("before-sync.seg", "fail")
    for _ in range(3):
        with pytest.raises(JournalWriteFailedError):
            node.bus.publish("c", "failed")
    assert node.bus.status()["problems"] == ["the journal cannot be written: Input/output error"]
    node.faults.clear()
    publish_until_stored(node, "after")
    assert node.bus.status()["healthy"] and node.data() == ["after"]


@pytest.mark.parametrize("victim", ["broker", "all"])
def test_publish_whose_acknowledgement_is_lost_is_stored_once(start, victim):
    node = start(faults=True, write_timeout="60s")
    node.faults.set("after-sync.seg")
    with ThreadPoolExecutor(1) as pool, connect(node.dir, timeout=60) as bus:
        publish = pool.submit(bus.publish, "c", "once")
        node.faults.wait_until_reached("after-sync.seg")
        if victim == "all":
            node.kill()
            node.faults.clear()
            node.start()
        else:
            node.kill_actor("broker")
            node.faults.clear()
        receipt = publish.result()
    assert not receipt.duplicate
    assert [(e.id, e.cursor) for e in node.bus.read("c")] == [(receipt.id, receipt.cursor)]


@pytest.mark.parametrize("then", [signal.SIGCONT, signal.SIGKILL])
def test_request_that_waited_in_a_socket_is_unknown_and_at_most_once(start, then):
    node = start()
    with connect(node.dir, timeout=0.5) as bus:
        bus.publish("c", "first")
        broker = node.kill_actor("broker", signal.SIGSTOP)
        with pytest.raises(OutcomeUnknownError) as caught:
            bus.publish("c", "waited")
    os.kill(broker, then)
    node.bus.publish("c", "waited", id=caught.value.ids[0])
    assert node.data() == ["first", "waited"]


@pytest.mark.soak
def test_node_does_not_start_on_a_disk_that_fails(start):
    node = start(faults=True)
    node.stop()
    node.faults.set("before-sync.seg", "fail")
    with pytest.raises(JournalWriteFailedError, match="Input/output error"):
        node.start()
