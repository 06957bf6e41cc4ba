"""A peer's run is checked and journalled whole, and nothing can tell that from its entries."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from msgspec import Raw, msgpack
from msgspec.structs import replace

from support import tidelog, wait_for
from support.journals import filling, flip
from support.nodes import link
from tidelog.actors.broker.dedup import IdWindow
from tidelog.actors.broker.draft import Draft
from tidelog.client import ConflictError, Event
from tidelog.journal.disk import LocalDisk
from tidelog.journal.record import Record
from tidelog.journal.scan import scan
from tidelog.journal.tail.segment import Segment
from tidelog.model.batch import Batch, Entry, PeerRun
from tidelog.model.compression import compress
from tidelog.model.errors import TidelogError
from tidelog.model.limits import MAX_NUMBER
from tidelog.model.payload import Payload
from tidelog.model.peer_run import check_whole
from tidelog.model.run import BadRunError, OpenRun
from tidelog.model.run_maker import RunMaker
from tidelog.model.stamps import stamped
from tidelog.model.state import JournalState
from tidelog.model.steps import finish
from tidelog.model.validation import check_batch

COUNT = 30
TIME = "2001-01-01T00:00:00Z"


def any_event(random, n):
    return Event(
        random.choice(({"n": n}, b"\0", None)),
        type=random.choice(("a", "b")),
        subject=random.choice((None, "x", "y")),
        extensions=random.choice(({}, {"k": n})),
    )


def any_table(random, extras=None):
    maker, following, channels = RunMaker(), {}, random.choice(("c", "cde"))
    for n in range(COUNT):
        key = random.choice(channels), random.choice((7, 7, 7, 8)) if channels[1:] else 7
        first = following[key] = following.get(key, 0) + random.choice((1,) * 50 + (5,))
        payload = Payload.of([any_event(random, n)], f"{n:024x}", TIME).encode()
        stamp = stamped(100 + n - random.choice((0,) * 50 + (9,)))
        batch = Batch(*key, f"n{key[1]}", first, 1, payload, extras=stamp | (extras or {}))
        assert not maker.add(Entry(100 + n, n // 9, n, batch, left_out={1: n}, publisher="key"))
    (run,) = maker.flush()
    return run


def any_large_batch(random, *last):
    events = [*(any_event(random, n) for n in range(300)), *last]
    payload = Payload.of(events, "t", TIME).encode()
    batch = Batch("c", 7, "n", 5, len(events), payload, extras=stamped(9))
    (run,) = RunMaker().add(Entry(100, 1, 2, batch, hidden=(3,), left_out={1: 2}, publisher="key"))
    return run


@pytest.mark.parametrize("last", [Event(id="given"), Event(type=""), Event(bytes(2 << 20))])
def test_large_batch_with_an_id_or_a_fault_or_too_much_in_it_goes_the_long_way(last):
    assert check_whole(OpenRun(any_large_batch(Random(0), last))) is None


def test_table_with_extras_of_a_later_release_goes_the_long_way():
    assert check_whole(OpenRun(any_table(Random(0), {"signature": b"1"}))) is None


@pytest.mark.parametrize("any_run", [any_table, any_large_batch])
@pytest.mark.parametrize("seed", range(10))
def test_journalled_run_is_what_storing_each_batch_would_have_made(seed, any_run):
    opened = OpenRun(any_run(Random(seed)))
    whole, singly = (Draft(JournalState(), IdWindow(1), 99, "me", 1234) for _ in range(2))
    finish(whole.backfill_run(check_whole(opened)))
    for entry in opened.entries():
        singly.backfill(entry.batch)

    (stored,) = whole.changes
    is_late = any(entry.is_late for entry in singly.changes)  # A run says it of all, or of none.
    expected = [replace(entry, is_late=is_late) for entry in singly.changes]
    assert (OpenRun(stored.run).entries(), whole.head) == (expected, singly.head)
    for asked in ((channel, subject) for channel in "cde" for subject in (None, "x", "y", "z")):
        assert whole.last_seq(*asked) == singly.last_seq(*asked)
    for draft in (whole, singly):
        for change in draft.changes:
            draft.state.apply(change)
    assert whole.state == singly.state


@pytest.mark.parametrize("length", [253, 254, 65_533, 65_534])
def test_payloads_are_weighed_exactly_wherever_a_header_grows(length):
    opened = OpenRun(any_table(Random(0)))
    data = b'[%b"%b"]' % (b"0," * (COUNT - 1), b"x" * (length - 2))
    subjects = tuple("s" * 9 * n or None for n in range(COUNT))
    opened.table = replace(opened.table, data=data, subject=subjects)
    sizes = [len(entry.batch.payload) for entry in opened.entries()]
    for offsets in (range(COUNT), range(1, COUNT, 2), [COUNT - 1]):
        assert opened.payload_bytes(offsets) == sum(sizes[at] for at in offsets)


def test_table_that_is_held_in_part_is_stored_as_the_entries_that_are_not():
    opened = OpenRun(any_table(Random(0)))
    batches = [entry.batch for entry in opened.entries()]
    draft = Draft(JournalState(), IdWindow(1), 99, "me", 0)
    draft.state.held.add(*batches[3].span)
    draft.backfill(batches[0])
    for _ in range(2):
        finish(draft.backfill_run(check_whole(opened)))
    assert [entry.batch for entry in draft.changes] == batches[:3] + batches[4:]


BAD_IN_TABLE = {
    "channel": ("", "_c", "a b", "c" * 201),
    "type": ("", "t" * 5000),
    "subject": ("",),
    "origin_name": ("", "n" * 201),
    "token": ("", "t" * 5000),
    "position": (1,),
    "time": ("yesterday", "2001-02-30T00:00:00Z", f"{TIME} {TIME}", "2001-01-01T24:00:00Z"),
    "id": ("given",),
    "source": ("",),
    "extensions": tuple(Raw(msgpack.encode(bad)) for bad in ({"BAD": 1}, {"k": []}, 3)),
}
BAD_IN_BATCHES = {"skipped": (-1, -(2**40), MAX_NUMBER - 1, 2**63), "shape": (1, 256)}


def with_one(column, value, at):
    values = list(column * COUNT)[:COUNT]
    values[at] = value
    return tuple(values)


def spoiled(opened, at):
    table, batches = opened.table, opened.batches
    for name, values in BAD_IN_TABLE.items():
        for value in values:
            yield replace(table, **{name: with_one(getattr(table, name), value, at)}), batches
    for name, values in BAD_IN_BATCHES.items():
        for value in values:
            yield table, replace(batches, **{name: with_one(getattr(batches, name), value, at)})
    for item in (b"[" * 300 + b"]" * 300, b'"\xff"', b"{", b"1,2"):
        yield replace(table, data=b"[%b%b]" % (b"0," * (COUNT - 1), item)), batches
    yield table, replace(batches, extras={at: {"e": bytes(70_000)}})
    yield table, replace(batches, count=(2, *[1] * (COUNT - 2)))


@pytest.mark.parametrize("seed", range(10))
def test_table_passes_whole_only_if_each_of_its_batches_would(seed):
    run, refused = any_table(random := Random(seed)), 0
    for table, batches in spoiled(OpenRun(run), random.randrange(COUNT)):
        events, rest = (compress(msgpack.encode(part)) for part in (table, batches))
        try:
            checked = check_whole(OpenRun(replace(run, events=events, batches=rest)))
        except (BadRunError, ValueError):
            checked = None
        if checked is None:
            refused += 1
            continue
        entries = OpenRun(replace(checked.run, seq=1, arrived=(1, 1))).entries()
        try:
            for entry in entries:
                finish(check_batch(entry.batch))
        except TidelogError as error:
            pytest.fail(f"a table with a bad batch passed: {error}")
        assert len({entry.batch.span for entry in entries}) == COUNT
    assert refused >= 30


# Real nodes

EVENTS, ALL = 2500, 2800
"""Single events, and those with a large batch after them."""


@pytest.fixture
def source(start, tmp_path):
    with filling(tmp_path / "a") as journal:
        for n in range(EVENTS):
            journal.add("cd"[n % 2], Event(n, type=f"t{n % 3}", subject=f"s{n % 100}"))
        journal.add("e", *[Event(n, subject=f"s{n % 100}") for n in range(EVENTS, ALL)])
    return start("a", listen=True)


def runs_in_tail(node):
    with Segment(LocalDisk(node.dir), node.segment_numbers()[-1]) as segment:
        found = scan(segment.file, segment.salt, segment.first_group(), segment.file.size())
        return [r for r in found if isinstance(r, Record) and isinstance(r.body, PeerRun)]


def everything(node):
    selections = [{}, {"type": "t1"}, {"type": "t*", "subject": "s7"}, {"last": 5}, {"last": 1200}]
    return [
        [(event.id, event.origin, event.data) for event in node.bus.read(channel, **selection)]
        for channel in "*de"
        for selection in selections
    ]


@pytest.mark.parametrize("cache_size", [0, "32MiB"])
def test_runs_read_like_entries_from_the_window_the_tail_and_packs(start, source, cache_size):
    b = start("b", cache_size=cache_size)
    b.bus.subscribe("d", type="t1", consumer="lagging")
    with ThreadPoolExecutor() as pool:
        waiting = b.bus.subscribe("c", subject="s98")
        polled = pool.submit(waiting.poll, timeout=30)
        wait_for(lambda: b.bus.status()["waits"])
        link(b, source)
        assert polled.result().events[0].data == 98
    b.bus.sync()
    expected = everything(source)

    assert everything(b) == expected
    assert b.data("*", since="1h") == list(range(ALL))
    assert b.bus.consumers()[0]["lag"] == len(source.data("d", type="t1"))
    cursors = [event.cursor for event in b.bus.read("*")]
    assert b.data("*", after=cursors[1234]) == list(range(1235, ALL))
    with pytest.raises(ConflictError):
        b.bus.publish("c", subject="s98", expect=cursors[2398])

    b.kill()
    assert sum(record.body.run.count for record in runs_in_tail(b)) > ALL // 2
    assert everything(b.start()) == expected
    b.restart(segment_size="1KiB").wait_until_packed()
    assert everything(b) == expected
    assert [event.cursor for event in b.bus.read("*")] == cursors
    b.bus.publish("c", subject="s98", expect=cursors[2498])


def test_runs_are_relayed_to_both_releases_and_read_by_old_clients(start, source, release1):
    b, c, old = start("b", listen=True), start("c"), start("old", release=release1)
    link(b, source)
    b.bus.sync()
    link(c, b, receive="d")
    link(old, b)
    b.bus.sync()
    assert (c.data(), old.data()) == (list(range(1, EVENTS, 2)), list(range(ALL)))
    printed = release1.tidelog("read", "*", "--data", "--dir", b.dir).stdout
    assert list(map(int, printed.split())) == list(range(ALL))


@pytest.mark.soak
def test_runs_are_verified_backed_up_and_repaired(start, source, tmp_path):
    b = start("b")
    link(b, source)
    b.bus.sync()
    tidelog("backup", tmp_path / "copy", "--dir", b.dir)
    b.stop()
    verified = tidelog("verify", "--dir", b.dir)
    assert f"{ALL:,} events" in verified.stdout + verified.stderr
    copy = start("copy")
    assert copy.data() == list(range(ALL))
    copy.stop()

    hurt = runs_in_tail(b)[1]
    flip(b.segments()[-1], hurt.end - 100)
    tidelog("repair", "--dir", b.dir)
    source.stop()
    assert len(b.start().data()) == ALL - hurt.body.run.count
    source.start()
    b.bus.sync()
    assert sorted(b.data()) == list(range(ALL))
