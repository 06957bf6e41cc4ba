"""Format 2 is frozen. What is in format2/ was written by release 0.2.0, and never changes, except
that wire.json gains a line for each new message.

node/ is a hub. It has a floor, a thinned pack with a repaired gap, the index, the state log with
drops, and a tail with a peer's run, holes and a fenced write. It has policies, stamps, an import,
two peers' records, a client, an invitation, a consumer, a pool's ledger, the catalog and a bridge's
session. events.jsonl is what it reads as, and fields.json what each stored field means.

stick/ is a parcel from its peer `site`, whose events carried.json lists, and token.txt is its
invitation. wire.json has each message, and pages.json what messages and frames carry as bytes.
No key here is a secret: each is made from one byte, 32 times over.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import get_args
from unittest import mock

import pytest
from msgspec import msgpack

from support import json_lines, tidelog, wait_for
from support.carrying import carry, waiting
from support.nodes import link
from support.stored_fields import as_far_as, stored_fields
from support.wire_samples import COVER, SAMPLES
from tidelog.actors.link.pages import decode_page
from tidelog.actors.link.pipe.crossings import digest_of
from tidelog.actors.link.pipe.meter import Meter
from tidelog.actors.link.pipe.pipe import Pipe, is_frame
from tidelog.client import CursorExpiredError, connect
from tidelog.journal.clock import Uptime
from tidelog.model.batch import Run
from tidelog.model.cloudevents import to_json
from tidelog.model.paging import decode_slices
from tidelog.model.run import OpenRun
from tidelog.tools.bridge.member import Member
from tidelog.tools.bridge.mqtt_session import Session
from tidelog.tools.common.access import ask
from tidelog.transport.directory.keys import KeyPair, format_key
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.directory.tokens import Token
from tidelog.transport.messages.client import Stored, Welcome
from tidelog.transport.messages.envelope import Body, decode, encode
from tidelog.transport.messages.internal import InternalMessage
from tidelog.transport.sockets.fragments import Joiner

FROZEN = Path(__file__).with_name("format2")
PRINTED = (FROZEN / "events.jsonl").read_text()
EVENTS = json_lines(PRINTED)
WIRE = json.loads((FROZEN / "wire.json").read_text())
PAGES = json.loads((FROZEN / "pages.json").read_text())
KEYS = {
    name: KeyPair.of(bytes([byte]) * 32)
    for byte, name in enumerate(("edge", "hub", "site", "app", "invitation"), 1)
}


def give_key(path, name):
    path.mkdir(exist_ok=True)
    (path / "node.key").touch(0o600)
    (path / "node.key").write_text(
        f"{format_key(KEYS[name].public)}\n{format_key(KEYS[name].secret)}\n"
    )
    return path


@pytest.fixture
def thaw(start, tmp_path):
    def thaw(leave_out=(), **settings):
        shutil.copytree(FROZEN / "node", tmp_path / "hub", ignore=lambda *_: leave_out)
        tidelog("verify", "--dir", give_key(tmp_path / "hub", "hub"))
        return start("hub", write_timeout="60s", **settings)

    return thaw


def holes(node):
    return sorted(
        (h["channel"], h["origin_name"], h["first"], h["last"]) for h in node.bus.status()["holes"]
    )


def listed(node, *command):
    return json.loads(tidelog(*command, "--json", "--dir", node.dir).stdout)


# The directory


def test_every_stored_field_means_what_it_did():
    recorded = json.loads((FROZEN / "fields.json").read_text())
    assert as_far_as(recorded, stored_fields(FROZEN / "node")) == recorded


@pytest.mark.parametrize("leave_out", [(), ("index",)], ids=["whole", "without the index"])
def test_directory_has_every_event(thaw, leave_out):
    hub = thaw(leave_out)

    assert tidelog("read", "*", "--dir", hub.dir).stdout == PRINTED
    for field in "channel", "type", "subject":
        for value in {event[field] for event in EVENTS if field in event}:
            assert hub.ids(**{field: value}) == [e["id"] for e in EVENTS if e.get(field) == value]
    assert hub.ids(type="order.*") == [e["id"] for e in EVENTS if e["type"].startswith("order.")]
    assert holes(hub) == [("images", "edge", 1, 1), ("images", "edge", 1, 3)]
    rates = {subject: event.data["rate"] for subject, event in hub.bus.latest("config").items()}
    assert rates == {"pump-1": 2, "pump-2": 5, "pump-3": 6}
    assert hub.data("notes") == ["later", "earlier"]
    assert hub.bus.latest("notes")["door"].data == "later"
    with pytest.raises(CursorExpiredError):
        hub.data("logs", after=EVENTS[0]["cursor"])


def test_directory_has_its_state_and_settings(thaw):
    hub = thaw()

    rows = {row["name"]: row for row in listed(hub, "channel", "list")}
    assert {name: row["waiting_for"] for name, row in rows.items() if row["waiting"]} == {
        "alarms": {"peer site": 1},
        "orders": {"consumer billing": 4},
    }
    assert (rows["logs"]["policy"]["size"], rows["logs"]["policy"]["priority"]) == (300, "low")
    assert rows["config"]["policy"]["latest"] and rows["orders"]["policy"]["age"] == 36500 * 86400
    assert [(c["name"], c["lag"]) for c in hub.bus.consumers()] == [("billing", 4), ("mailer", 0)]
    assert [(d["id"], d["state"]) for d in listed(hub, "dead", "list", "mailer")] == [
        ("o-2", "retrying")
    ]
    assert [(t["type"], t["owner"]) for t in listed(hub, "catalog", "list")] == [
        ("order.placed", "shop")
    ]
    edge = wait_for(lambda: hub.peer("edge")["last_seen"] and hub.peer("edge"))
    assert (edge["untaken"], edge["node_name"]) == (1, "edge") and edge["bytes_received"] > 5000
    assert [record["events"] for record in hub.audit("repaired")] == [1]
    session = Session(Member.of(NodeDirectory(hub.dir), "sensors"), mock.Mock())
    assert session.resume(is_present=True) == ["site/+/alarm"]


def test_directory_goes_on_through_packing_and_a_crash(thaw):
    hub = thaw(segment_age="1s")
    assert hub.bus.publish("orders", id="o-1", source="shop").duplicate
    head = hub.bus.status()["head"]
    hub.bus.publish("config", {"rate": 7}, subject="pump-4")

    wait_for(lambda: hub.segment_numbers()[-1] > 6)
    hub.wait_until_packed()
    hub.restart()
    assert hub.data(after=head) == [{"rate": 7}]
    assert tidelog("read", "*", "--dir", hub.dir).stdout.startswith(PRINTED)


def test_directory_serves_a_new_peer_and_its_client(thaw, start, tmp_path):
    hub, new = thaw(listen=True), start("new")
    link(new, hub)
    new.bus.sync()

    for channel in {event["channel"] for event in EVENTS}:
        assert sorted(new.ids(channel)) == sorted(
            e["id"] for e in EVENTS if e["channel"] == channel
        )
    assert new.bus.latest("notes")["door"].data == "later"
    url = f"tidelog://{hub.address}/{hub.key}"
    with connect(url, dir=give_key(tmp_path / "app", "app")) as app:
        assert [event.data for event in app.read("orders")] == [{"total": 3}]


# What travels by hand


def test_token_joins_the_node_that_made_it(thaw, tmp_path):
    token = Token.parse((FROZEN / "token.txt").read_text())
    assert token == Token("hub.example:7400", KEYS["hub"].public, KEYS["invitation"])

    hub = thaw(listen=True)
    here = replace(token, address=hub.address).format()
    joined = tidelog("join", here, "--name", "gw7", "--timeout", "60s", "--dir", tmp_path / "gw7")
    assert "it sends readings.gw7, and receives commands.gw7" in joined.stderr
    assert [(own["used"], own["uses"]) for own in listed(hub, "invite", "list")] == [(2, 3)]


def test_parcel_opens_whole_and_its_receipt_counts(thaw, stick):
    hub = thaw()
    assert waiting(hub, "alarms") == 1

    carry(hub, shutil.copytree(FROZEN / "stick", stick, dirs_exist_ok=True))

    carried = json.loads((FROZEN / "carried.json").read_text())
    assert {channel: hub.ids(channel) for channel in carried} == carried
    assert hub.data("site.*") == ["flood", *range(40), "line 2"]
    assert ("site.logs", "site", 1, 2) in holes(hub)
    wait_for(lambda: waiting(hub, "alarms") == 0)


def test_recorded_cover_means_what_it_did_both_ways():
    cover = bytes.fromhex(PAGES["cover"])
    assert msgpack.decode(cover, type=type(COVER)) == COVER
    recorded = msgpack.decode(cover)
    assert as_read_by_0_2(recorded, msgpack.decode(msgpack.encode(COVER))) == recorded


# The wire


def test_every_message_that_leaves_a_node_has_a_sample():
    sampled = {type(sample) for sample in SAMPLES.values()}
    assert set(get_args(Body)) - set(get_args(InternalMessage)) - sampled == set()
    unrecorded = {name: encode(1, own).hex() for name, own in SAMPLES.items() if name not in WIRE}
    assert not unrecorded, f"add these to wire.json: {json.dumps(unrecorded)}"


@pytest.mark.parametrize("name", WIRE)
def test_recorded_message_means_what_it_did_both_ways(name):
    frame = bytes.fromhex(WIRE[name])
    envelope = decode(frame)
    assert (envelope.id, envelope.body) == (1, SAMPLES[name])

    recorded = msgpack.decode(frame)
    assert as_read_by_0_2(recorded, msgpack.decode(encode(1, SAMPLES[name]))) == recorded


def as_read_by_0_2(recorded, sent):
    """It ignores the fields that it does not know."""
    if isinstance(recorded, list) and isinstance(sent, list):
        return list(map(as_read_by_0_2, recorded, sent))
    if isinstance(recorded, dict) and isinstance(sent, dict):
        return {key: as_read_by_0_2(recorded[key], sent[key]) for key in recorded if key in sent}
    return sent


@pytest.mark.parametrize("name", ["slices", "tables"])
def test_recorded_page_of_events_opens_whole(name):
    joiner = Joiner()
    *unfinished, message = (joiner.add(bytes.fromhex(fragment)) for fragment in PAGES[name])
    assert not any(unfinished)

    parts = decode_slices(decode(message).body.slices)
    events = [json.loads(to_json(event)) for part in parts for event in part.events(parse=True)]
    assert events == [own for own in EVENTS if own["channel"] in ("orders", "readings", "wind")]
    assert any(part.is_table for part in parts) == (name == "tables")


def test_recorded_publish_is_stored_whole(start):
    node, publish = start(), decode(bytes.fromhex(PAGES["publish"])).body
    publish.since = ask(NodeDirectory(node.dir), SAMPLES["Hello"], Welcome).head
    ask(NodeDirectory(node.dir), publish, Stored)

    assert [
        (e.id, e.source, e.type, e.subject, e.datacontenttype, e.extensions, e.data)
        for e in node.bus.read("orders")
    ] == [
        ("o-1", "shop", "order.placed", "alice", None, {"k": 1}, {"total": 12}),
        ("token-1", "a", "event", None, "image/png", {}, b"\0"),
    ]


def test_recorded_frames_join_into_their_messages_and_page():
    pipe, joined = Pipe(Meter(Uptime.of_this_machine()), 3.0, False, 0.0), {}
    for frame in map(bytes.fromhex, PAGES["frames"]):
        assert is_frame(frame)
        if piece := pipe.receive(frame, 0.0):
            wholes = joined.setdefault((piece.priority, piece.is_part), [b""])
            wholes[-1] += piece.data
            wholes += [b""] * piece.is_last
    messages = {
        lane: [decode(own).body for own in joined[lane, False][:-1]]
        for lane in ("high", "normal", "low")
    }

    assert messages["high"] == [SAMPLES["Notice"], SAMPLES["Ask"]]
    assert messages["normal"] == [SAMPLES["NewCondition"]]
    (crossing,), (page, rest) = messages["low"], joined["low", True]
    assert (crossing.digest, rest) == (digest_of(page), b"")
    (run,) = msgpack.decode(decode_page(page).runs, type=list[Run])
    numbers = [(entry.batch.channel, entry.batch.first) for entry in OpenRun(run).entries()]
    assert numbers == [*(("wind", n) for n in range(1, 41)), ("images", 2)]
