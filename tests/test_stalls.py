"""P2 and P3: a publish is answered in time whatever the disk does, and rejected means never."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import wait_for
from support.nodes import link
from tidelog.client import JournalWriteTimeoutError, WriterQueueFullError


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

    assert 0.7 <= time_out(a) < 2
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
