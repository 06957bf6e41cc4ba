"""Requests and replies, and events that expire."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Thread

import pytest

from support import json_lines, tidelog, wait_for
from support.nodes import link
from tidelog.client import (
    Event,
    InvalidEventError,
    NodeUnavailableError,
    NoReplyError,
    connect,
    connect_async,
)
from tidelog.model.expiry import has_expired


@dataclass
class Answer:
    square: int


@pytest.fixture
def pair(start):
    asker, agent = start("asker", listen=True), start("agent")
    link(agent, asker)
    agent.bus.sync()
    return asker, agent


def test_each_of_many_requests_across_two_nodes_gets_its_own_reply(pair):
    asker, agent = pair
    bus = connect(agent.dir)

    def answer(event):
        bus.reply(event, {"square": event.data**2})

    async def ask():
        async with connect_async(asker.dir, 60) as own:
            asked = (own.request("ask", n, timeout=120, model=Answer) for n in range(100))
            return await asyncio.gather(*asked)

    pool = Thread(target=bus.work, args=("ask", answer), kwargs={"consumer": "a", "processes": 2})
    pool.start()
    try:
        replies = asyncio.run(ask())
        wait_for(lambda: agent.bus.consumers()[0]["lag"] == 0)
    finally:
        bus.close()
        pool.join()
    assert [reply.data for reply in replies] == [Answer(n**2) for n in range(100)]
    assert {(reply.type, reply.origin) for reply in replies} == {("reply", "agent")}
    assert (agent.count("ask"), agent.count("dead.a")) == (200, 0)


def test_request_to_a_node_that_is_away_gets_no_reply_and_is_not_run_later(pair):
    asker, agent = pair
    agent.kill()
    with pytest.raises(NoReplyError):
        asker.bus.request("ask", "late", timeout=0.3)
    asker.bus.publish("ask", "lasting")
    agent.start().bus.sync()
    ran = []
    agent.bus.work("ask", lambda own: ran.append(own.data), consumer="a", processes=0, drain=True)
    assert (ran, agent.data("dead.a")) == (["lasting"], ["late"])


def test_request_outlasts_a_restart_of_its_node(start):
    node, replies = start(), []
    asking = Thread(target=lambda: replies.append(node.bus.request("ask", timeout=60).data))
    asking.start()
    (request,) = wait_for(lambda: list(node.bus.read("ask")))
    node.restart().bus.reply(request, "here")
    asking.join()
    assert replies == ["here"]


def test_reply_is_tied_to_its_request_and_is_not_answered(shared, channel):
    bus = shared.bus
    with pytest.raises(NoReplyError):
        bus.request(channel, id="q", subject="s", timeout=0)
    (request,) = bus.read(channel)
    bus.reply(request, 1, type="approved")
    reply = bus.request(channel, id="q", subject="s")
    ties = {"correlationid": request.extensions["correlationid"], "inreplyto": "q"}
    assert (reply.data, reply.type, reply.subject, reply.extensions) == (1, "approved", "s", ties)
    for event, cause in (reply, "itself a reply"), (Event(), "that was read"):
        with pytest.raises(InvalidEventError, match=cause):
            bus.reply(event, 2)


def test_ttl_sets_expirytime_however_the_event_is_published(shared, channel):
    bus, before = shared.bus, time.time()
    bus.publish(channel, Event(), ttl="10m")
    bus.publish_many(channel, [Event(extensions={"a": 1})], ttl=600)
    with bus.publisher(channel) as out:
        out.send(ttl="10m")
    assert json_lines(tidelog("publish", channel, "--ttl", "10m", "--dir", shared.dir).stdout)
    events, after = list(bus.read(channel)), time.time()
    verdicts = [(has_expired(own, before + 599), has_expired(own, after + 601)) for own in events]
    assert verdicts == [(False, True)] * 4
    assert not has_expired(Event(extensions={"expirytime": "soon"}), after)


def test_repeated_request_does_not_get_the_reply_to_another_senders_with_its_id(start):
    node = start()
    node.bus.publish("ask", "before a restart")
    bus = node.restart().bus  # The first request is then the first event of an epoch.
    for id in "first", "later":
        for source in "ours", "theirs":
            with pytest.raises(NoReplyError):
                bus.request("ask", Event(id=id, source=source), timeout=0)
        ours, theirs = bus.read("ask", last=2)
        bus.reply(theirs, "for them")
        bus.reply(ours, Event("for us"))
        reply = bus.request("ask", Event(id=id, source="ours"))
        assert (reply.data, reply.type) == ("for us", "reply")


@pytest.mark.parametrize("trouble", ["killed", "frozen"])
def test_request_ends_at_its_own_timeout_and_not_the_clients(start, trouble):
    node = start()
    with connect(node.dir, "1h") as patient, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(patient.request, "ask", timeout=2)
        wait_for(lambda: asking.done() or node.bus.status()["waits"])
        node.kill() if trouble == "killed" else os.kill(node.pid("broker"), signal.SIGSTOP)
        try:
            assert isinstance(asking.exception(60), NoReplyError)
        finally:
            patient.close()
            if node.process:
                node.kill()


def test_request_with_no_node_is_rejected_at_its_own_timeout(start):
    node = start()
    node.kill()
    with connect(node.dir, "1h") as patient, pytest.raises(NodeUnavailableError):
        patient.request("ask", timeout=0.2)


def test_request_waits_on_when_other_events_are_dropped_before_it_has_read_them(start):
    node = start()

    async def ask():
        async with connect_async(node.dir, 60) as bus:
            asking = asyncio.create_task(bus.request("ask", timeout=120))
            while not (await bus.status())["waits"]:
                await asyncio.sleep(0.01)
            (request,) = node.bus.read("ask")  # From here on the loop is busy, and it lags.
            node.bus.publish("ask", "ends its poll")
            node.bus.publish("ask", "dropped unread")
            node.set_channel("ask", age="1ms")
            wait_for(lambda: not node.count("ask"))
            node.set_channel("ask", age="1d")
            node.bus.reply(request, "here")
            return await asking

    assert asyncio.run(ask()).data == "here"
