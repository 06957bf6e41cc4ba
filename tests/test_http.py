import gzip
import json
from datetime import datetime

import pytest
from cloudevents.core.bindings import http as binding
from cloudevents.core.v1.event import CloudEvent

from support import only_error, tidelog, wait_for
from support.nodes import link
from support.services import STREAM, next_block, next_event, samples, serving
from tidelog.client import Event
from tidelog.transport.directory.keys import KeyPair, format_key

JSON = {"Content-Type": "application/json"}
BATCH = {"Content-Type": "application/cloudevents-batch+json"}
BINARY = {"ce-specversion": "1.0", "ce-id": "1", "ce-source": "s", "ce-type": "t"}
NOWHERE = f"{10**15 + 1}-{0:016}"
GUARDED = (
    *("/channels", "/consumers/n", "/metrics", "/healthz"),
    *("/console.json", "/console-events.json", "/console-event.json"),
)


@pytest.fixture(scope="module")
def web(shared):
    with serving(shared) as service:
        yield service


@pytest.mark.parametrize("mode", [binding.to_binary_event, binding.to_structured_event])
def test_what_the_official_package_sends_is_stored_once(shared, web, channel, mode):
    attributes = {"id": "1", "source": "shop", "type": "t", "subject": 'é "%', "trace": "a b"}
    message = mode(CloudEvent(attributes | {"datacontenttype": "application/json"}, {"n": 1}))
    replies = [web.post(f"/channels/{channel}", message.body, message.headers) for _ in "12"]
    (event,) = shared.bus.read(channel)
    assert replies == [
        (201, {"id": "1", "cursor": event.cursor, "duplicate": False}),
        (200, {"id": "1", "cursor": event.cursor, "duplicate": True}),
    ]
    assert (event.source, event.type, event.subject) == ("shop", "t", 'é "%')
    assert (event.data, event.extensions) == ({"n": 1}, {"trace": "a b"})


def test_batch_is_stored_whole_or_not_at_all(shared, web, channel):
    events = [
        {"specversion": "1.0", "id": id, "source": "s", "type": "t", "data": id} for id in "ab"
    ]
    broken = json.dumps([*events, events[0] | {"time": "noon"}])
    assert web.post(f"/channels/{channel}", broken, BATCH)[0] == 400
    status, receipts = web.post(f"/channels/{channel}", json.dumps(events), BATCH)
    assert (status, [receipt["id"] for receipt in receipts]) == (201, ["a", "b"])
    assert shared.data(channel) == ["a", "b"]


def test_plain_bodies(shared, web, channel):
    path = f"/channels/{channel}"
    web.post(f"{path}?type=t&subject=s&id=1&expect=0", '{"price":\n1.10}', JSON)
    web.post(path, "[1]", {"Content-Type": "application/x-www-form-urlencoded"})
    web.post(path, "12", {"Content-Type": "text/plain"})
    web.post(path, b"\xff", {"Content-Type": "image/png"})
    assert shared.data(channel) == [{"price": 1.1}, [1], "12", b"\xff"]
    with web.open("GET", f"{path}?type=t&subject=s") as reply:
        assert b'"data":{"price": 1.10}' in reply.read()


@pytest.mark.parametrize(
    ("kind", "body", "data", "kept"),
    [
        ("application/json", b"1", 1, False),
        ("application/geo+json", b"1", 1, True),
        ("text/csv", b"a,b", "a,b", True),
        ("text/plain; charset=UTF-8", "é".encode(), "é", False),
        ('text/plain; charset="utf-16le"', b"a\0", b"a\0", True),
        (None, b'"\xff"', b'"\xff"', False),
    ],
)
def test_body_keeps_what_is_needed_to_read_it(shared, web, channel, kind, body, data, kept):
    assert web.post(f"/channels/{channel}", body, kind and {"Content-Type": kind})[0] == 201
    (event,) = shared.bus.read(channel)
    assert (event.data, event.datacontenttype) == (data, kind if kept else None)


