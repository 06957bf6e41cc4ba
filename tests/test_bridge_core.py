"""The bridges' decisions, without a server."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidelog.client import Event, InvalidConfigError
from tidelog.tools.bridge import mqtt, nats, run
from tidelog.tools.bridge.outbox import Outbox
from tidelog.tools.bridge.routes import Routes
from tidelog.tools.bridge.servers import parse_servers

LEVELS = st.lists(st.sampled_from(["a", "b", "$c"]), min_size=1, max_size=4)
FILTERS = st.tuples(st.lists(st.sampled_from(["a", "b", "$c", None]), max_size=3), st.booleans())


@pytest.mark.parametrize("syntax", [mqtt.SYNTAX, nats.SYNTAX], ids=["mqtt", "nats"])
@given(shapes=st.lists(FILTERS, min_size=1, max_size=4), topics=st.lists(LEVELS, min_size=10))
def test_wanted_topic_matches_exactly_one_subscription(syntax, shapes, topics):
    def filter(levels, is_open):
        rest = [syntax.rest] * (is_open or not levels)
        return syntax.separator.join([level or syntax.one for level in levels] + rest)

    routes = Routes.parse(syntax, [f"{filter(*own)}=c" for own in shapes], [])
    for topic in map(syntax.separator.join, topics):
        found = sum(syntax.match(own, topic) is not None for own in routes.subscriptions())
        assert found == 1 if routes.channels_for(topic) else found <= 1


@pytest.mark.parametrize(
    ("route", "topic", "channels"),
    [
        ("site/+/alarm=alarms.{1}", "site/7/alarm", ["alarms.7"]),
        ("site/+/alarm=alarms.{1}", "site/7/alarm/x", []),
        ("+/+={2}.{1}", "a/b", ["b.a"]),
        ("site/#=in.{1}", "site/a/b", ["in.a.b"]),
        ("site/#=in.{1}", "site", ["in._"]),
        ("site/+=in.{1}", "site/*{1}é", ["in.__1__"]),
        ("a=b/+=c", "a=b/x", ["c"]),
        ("#=all", "$SYS/x", []),
    ],
)
def test_topic_fills_in_its_channel(route, topic, channels):
    assert Routes.parse(mqtt.SYNTAX, [route], []).channels_for(topic) == channels


def test_position_passes_nothing_unaccepted_and_after_a_failure_one_goes_at_a_time():
    outbox = Outbox("0")
    routes = ["x"], [], ["x", "y"], ["x"]
    outbox.add([(Event(n, cursor=str(n)), own) for n, own in enumerate(routes, 1)], "9")
    first, second, third, fourth = outbox.due(10)
    outbox.settle([first, third], has_failed=True)
    assert (outbox.position, outbox.due(10)) == ("2", [second])
    outbox.settle([second], has_failed=False)
    assert (outbox.position, outbox.due(10)) == ("3", [fourth])
    outbox.settle([fourth], has_failed=False)
    assert (outbox.position, outbox.due(10)) == ("9", [])


@pytest.mark.parametrize("counted", [None, 7])
def test_slow_count_does_not_hide_that_the_bridge_is_level(monkeypatch, counted):
    monkeypatch.setattr(run, "_REST_AFTER_COUNTING", 1e12)
    monkeypatch.setattr(run, "_REPORT_S", 0.001)
    outbound = SimpleNamespace(is_level=False)

    async def lag():
        outbound.is_level = True
        return counted

    async def main():
        status = SimpleNamespace(status=SimpleNamespace(connected=True))
        bridge = SimpleNamespace(_node=SimpleNamespace(lag=lag), _reporter=status, _unsent=None)
        counting = asyncio.create_task(run._Bridge._count(bridge, outbound))
        async with asyncio.timeout(30):
            while bridge._unsent != 0:
                await asyncio.sleep(0.001)
        counting.cancel()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("text", "servers"),
    [
        ("hq", [("nats://hq:4222", None)]),
        ("nats://a:1, tls://u:p/w#1@[::1]", [("nats://a:1", None), ("tls://[::1]:4222", "p/w#1")]),
        ("u:a,b@c@a,b:2", [("nats://a:4222", "a,b@c"), ("nats://b:2", "a,b@c")]),
    ],
)
def test_servers_are_read_whatever_the_password_holds(text, servers):
    found = parse_servers(text, {"nats": 4222, "tls": 4222})
    assert [(str(own), own.password) for own in found] == servers


@pytest.mark.parametrize("text", ["", "http://u:secret@a", "u:secret@a:x", "u:secret", "a:99999"])
def test_bad_url_is_refused_and_not_repeated(text):
    with pytest.raises(InvalidConfigError) as refusal:
        parse_servers(text, {"nats": 4222})
    assert "secret" not in str(refusal.value)
