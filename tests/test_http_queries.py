"""`until`, `latest`, `consumer`, `ttl`, `ext.NAME` and several channels, over HTTP."""

import json
import time
from datetime import datetime

import pytest

from support import wait_for
from support.services import STREAM, next_block, next_event, serving
from tidelog.client import Event
from tidelog.model.units import format_time


@pytest.fixture(scope="module")
def web(shared):
    with serving(shared) as service:
        yield service


def page(web, path):
    status, body = web.get(path)
    assert status == 200, body
    return [event["data"] for event in body["events"]], body["cursor"], body["truncated"]


def streamed(web, path, headers=None):
    """The data of a stream that ends, and its last id."""
    with web.open("GET", path, None, STREAM | (headers or {})) as stream:
        blocks = list(iter(lambda: next_block(stream), {}))
    return [json.loads(own["data"])["data"] for own in blocks if "data" in own], blocks[-1]["id"]


def moment():
    """A time after every arrival so far, and before every later one."""
    now = time.time() + 0.005
    wait_for(lambda: time.time() > now + 0.005)
    return format_time(now)


def commit(web, consumer, cursor):
    return web.post(f"/consumers/{consumer}", json.dumps({"cursor": cursor}))


def test_several_channels_are_read_and_followed_in_order(shared, web, channel):
    for number, suffix in enumerate(["a", "other", "b.1", "a"]):
        shared.bus.publish(f"{channel}.{suffix}", number)
    path = f"/channels/{channel}.a,{channel}.b.*"
    assert page(web, path)[0] == [0, 2, 3]
    with web.open("GET", f"{path}?last=0", None, STREAM) as stream:
        for suffix in ("other", "b.2", "a"):
            shared.bus.publish(f"{channel}.{suffix}", suffix)
        assert [next_event(stream)[1] for _ in range(2)] == ["b.2", "a"]


def test_ttl_and_extensions_are_set_from_the_query(shared, web, channel):
    path, before = f"/channels/{channel}?ttl=10m", time.time()
    assert web.post(f"{path}&ext.trace=a%20b&ext.try=1", "1")[0] == 201
    whole = {"specversion": "1.0", "id": "1", "source": "s", "type": "t", "data": "x" * 300_000}
    kind = {"Content-Type": "application/cloudevents+json"}
    assert web.post(path, json.dumps(whole), kind)[0] == 201
    events = list(shared.bus.read(channel))
    for event in events:
        expiry = datetime.fromisoformat(event.extensions.pop("expirytime")).timestamp()
        assert before + 599 < expiry < time.time() + 601
    assert [event.extensions for event in events] == [{"trace": "a b", "try": "1"}, {}]


def test_refused_event_has_no_cursor_in_its_error(web):
    assert [*web.post("/channels/c?ext.Big=1", "1")[1]] == ["code", "message", "retryable"]


def test_until_and_since_split_a_channel_by_arrival(shared, web, channel):
    shared.fill(channel, 3, time="2999-01-01T00:00:00Z")
    split, path = moment(), f"/channels/{channel}"
    shared.bus.publish(channel, "later", time="1999-01-01T00:00:00Z")
    first, cursor, truncated = page(web, f"{path}?until={split}&limit=2")
    assert (first, truncated) == ([0, 1], True)
    rest, cursor, truncated = page(web, f"{path}?until={split}&after={cursor}")
    assert (rest, truncated) == ([2], False)
    assert page(web, f"{path}?until={split}&after={cursor}&timeout=60") == ([], cursor, False)
    assert page(web, f"{path}?since={split}")[0] == ["later"]
    assert page(web, f"{path}?until=1d")[0] == []
    assert page(web, f"{path}?until=2999-01-01")[0] == [0, 1, 2, "later"]


def test_stream_ends_at_until_and_a_browser_is_told_not_to_come_back(shared, web, channel):
    first, _ = shared.fill(channel, 2)
    path = f"/channels/{channel}?until={moment()}"
    shared.bus.publish(channel, "later")
    data, last_id = streamed(web, path)
    assert data == [0, 1]
    assert streamed(web, path, {"Last-Event-ID": first.cursor})[0] == [1]
    assert web.get(path, STREAM | {"Last-Event-ID": last_id}) == (204, "")


