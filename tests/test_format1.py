"""Format 1 is frozen. What is in format1/ was written by the first release, and never changes.

The directory has several segments, a floor, a repaired gap, a peer's events, holes, a consumer and
the catalog. It has no key of its own, and the peer's is derived from 32 bytes of 0x01.
"""

import json
import shutil
from pathlib import Path

import pytest

from support import tidelog
from tidelog.model.batch import Batch
from tidelog.model.cursor import Cursor
from tidelog.model.filter import Filter
from tidelog.model.paging import decode_batches, decode_slices
from tidelog.model.ranges import Inventory, RangeSet
from tidelog.model.steps import finish
from tidelog.model.validation import check_batch, check_payload
from tidelog.transport.messages.client import Failure, Hello, Locate, Located, Poll, Stored, Welcome
from tidelog.transport.messages.consumers import Commit, Hold, OpenConsumer
from tidelog.transport.messages.envelope import decode
from tidelog.transport.messages.peer import Ask, Bye, Greet, Notice

FROZEN = Path(__file__).with_name("format1")


@pytest.mark.parametrize("leave_out", [(), ("index",)], ids=["whole", "without indexes"])
def test_directory_opens_whole(start, tmp_path, leave_out):
    here = "--dir", shutil.copytree(FROZEN / "node", tmp_path / "hub", ignore=lambda *_: leave_out)
    tidelog("verify", *here)
    tidelog("key", "--new", *here)
    node = start("hub")

    assert tidelog("read", "*", *here).stdout == (FROZEN / "events.jsonl").read_text()
    status = node.bus.status()
    counts = {channel["name"]: channel["events"] for channel in status["channels"]}
    assert counts == {"old": 0, "orders": 4, "padding": 8, "readings": 5}
    assert {(h["channel"], h["events"]) for h in status["holes"]} == {
        ("padding", 1),
        ("readings", 3),
    }
    assert node.peer("edge")["last_seen"]
    assert [(c["name"], c["lag"]) for c in node.bus.consumers()] == [("billing", 3)]
    (listed,) = json.loads(tidelog("catalog", "list", "--json", *here).stdout)
    assert (listed["type"], listed["owner"], listed["version"]) == ("order.placed", "shop", "2")
    assert node.data(subject="probe-4") == [0, 1, 2, 3, 4]
    assert node.bus.publish("orders", id="o-1", source="shop").duplicate

    head = status["head"]
    node.bus.publish("orders", "new")
    assert node.restart().data(after=head) == ["new"]


WIRE = {
    name: decode(bytes.fromhex(frame)).body
    for name, frame in json.loads((FROZEN / "wire.json").read_text()).items()
}
CURSOR = "1000000000000005-0000000000000007"
FILTER = Filter("orders.*", ("order.*",), "alice")
SOME = Inventory({"orders": {7: RangeSet([1, 3, 5, 9])}})
PLAIN = {
    "hello": Hello("0.1.0"),
    "welcome": Welcome("0.1.0", Cursor(5, 7)),
    "stored": Stored(Cursor(6, 7), Cursor(6, 7), {1: Cursor(2, 7)}),
    "failure": Failure("cursor_expired", "gone", CURSOR),
    "locate": Locate(FILTER, last=10),
    "located": Located(CURSOR, 5, 1),
    "poll": Poll(FILTER, CURSOR, 100, 1.5),
    "open": OpenConsumer("billing", FILTER, CURSOR, 0),
    "commit": Commit("billing", CURSOR),
    "hold": Hold("billing", "pool"),
    "greet": Greet("0.1.0", 9, ("orders",), ("*",)),
    "notice": Notice(5, 4, 3, 2, SOME, SOME, 1, 1),
    "ask": Ask(SOME, 4, 5, 65536),
    "bye": Bye("it is stopping"),
}


@pytest.mark.parametrize("name", PLAIN)
def test_recorded_message_means_what_it_did(name):
    assert WIRE[name] == PLAIN[name]


def test_recorded_events_open_whole():
    publish, (batch,) = WIRE["publish"], decode_batches(WIRE["batches"].batches)
    assert finish(check_payload(publish.payload, publish.count, 1000)).ids(2) == ["o-1", "token-1"]
    assert batch == Batch("orders", 7, "edge", 1, 2, publish.payload)
    finish(check_batch(batch))
    (part,) = decode_slices(WIRE["events"].slices)
    assert [(e.data, e.subject, e.extensions, e.cursor[:16]) for e in part.events(parse=True)] == [
        ({"total": 12}, "alice", {"k": 1}, CURSOR[:16]),
        (b"\0", None, {}, "1000000000000006"),
    ]
