"""What no node would send through a pipe: the link hangs up and says why, and holds little."""

import tracemalloc

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from support import noise
from support.link_script import Audited, Closed, LinkScript, Sent, ToBroker
from tidelog.actors.link.pipe.crossings import digest_of
from tidelog.model.batch import Batch
from tidelog.model.compression import Stream, compress
from tidelog.model.cursor import Cursor
from tidelog.model.event import Event
from tidelog.model.grants import Peer
from tidelog.model.limits import KIB, MAX_NUMBER, MIB
from tidelog.model.paging import NO_ITEMS
from tidelog.model.payload import Payload
from tidelog.model.peer_record import Spending, decode_peer_records
from tidelog.model.ranges import Inventory
from tidelog.model.terms import Budget, Terms
from tidelog.transport.messages.envelope import decode, encode
from tidelog.transport.messages.features import FEATURES
from tidelog.transport.messages.internal.link import Feed, Follow, Store
from tidelog.transport.messages.peer import (
    Ask,
    Batches,
    Bye,
    Crossing,
    Greet,
    Notice,
    Opening,
    Start,
)

HUB = Peer("hub", "HUB", None, ("up",), ("down",))
THEIRS = Greet("9.0", 1, ("*",), ("*",), FEATURES, Opening())
NO_NEWS = Feed(0, Inventory(), Inventory())
FIRST = Notice(0, 0, None, 0, start=Start(0, Cursor(0, 0), 1))
GOOD = Batch("down", 1, "hub", 1, 1, Payload.of([Event(1)], "t", "2001-01-01T00:00:00Z").encode())

COMPRESSED, LAST, PART = 16, 8, 4
HIGH, NORMAL = 0, 1


def frame(data, flags=LAST, lane=NORMAL, acknowledged=0):
    return bytes([128 | flags | lane, acknowledged, 0, 0]) + data


def say(body, id=0):
    return frame(encode(id, body))


def push(*batches, **fields):
    return Notice(1, 0, None, 0, push=Batches(msgpack.encode(batches), 0, False, **fields))


def with_hub(greet=THEIRS):
    script = LinkScript(HUB)
    script.open(1, HUB)
    script.receive(1, 0, greet)
    script.from_broker(1, NO_NEWS)
    return script


def play(script, frames, answers=True):
    """If the link `answers`, it is given time to, and so the peer keeps within its credit."""
    effects = []
    for each in frames:
        effects += script.frame(1, each)
        if not script.link.has_pipe(1):
            break
        if answers:
            script.link.mesh.sessions[1].pipe.ping(script.now)
            effects += script.tick()
    return effects


def farewell(effects):
    audited, bye, closed = [own for own in effects if not isinstance(own, ToBroker)][-3:]
    assert isinstance(audited, Audited) and closed == Closed(1)
    assert bye == Sent(1, 0, Bye(audited.message.removeprefix("refused: ")))
    return bye.body.reason


def to_broker(effects, kind):
    return [own for own in effects if isinstance(own, ToBroker) and isinstance(own.body, kind)]


def insisting(data):
    """With a demand for an answer at once."""
    return bytes([data[0] | 64]) + data[1:]


BAD_FRAMES = {
    "acknowledges frames that were never sent": [frame(b"", acknowledged=1)],
    "has no lane": [frame(b"x", lane=3)],
    "in no lane that was agreed on": [frame(b"x", lane=HIGH)],
    "exceeds its credit": [frame(b"x", 0)] * 201,
    "Unknown frame descriptor": [frame(noise(50), COMPRESSED)],
    "holds more than 32,768 bytes": [frame(Stream().compress(bytes(50 * MIB)), COMPRESSED)],
    "too much memory": [frame(compress(noise(10) * MIB), COMPRESSED)],
    "a frame is malformed": [frame(compress(b"x"), COMPRESSED)] * 2,
    "a message is malformed": [frame(b"\xc1")],
    "parts of no page": [frame(b"x", PART)],
}
BAD_MESSAGES = {
    "pages that were not asked for": [Crossing(1, False, b"", 0)] * 9,
    "it is malformed": [push("not a batch")],
    "malformed": [push(runs=b"\x91\x90")],
    "larger than was asked for": [push(*[replace(GOOD, payload=bytes(10 * KIB))] * 14)],
    "a number is out of range": [push(between=[(0, "down", 1, 5, 5)])],
    "number is out of range": [push(replace(GOOD, first=MAX_NUMBER))],
}


@pytest.mark.parametrize("complaint", BAD_FRAMES)
def test_bad_frame_ends_the_connection(complaint):
    assert complaint in farewell(play(with_hub(), BAD_FRAMES[complaint], answers=False))


@pytest.mark.parametrize("complaint", BAD_MESSAGES)
def test_bad_message_ends_the_connection(complaint):
    assert complaint in farewell(play(with_hub(), map(say, BAD_MESSAGES[complaint])))