def test_stream_follows_while_its_until_is_to_come_and_then_ends_by_itself(shared, web, channel):
    with web.open("GET", f"/channels/{channel}?until=2999-01-01", None, STREAM) as stream:
        for number in range(2):
            shared.bus.publish(channel, number)
            assert next_event(stream)[1] == number
    end = time.time() + 0.5
    assert streamed(web, f"/channels/{channel}?until={format_time(end)}")[0] == [0, 1]
    assert time.time() > end - 0.001


def test_latest_gives_each_subjects_last_event_and_then_follows(shared, web, channel):
    events = [Event(n, subject=subject) for n, subject in enumerate(["a", "b", "a", None, "c"])]
    shared.bus.publish_many(channel, events)
    path = f"/channels/{channel}?latest"
    assert page(web, f"{path}=false")[0] == [0, 1, 2, 3, 4]
    assert page(web, f"{path}=1&subject=a")[0] == [2]
    first, cursor, truncated = page(web, f"{path}=true&limit=2")
    assert (first, truncated, page(web, f"{path}&after={cursor}")[0]) == ([1, 2], True, [4])
    with web.open("GET", path, None, STREAM) as stream:
        assert [next_event(stream)[1] for _ in range(3)] == [1, 2, 4]
        shared.bus.publish_many(channel, [Event("old", subject="b"), Event("new", subject="b")])
        assert next_event(stream)[1] == "new"


def test_stream_resumes_among_events_that_a_policy_has_dropped(start):
    node = start()
    first = node.bus.publish("state", "kept", subject="a")
    node.bus.publish("logs", "dropped", subject="b")
    node.bus.publish("state", "also kept", subject="c")
    node.set_channel("logs", age="1ms")
    wait_for(lambda: not node.count("logs"))
    with serving(node) as web:
        data, last_id = streamed(web, "/channels/*?limit=1")
        resumed, _ = streamed(web, "/channels/*?limit=1", {"Last-Event-ID": last_id})
        assert data + resumed == ["kept", "also kept"]
        assert web.get(f"/channels/*?after={first.cursor}")[0] == 410
        assert page(web, f"/channels/*?latest&after={first.cursor}")[0] == ["also kept"]


def test_consumer_goes_on_from_its_commit(shared, web, channel):
    receipts = shared.fill(channel, 5)
    path = f"/channels/{channel}?consumer={channel}&limit=2"
    data, cursor, _ = page(web, path)
    assert data == page(web, path)[0] == [0, 1]
    assert page(web, f"{path}&after={cursor}")[0] == [2, 3]
    assert commit(web, channel, cursor) == commit(web, channel, receipts[0].cursor) == (204, "")
    for start in ("", "&after=0", "&last=0", f"&after={receipts[0].cursor}"):
        assert page(web, path + start)[0] == [2, 3]
    assert streamed(web, path)[0] == [2, 3]
    assert streamed(web, path, {"Last-Event-ID": receipts[2].cursor})[0] == [3, 4]
    in_python = shared.bus.subscribe(channel, consumer=channel).poll()
    assert [event.data for event in in_python.events] == [2, 3, 4]


def test_new_consumer_starts_where_it_is_told_and_keeps_its_filter(shared, web, channel):
    old = shared.bus.publish(channel, "old")
    status, error = commit(web, channel, old.cursor)
    assert (status, error["code"]) == (404, "subscription_not_found")
    path = f"/channels/{channel}?consumer={channel}&last=0"
    assert page(web, path)[0] == []
    shared.bus.publish(channel, "new")
    assert page(web, path)[0] == ["new"]
    assert [web.get(f"{path}&type=t", headers)[0] for headers in ({}, STREAM)] == [409, 409]


@pytest.mark.soak
def test_stream_that_opens_while_the_node_is_down_waits_and_then_resumes(start):
    node = start()
    first, second = node.fill("c", 2)
    with serving(node) as web:
        node.kill()
        with web.open("GET", "/channels/c", None, STREAM | {"Last-Event-ID": first.cursor}) as own:
            assert (own.status, own.headers.get_content_type()) == (200, "text/event-stream")
            assert next_block(own) == {"": "waiting for the node", "id": first.cursor}
            node.start()
            assert next_event(own) == (second.cursor, 1)


def test_node_of_release_1_is_not_asked_for_what_it_lacks(start, release1):
    node = start(release=release1)
    receipt = node.bus.publish("c", 1)
    with serving(node) as web:
        for path in ("/channels/c,d", "/channels/c?latest"):
            assert web.get(path)[1]["code"] == "unsupported"
        assert page(web, f"/channels/c?consumer=n&until={moment()}")[0] == [1]
        assert commit(web, "n", receipt.cursor)[0] == 204
