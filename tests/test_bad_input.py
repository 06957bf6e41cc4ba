"""Malformed bytes get a clear refusal, and end no actor."""

import random
from contextlib import closing, suppress

import msgspec
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulation.disk import SimulatedDisk
from support import wait_for
from support.nodes import group_members
from tidelog.client import Event, TidelogError
from tidelog.journal.record import BadRecordError, encode_group, frame, read_records, recover_salt
from tidelog.model.batch import Control
from tidelog.model.cloudevents import to_json
from tidelog.model.columns import select
from tidelog.model.data import split_array
from tidelog.model.id_digests import fingerprints
from tidelog.model.paging import Slice
from tidelog.model.payload import Payload
from tidelog.model.steps import finish
from tidelog.model.validation import check_payload
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.messages.client import Failure, Publish, Welcome
from tidelog.transport.messages.envelope import UnreadableError, decode, encode
from tidelog.transport.sockets.connection import Connection
from tidelog.transport.sockets.targets import Local

pack = msgspec.msgpack.encode
atoms = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.binary()
atoms |= st.integers(0, 3) | st.sampled_from(["", "*", "0", "c", "writer"]) | st.text()
values = st.recursive(
    atoms, lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(0, 3), inner)
)
PAYLOAD = Payload.of(
    [Event({"a": [1, "é"]}, "id", extensions={"k": 1}), Event(b"\0", subject="s")],
    "token",
    "2001-01-01T00:00:00Z",
).encode()


def mutations(data):
    def apply(edits):
        changed = bytearray(data)
        for at, replacement in edits:
            changed[at : at + 1] = replacement
        return bytes(changed)

    edit = st.tuples(st.integers(0, len(data) - 1), st.binary(max_size=2))
    return st.lists(edit, min_size=1, max_size=3).map(apply)


def file_of(data):
    file = SimulatedDisk(None).open("f", "create")
    file.write(0, data)
    return file


BODIES = [Control("table", str(n), b"value") for n in range(3)]


@settings(max_examples=500)
@given(mutations(encode_group(BODIES, 1, 77, 0)) | st.binary())
def test_record_decoder_yields_only_what_was_written(data):
    read = []
    with suppress(BadRecordError):
        read.extend(record.body for record in read_records(file_of(data), 77, 0, len(data)))
    assert read == BODIES[: len(read)]


@given(values.map(pack) | st.binary(min_size=1), st.integers(0, 2**32 - 1))
def test_checksummed_record_is_understood_or_unsupported(body, salt):
    file = file_of(frame(body, 3, 1, salt, 0))
    assert recover_salt(file, 0) == salt
    try:
        (record,) = read_records(file, salt, 0, file.size())
    except TidelogError as error:
        assert error.code == "unsupported"
    else:
        assert record.end == file.size()


messages = st.tuples(st.integers(0, 75), st.lists(values, max_size=6)).map(
    lambda parts: pack([1, 1, [parts[0], *parts[1]]])
)


@settings(max_examples=500)
@given(messages | st.binary() | mutations(encode(1, Publish("c", 2, PAYLOAD, None))))
def test_wire_decoder_gives_a_message_or_one_kind_of_error(data):
    try:
        envelope = decode(data)
    except UnreadableError as error:
        assert error.code == "unsupported"
    else:
        assert type(decode(encode(envelope.id, envelope.body)).body) is type(envelope.body)


@pytest.mark.soak
@settings(max_examples=1500)
@given(mutations(PAYLOAD))
def test_payload_that_is_accepted_can_be_read_by_everyone(data):
    try:
        payload = finish(check_payload(data, 2, 1000))
    except TidelogError as error:
        assert error.code == "invalid_event"
        return
    finish(fingerprints("c", "a", payload))
    for encoded in (data, finish(select(payload, split_array(payload.data), [1]))):
        for parse in (True, False):
            assert all(map(to_json, Slice("c", "a", 1, 1, encoded).events(parse)))


@pytest.mark.parametrize("text", ["1e999", "9" * 5000, '"\\u0000"', "[ 1,\r\n2 ]"])
def test_unusual_json_does_not_block_a_reader(shared, channel, text):
    shared.bus.publish_many(channel[:60], [Event(msgspec.Raw(text)), Event("next")])
    assert shared.data(channel[:60])[-1] == "next"


def raw_publish(data, count=1):
    payload = Payload("token", data, ("t",), ("2001-01-01T00:00:00Z",))
    return encode(1, Publish("c", count, payload.encode(), None))


def test_malformed_oversized_and_nested_messages_are_refused_and_no_actor_dies(start):
    node = start()
    refusals = {
        b"": "unsupported",
        b"\x91" * 1_000_000: "unsupported",
        b"\x93\x01\x01\x93\x02\xa11" + b"\x91" * 1_000_000: "unsupported",
        b"\xdd\xff\xff\xff\xff": "unsupported",
        pack([2, 1, [2, "9.0"]]): "unsupported",
        pack([1, 1, [999]]): "unsupported",
        raw_publish(b"[" * 500_000 + b"]" * 500_000): "invalid_event",
        raw_publish(b'["\xff"]'): "invalid_event",
        raw_publish(b"[1,2]"): "invalid_event",
        raw_publish(b"[]", 0): "invalid_event",
        raw_publish(b"[1]", 10**9): "too_large",
        raw_publish(bytes(20 << 20)): "too_large",
    }
    with closing(Connection(Local(NodeDirectory(node.dir))).dial()) as connection:
        for message, code in refusals.items():
            connection.send(message)
            reply = wait_for(connection.receive).body
            assert isinstance(reply, Failure) and reply.code == code
        noise = random.Random(1)
        for _ in range(500):
            connection.socket.send_multipart([noise.randbytes(20)] * noise.randint(1, 3))
        connection.send(pack([1, 7, [2, "9.0", "a new optional field"]]))
        while (reply := wait_for(connection.receive)).id != 7:
            pass
        assert isinstance(reply.body, Welcome)

    node.bus.publish("c", 1)
    assert node.data() == [1]
    assert not any(actor["restarts"] for actor in node.bus.status()["actors"].values())


@pytest.mark.soak
def test_subscriber_that_stops_reading_costs_nothing_and_then_gets_everything(start):
    node = start(write_timeout="60s")
    stopped, live = node.bus.subscribe("c"), node.bus.subscribe("c", type="ping")
    batch, sizes = [*[Event(bytes(100_000))] * 20, Event(b"", type="ping")], []
    for number in range(500):
        ping = node.bus.publish_many("c", batch)[-1]
        assert [event.id for event in live.poll(timeout=0).events] == [ping.id]
        if number in (100, 499):
            members = map(psutil.Process, group_members(node.process.pid))
            sizes.append(sum(process.memory_info().rss for process in members))
    assert sizes[1] - sizes[0] < 40_000_000  # 800 MB were published between the two.
    received = 0
    while events := stopped.poll(timeout=0).events:
        received += sum(len(event.data) for event in events)
    assert received == 10**9
    node.stop()
    for file in (*node.segments(), *node.packs()):
        file.unlink()