def test_quoted_header_is_unquoted(shared, web, channel):
    web.post(f"/channels/{channel}", "1", BINARY | {"ce-subject": r'"a \"b\" %25"'})
    assert [event.subject for event in shared.bus.read(channel)] == ['a "b" %']


def test_wrong_method_is_told_the_right_ones(web):
    with web.open("PUT", "/channels/c") as reply:
        assert reply.status == 405
        assert set(reply.headers["Allow"].split(", ")) == {"GET", "HEAD", "POST"}


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status", "code"),
    [
        ("POST", "/channels/c", "{oops", JSON, 400, "invalid_event"),
        ("POST", "/channels/c", "[" * 100_000, JSON, 400, "invalid_event"),
        ("POST", "/channels/_c", "1", JSON, 400, "invalid_event"),
        ("POST", "/channels/c", "1", {"ce-id": "1"}, 400, "invalid_event"),
        ("POST", "/channels/c", "1", BINARY | {"ce-datacontenttype": "a/b"}, 400, "invalid_event"),
        ("POST", "/channels/c", b'"\xff"', JSON, 400, "invalid_event"),
        ("POST", "/channels/c", "1", {"Content-Encoding": "gzip"}, 415, "unsupported"),
        ("POST", "/channels/_c", "[]", BATCH, 400, "invalid_event"),
        ("POST", "/channels/c", "{}", BATCH, 400, "invalid_event"),
        ("POST", "/channels/c?subjcet=x", "1", JSON, 400, "invalid_config"),
        ("POST", "/channels/c", "x" * (2**20 + 1), {}, 413, "too_large"),
        ("POST", "/channels/c", "", {"Content-Length": str(10**9)}, 413, "too_large"),
        ("POST", f"/channels/c?expect={NOWHERE}", "1", JSON, 400, "invalid_cursor"),
        (
            "POST",
            "/channels/c",
            "",
            {"Content-Type": "application/cloudevents+x"},
            415,
            "unsupported",
        ),
        ("GET", "/channels/c?after=soon", None, {}, 400, "invalid_cursor"),
        ("GET", "/channels/c?limit=-1", None, {}, 400, "invalid_config"),
        ("GET", "/channels/c?until=soon", None, {}, 400, "invalid_config"),
        ("GET", "/channels/c?latest=maybe", None, {}, 400, "invalid_config"),
        ("GET", "/channels/c?latest&last=1", None, {}, 400, "invalid_config"),
        ("GET", "/channels/c?latest&until=1h", None, {}, 400, "invalid_config"),
        ("GET", "/channels/c?consumer=a/b", None, {}, 400, "invalid_config"),
        ("GET", "/channels/c?ext.a=1", None, {}, 400, "invalid_config"),
        ("GET", "/channels/c,", None, {}, 400, "invalid_event"),
        ("GET", "/channels/c?after=soon", None, STREAM, 400, "invalid_cursor"),
        ("GET", f"/channels/c?after={NOWHERE}", None, STREAM, 400, "invalid_cursor"),
        ("POST", "/channels/c,d", "1", JSON, 400, "invalid_event"),
        ("POST", "/channels/c?ttl=long", "1", JSON, 400, "invalid_config"),
        ("POST", "/channels/c?ext.Big=1", "1", JSON, 400, "invalid_event"),
        ("POST", "/channels/c?ext.=1", "1", JSON, 400, "invalid_event"),
        ("POST", "/channels/c?ext.type=t", "1", JSON, 400, "invalid_event"),
        ("POST", "/channels/c?ext.origin=x", "1", JSON, 400, "invalid_event"),
        ("POST", "/channels/c?ext.a=1", "1", BINARY, 400, "invalid_event"),
        ("POST", "/consumers/n", "", JSON, 400, "invalid_config"),
        ("POST", "/consumers/n", '{"cursor": 1}', JSON, 400, "invalid_config"),
        ("POST", "/consumers/n", b'{"cursor": "\xff"}', JSON, 400, "invalid_config"),
        ("POST", "/consumers/n", '{"cursor": "soon"}', JSON, 400, "invalid_cursor"),
        ("POST", "/consumers/n", f'{{"cursor": "{NOWHERE}"}}', JSON, 400, "invalid_cursor"),
        ("POST", "/consumers/n", '{"cursor": "0"}', JSON, 400, "invalid_cursor"),
        ("POST", "/consumers/n", " " * 20_000, JSON, 413, "too_large"),
        ("GET", "/consumers/n", None, {}, 405, "unsupported"),
        ("GET", "/channels?name=c", None, {}, 400, "invalid_config"),
        ("POST", "/channels", "1", JSON, 405, "unsupported"),
        ("POST", "/channels/", "1", JSON, 404, "unsupported"),
        ("GET", "/console-event.json", None, {}, 400, "invalid_cursor"),
        ("GET", "/nowhere", None, {}, 404, "unsupported"),
        ("POST", "/channels/c", "1", {"Origin": "https://other.example"}, 403, "forbidden"),
        ("POST", "/channels/c", "1", {"Origin": "null"}, 403, "forbidden"),
        ("POST", "/channels/c", "1", {"Origin": "http://127.0.0.1:1"}, 403, "forbidden"),
        ("GET", "/channels/c", None, {"Host": "localhost.other.example"}, 403, "forbidden"),
        ("GET", "/console.json", None, {"Sec-Fetch-Site": "cross-site"}, 403, "forbidden"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusal_has_a_fitting_status_and_the_code(
    shared, web, method, path, body, headers, status, code
):
    got, error = web.request(method, path, body, headers)
    assert (got, error["code"], shared.data("c")) == (status, code, [])


def test_pages_follow_each_other(shared, web, channel):
    shared.bus.publish_many(channel, [Event(n, type=f"t{n % 3}") for n in range(9)])
    pages, after = [], "0"
    for _ in range(3):
        _, page = web.get(f"/channels/{channel}?type=t0&type=t1&limit=3&after={after}")
        pages.append(([event["data"] for event in page["events"]], page["truncated"]))
        after = page["cursor"]
    assert pages == [([0, 1, 3], True), ([4, 6, 7], False), ([], False)]
    assert [e["data"] for e in web.get(f"/channels/{channel}?last=2")[1]["events"]] == [7, 8]
    assert web.post(f"/channels/{channel}?expect=0", "1")[0] == 409


def test_channels_are_listed_as_the_command_lists_them(shared, web, channel):
    shared.set_channel(channel, age="1h", until_consumer="late")
    shared.fill(channel, 3)
    status, rows = web.get("/channels")
    (row,) = (row for row in rows if row["name"] == channel)
    assert (status, row) == (200, shared.channel(channel))
    assert (row["events"], row["waiting"], row["policy"]["age"]) == (3, 3, 3600)


def test_large_report_is_compressed_for_those_who_ask(shared, web, channel):
    shared.bus.publish_many(channel, [Event("x" * 300, subject="s" * 200)] * 50)
    path = f"/console-events.json?channel={channel}"
    with web.open("GET", path, None, {"Accept-Encoding": "br, gzip"}) as reply:
        assert reply.headers["Content-Encoding"] == "gzip"
        unpacked = json.loads(gzip.decompress(reply.read()))
    assert web.get(path, {"Accept-Encoding": "gzip;q=0"}) == (200, unpacked)


def test_stream_that_broke_before_its_first_event_resumes_without_a_gap(shared, web, channel):
    shared.bus.publish(channel, "before")
    with web.open("GET", f"/channels/{channel}?last=0", None, STREAM) as stream:
        resuming = STREAM | {"Last-Event-ID": next_block(stream)["id"]}
    missed = shared.bus.publish(channel, "meanwhile")
    with web.open("GET", f"/channels/{channel}?last=0", None, resuming) as stream:
        assert next_event(stream) == (missed.cursor, "meanwhile")


def test_server_sent_events_follow_and_resume(shared, web, channel):
    first = shared.bus.publish(channel, "one\n\ndata: forged")
    with web.open("GET", f"/channels/{channel}", None, STREAM) as stream:
        assert next_event(stream) == (first.cursor, "one\n\ndata: forged")
        second = shared.bus.publish(channel, 2)
        assert next_event(stream) == (second.cursor, 2)
    resuming = STREAM | {"Last-Event-ID": first.cursor}
    with web.open("GET", f"/channels/{channel}?after=0", None, resuming) as stream:
        assert next_event(stream) == (second.cursor, 2)


@pytest.mark.soak
def test_health_and_metrics_tell_the_truth_also_when_the_node_is_down(start):
    node, peer = start(faults=True, write_timeout="1s"), start("b", listen=True)
    link(node, peer)
    receipts = node.fill("c", 7)
    node.bus.subscribe("c", consumer="slow")
    node.wait_until_replaced("reader", node.kill_actor("reader"))
    node.bus.sync()
    with serving(node) as web:
        node.faults.set("before-sync.seg")
        status, error = web.post("/channels/c", "1")
        assert (status, error["code"], error["retryable"]) == (503, "journal_write_timeout", True)
        node.faults.clear()
        wait_for(lambda: web.get("/healthz") == (200, {"healthy": True, "problems": []}))
        expected = {
            ("tidelog_up",): 1,
            ("tidelog_events_published_total",): 7,
            ("tidelog_write_timeouts_total",): 1,
            ("tidelog_actor_restarts_total", "reader"): 1,
            ("tidelog_peer_behind", "b"): 0,
            ("tidelog_consumer_lag", "slow"): 7,
        }
        wait_for(lambda: expected.items() <= samples(web).items())
        assert (
            samples(web)["tidelog_sync_seconds_count",]
            > 0
            < samples(web)["tidelog_disk_free_bytes",]
        )

        tidelog("trim", "--before", "0s", "--dir", node.dir)
        status, error = web.get(f"/channels/c?after={receipts[0].cursor}")
        assert (status, error["oldest_available_cursor"]) == (410, receipts[-1].cursor)

        node.kill()
        assert (web.get("/healthz")[0], samples(web)) == (503, {("tidelog_up",): 0})


def test_metrics_keep_when_a_peer_was_last_seen_and_its_bytes_once_it_is_gone(start):
    hub, edge = start("hub", listen=True), start("edge")
    link(edge, hub)
    hub.process.add_peer("unseen", format_key(KeyPair.generate().public))
    wait_for(lambda: len(hub.bus.status()["peers"]) == 2 and hub.peer("edge")["last_seen"])
    edge.kill()
    peer = wait_for(lambda: not (own := hub.peer("edge"))["connected"] and own)
    with serving(hub) as web:
        found = samples(web)
    seen = "tidelog_peer_last_seen_timestamp_seconds"
    assert found[seen, "edge"] == datetime.fromisoformat(peer["last_seen"]).timestamp()
    assert (seen, "unseen") not in found
    for name in ("bytes_sent", "bytes_received"):
        assert found[f"tidelog_peer_{name}_total", "edge"] == peer[name] > 0


def test_other_addresses_need_a_token_and_then_every_request_does(shared, tmp_path, channel):
    refused = tidelog("http", "--listen", "0.0.0.0:0", "--dir", shared.dir, status=1)
    assert "--token-file" in only_error(refused)
    (tmp_path / "token").write_text("\n")
    tidelog("http", "--token-file", tmp_path / "token", "--dir", shared.dir, status=1)
    (tmp_path / "token").write_text("sesame\n")
    with serving(shared, "--token-file", tmp_path / "token") as web:
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer é"}):
            assert web.post(f"/channels/{channel}", "1", headers)[0] == 401
            for path in (f"/channels/{channel}", *GUARDED):
                assert web.get(path, headers)[0] == 401
        allowed = {"Authorization": "Bearer sesame", "Host": "hub.example"}
        assert web.post(f"/channels/{channel}", "2", allowed)[0] == 201
    assert shared.data(channel) == [2]