@pytest.mark.parametrize("body", [FIRST, *(bodies[0] for bodies in BAD_MESSAGES.values())])
def test_message_that_goes_round_the_pipe_ends_the_connection(body):
    assert "outside" in farewell(with_hub().receive(1, 0, body))


def test_message_that_never_ends_is_cut_off_and_its_room_is_free_again():
    script, stream = with_hub(), Stream()
    endless = (insisting(frame(stream.compress(bytes(32 * KIB)), COMPRESSED)) for _ in range(9999))
    assert "larger than the protocol allows" in farewell(play(script, endless))
    script.open(1, HUB)
    script.receive(1, 0, THEIRS)
    assert Closed(1) not in play(script, [insisting(frame(bytes(32 * KIB), 0))] * 1000)


def test_peer_that_asks_and_takes_no_answers_is_hung_up_on():
    asks = (insisting(say(Ask(Inventory(), 0, 1, MIB), id)) for id in range(1, 9999))
    assert "takes no answers" in farewell(play(with_hub(), asks))


@pytest.mark.parametrize(
    ("page", "digest", "complaint"),
    [
        (b"\x90", b"wrong", "its parts do not add up"),
        (b"\x90", None, "malformed"),
        (b"\x96\x21" + b"\xc4\x00" + b"\0\xc2" + b"\x91" * 30_000, None, "malformed"),
        (msgpack.encode(Batches(NO_ITEMS, 0, False, b"junk")), None, "malformed"),
    ],
    ids=["digest", "empty", "deep", "runs"],
)
def test_page_whose_parts_are_bad_is_audited_and_not_stored(page, digest, complaint):
    offer = replace(FIRST, head=1, offered=Inventory.of([GOOD.span]))
    announced = Crossing(1, False, digest or digest_of(page), 0)
    effects = play(with_hub(), [say(offer), say(announced, 1), frame(page, PART | LAST)])
    (audited,) = [own for own in effects if isinstance(own, Audited)]
    assert complaint in audited.message
    assert not any(own.body.batches for own in to_broker(effects, Store))


@pytest.mark.parametrize(
    "bad", [replace(GOOD, channel="up"), replace(GOOD, payload=b"junk"), replace(GOOD, codec=9)]
)
def test_pushed_batch_is_checked_like_any_other(bad):
    for batch, expected in ((GOOD, [GOOD]), (bad, [])):
        script = with_hub()
        effects = play(script, [say(FIRST), say(push(batch))]) + script.tick(1)
        assert [own for e in to_broker(effects, Store) for own in e.body.batches] == expected


def test_pushes_past_their_credit_are_not_kept_while_the_disk_is_slow():
    script, payload = with_hub(), Payload.of([Event(bytes(30_000))], "t", "2001-01-01T00:00:00Z")
    batches = (replace(GOOD, first=n, payload=payload.encode()) for n in range(1, 1000))
    tracemalloc.start()
    try:
        effects = play(script, (insisting(say(push(batch))) for batch in batches))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert Closed(1) not in effects and held < 3 * MIB


def test_flood_of_flushes_keeps_one_request_to_the_broker_open():
    script = with_hub()
    flushes = (insisting(say(replace(FIRST, flush=number))) for number in range(1, 1000))
    waits = [e for e in to_broker(play(script, flushes), Follow) if not e.body.wait]
    assert len(waits) == 1
    (again,) = to_broker(script.from_broker(waits[0].id, NO_NEWS), Follow)
    assert not to_broker(script.from_broker(again.id, NO_NEWS), Follow)


@pytest.mark.parametrize(
    "spending",
    [Spending(1e11), Spending(0.0, ((60.0, 0, MAX_NUMBER),)), Spending(1e11, ((60.0, 0, 1),))],
)
def test_wild_spending_leaves_a_record_and_a_greeting_that_can_be_read(spending):
    opening = Opening(Terms(budgets=(Budget(10**6, 60.0),)), spending)
    script = with_hub(replace(THEIRS, opening=opening))
    (stored,) = to_broker(script.tick(1), Store)
    assert decode_peer_records({"hub": stored.body.controls[0].value})
    (greeting,) = script.open(2, HUB, dialled=True)
    assert decode(encode(0, greeting.body)).body.opening.spending.clock_s


@pytest.mark.parametrize("in_one_feed", [False, True])
def test_event_that_was_named_superseded_and_then_stored_is_offered_and_not_named(in_one_feed):
    def up(start, stop):
        return Inventory.of([("up", 9, start, stop)])

    script = with_hub()
    mesh = script.link.mesh
    lane = mesh.sessions[1].lanes["normal"]
    lane.notice(0, script.now)
    if not in_one_feed:
        mesh._on_feed(Feed(0, superseded=up(1, 3)), 0)
    mesh._on_feed(Feed(1, up(2, 3), superseded=up(1, 3) if in_one_feed else None), 0)
    notice = lane.notice(1, script.now + 10)
    assert (notice.offered, notice.superseded.spans) == (up(2, 3), up(1, 2))
