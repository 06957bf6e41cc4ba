"""Runs give back what went in, and believe nothing that they are given."""

import tracemalloc
from contextlib import contextmanager, suppress
from itertools import chain, pairwise
from random import Random

import pytest
from msgspec import Raw, msgpack
from msgspec.structs import replace

from simulation.disk import SimulatedDisk
from tidelog.journal.disk import publish
from tidelog.journal.history.pack import PackWriter
from tidelog.journal.history.packing import UnpackableError, pack
from tidelog.model.batch import PLAIN, Batch, Entry
from tidelog.model.columns import select
from tidelog.model.compression import compress, decompress
from tidelog.model.data import split_array
from tidelog.model.event import Event
from tidelog.model.files import FileName, Header, Sealed
from tidelog.model.filter import Filter
from tidelog.model.id_digests import fingerprints, make_digest
from tidelog.model.limits import KIB, MAX_MESSAGE_BYTES, MIB
from tidelog.model.paging import Slice
from tidelog.model.payload import Payload
from tidelog.model.run import BadRunError, OpenRun
from tidelog.model.run_maker import RunMaker
from tidelog.model.steps import finish
from tidelog.model.table import MAX_TABLE_BYTES, MAX_TABLE_EVENTS, Table

TIME = "2001-01-01T00:00:00Z"
ATTRIBUTES = {
    "data": (
        None,
        0,
        -1.5,
        "é\n",
        [[], {}],
        {"a": [1, "],["]},
        Raw(b'{ "a" : 1e999 }'),
        b"",
        b"\0",
    ),
    "type": ("note", "order.paid", "order.placed"),
    "subject": (None, "alice", "ß"),
    "time": (None, "1999-12-31T23:59:59.5+01:00"),
    "id": (None, "1", "two"),
    "source": (None, "urn:a", "urn:b"),
    "datacontenttype": (None, "text/plain"),
    "extensions": ({}, {"n": 1}, {"n": True}, {"n": 1.0, "trace": "t"}),
}


def any_payload(random, count, variety):
    """Each attribute is the usual one, another that the batch shares, or each event's own."""
    choices = {
        name: random.choice(([random.choice(values)], values))
        if random.random() < variety
        else values[:1]
        for name, values in ATTRIBUTES.items()
    }
    events = [
        Event(**{name: random.choice(values) for name, values in choices.items()})
        for _ in range(count)
    ]
    return Payload.of(events, f"{random.getrandbits(96):024x}", TIME)


def any_entries(random, count, odd=False):
    """Only if they may be `odd` are there any that do not belong in a table."""
    variety, sizes = random.choice((0, 0.1, 0.7)), random.choice(((1,), (1, 1, 2, 5), (3,), (40,)))
    seq, epoch, arrival_ms, entries, following = random.choice((1, 2**40)), 1, 10**12, [], {}

    def sometimes(chance=0.2):
        return random.random() < chance * variety

    for _ in range(count):
        size = 300 if odd and sometimes(0.03) else random.choice(sizes)
        payload = any_payload(random, size, variety)
        encoded, left_out = payload.encode(), {}
        if size > 1 and sometimes():
            kept = sorted(random.sample(range(size), random.randrange(1, size)))
            encoded = finish(select(payload, split_array(payload.data), kept))
            left_out = {at: random.randrange(1, 99) for at in range(size) if at not in kept}
            payload, size = msgpack.decode(encoded, type=Payload), len(kept)
        channel, origin = random.choice(("a", "b.c")) if variety else "a", int(sometimes(0.6))
        first = following.get((channel, origin), 1) if not sometimes() else random.getrandbits(50)
        following[channel, origin] = first + size
        batch = Batch(channel, (7, 2**63 - 1)[origin], f"n{origin}", first, size, encoded)
        if sometimes():
            batch.extras = {"signature": random.randbytes(8)}
        if odd and sometimes(0.1):
            make_odd(random, batch, payload)
        epoch = random.getrandbits(63) if sometimes(0.1) else epoch
        arrival_ms += random.choice((0, 1, 1000, -(10**9))) if variety else 0
        prints = finish(fingerprints(channel, batch.origin_name, payload))
        digests = b"".join(make_digest(fingerprint, seq + at) for at, fingerprint in prints)
        hidden = tuple(at for at in range(size) if sometimes(0.1))
        publisher = random.choice((None, "key")) if sometimes() else ""
        entries.append(Entry(seq, epoch, arrival_ms, batch, digests, hidden, left_out, publisher))
        seq += size + 9 * (odd and sometimes(0.05))  # A repair leaves gaps.
    return entries


def make_odd(random, batch, payload):
    match random.randrange(5):
        case 0:
            batch.codec, batch.payload = 9, random.randbytes(20)
        case 1:
            spaced = b" [ %b ]\n" % b" ,\t".join(split_array(payload.data))
            batch.payload = replace(payload, data=spaced).encode()
        case 2:  # A later release's column.
            batch.payload = msgpack.encode([*msgpack.decode(batch.payload), ["more"]])
        case 3:  # A shared value that is spelled out.
            batch.payload = replace(payload, time=(TIME,) * batch.count).encode()
        case 4:
            batch.payload = replace(payload, binary=(bytes(70 * KIB),)).encode()


def runs_of(entries):
    maker = RunMaker()
    return [*chain.from_iterable(map(maker.add, entries)), *maker.flush()]


def expanded(runs):
    return [entry for run in runs for entry in OpenRun(run).entries()]


def events_of(entries, parse):
    return [
        event
        for e in entries
        for event in Slice(
            e.batch.channel, e.batch.origin_name, e.seq, e.epoch, e.batch.payload
        ).events(parse)
    ]


def exactly(events):
    """Equality would take `True` for 1, and ignores some fields."""
    return [
        [repr(bytes(v) if isinstance(v, Raw) else v) for v in map(e.__getattribute__, fields)]
        for e in events
        for fields in [e.__struct_fields__]
    ]


@pytest.mark.parametrize("odd", [False, True])
def test_any_entries_expand_to_exactly_what_went_in(odd):
    kinds = set()
    for seed in range(80):
        random = Random(seed)
        entries = any_entries(random, random.choice((1, 2, 40)), odd)
        runs = runs_of(entries)
        assert msgpack.encode(expanded(runs)) == msgpack.encode(entries), seed
        kinds |= {OpenRun(run).is_table for run in runs}
    assert kinds == ({True, False} if odd else {True})


def test_batch_that_a_table_would_change_costs_its_neighbours_nothing():
    entries = any_entries(Random(1), 9)
    payload = msgpack.decode(entries[4].batch.payload, type=Payload)
    entries[4].batch.payload = replace(payload, data=payload.data + b" ").encode()
    runs = runs_of(entries)
    assert [OpenRun(run).is_table for run in runs] == [True, False, True]
    assert expanded(runs) == entries


@pytest.mark.parametrize("parse", [False, True])
def test_events_straight_from_a_table_equal_those_from_its_entries(parse):
    for seed in range(60):
        random = Random(seed)
        entries = any_entries(random, random.choice((1, 2, 15)))
        (run,) = runs_of(entries)
        events = events_of(entries, parse)
        whole = Slice("", "", run.seq, 0, OpenRun(run).encoded, None, True)
        assert exactly(whole.events(parse)) == exactly(events), seed

        subject, after = random.choice((None, "alice")), run.seq - 1 + random.randrange(run.count)
        hidden = {entry.seq + at for entry in entries for at in entry.hidden}
        due = [
            event
            for seq, event in enumerate(events, run.seq)
            if seq > after and seq not in hidden and event.channel == "a"
            if event.type == "note" and subject in (None, event.subject)
        ]
        opened = OpenRun(run)
        offsets = finish(opened.offsets(Filter("a", ("no*",), subject), after, run.last))
        assert len(offsets) == len(due), seed
        if offsets:
            part = Slice("", "", run.seq, 0, opened.select(offsets), list(offsets), True)
            assert exactly(part.events(parse)) == exactly(due), seed


def test_merging_joins_runs_and_never_splits_one():
    joined = 0
    for seed in range(30):
        random = Random(seed)
        entries = any_entries(random, 60, odd=True)
        cuts = [0, *sorted(random.sample(range(60), 8)), 60]
        before = [run for a, b in pairwise(cuts) for run in runs_of(entries[a:b])]
        maker = RunMaker()
        after = [*chain.from_iterable(map(maker.add_run, before)), *maker.flush()]
        assert expanded(after) == entries, seed
        assert {run.seq for run in after} <= {run.seq for run in before}, seed
        joined += len(before) - len(after)
    assert joined > 100


# Runs that are not what they say


def use(run):
    """All that a node does with a run."""
    opened = OpenRun(run)
    if opened.is_table:
        with suppress(BadRunError):
            offsets = finish(opened.offsets(Filter("*", ("*e",)), 0, run.last))
            opened.select(offsets)
        with suppress(BadRunError):
            list(opened.spans())
    entries = opened.entries()
    assert sum(entry.batch.count for entry in entries) == run.count
    msgpack.encode(entries)
    maker = RunMaker()
    assert expanded([*maker.add_run(run), *maker.flush()]) == entries


def mutated_bytes(random, data):
    at, noise = random.randrange(len(data) + 1), random.randbytes(random.choice((0, 1, 1, 1, 4)))
    return data[:at] + noise + data[at + random.choice((0, 1, 1, 1, 4, len(data))) :]


def mutated_value(random, value):
    """Still MessagePack, so that it reaches the checks behind the decoder."""
    if isinstance(value, list) and value and random.random() < 0.85:
        at = random.randrange(len(value))
        return [*value[:at], mutated_value(random, value[at]), *value[at + 1 :]]
    if isinstance(value, list):
        return random.choice(([], value[1:], value * 2, value[::-1], [-1], [2**64 - 1], [None]))
    if isinstance(value, bytes):
        return mutated_bytes(random, value)
    if isinstance(value, int):
        return random.choice((0, 1, -1, 511, value ^ 1, 2**64 - 1, -(2**63)))
    return random.choice((None, "", 0, b"", [], {}, {0: {1: 2}}, {99: {"a": b""}}))


def mutated(random, run):
    field = random.choice(("events", "batches") if run.batches else ("events",))
    frame = getattr(run, field)
    contents = decompress(frame, MAX_MESSAGE_BYTES)
    match random.randrange(8):
        case 0:
            return replace(run, **{field: mutated_bytes(random, frame)})
        case 1:
            name = random.choice(("seq", "count", "id_digests"))
            return replace(run, **{name: mutated_value(random, getattr(run, name))})
        case 2 | 3:
            contents = mutated_bytes(random, contents)
        case _:
            contents = msgpack.encode(mutated_value(random, msgpack.decode(contents)))
    return replace(run, **{field: compress(contents)})


def test_mutated_run_is_refused_or_usable():
    refused = accepted = 0
    for seed in range(60):
        random = Random(seed)
        entries = any_entries(random, 4)
        if seed % 5 == 0:
            entries[0].batch.codec = PLAIN + 1
        run = runs_of(entries)[0]
        for _ in range(80):
            try:
                use(mutated(random, run))
                accepted += 1
            except BadRunError:
                refused += 1
    assert refused > 2000 and accepted > 200


def singles(count, data=1):
    payload = Payload.of([Event(data)], "token", TIME).encode()
    return [Entry(n, 1, 0, Batch("c", 1, "a", n, 1, payload)) for n in range(1, count + 1)]


def with_columns(run, **columns):
    table = msgpack.decode(decompress(run.events, MAX_TABLE_BYTES), type=Table)
    return replace(run, events=compress(msgpack.encode(replace(table, **columns))))


def frame_of_zeros(claimed, held):
    """A zstd frame of run-length blocks. It does not say what it holds if `claimed` is None."""
    header = b"\x00\x50" if claimed is None else b"\xc0\x50" + claimed.to_bytes(8, "little")
    more, last = ((128 * KIB << 3 | 2 | end).to_bytes(3, "little") + b"\0" for end in (0, 1))
    return b"\x28\xb5\x2f\xfd" + header + more * (held // (128 * KIB) - 1) + last


@contextmanager
def refused_in_little_memory():
    tracemalloc.start()
    try:
        with pytest.raises(BadRunError):
            yield
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


def test_frame_that_tells_the_truth_is_read():
    assert decompress(frame_of_zeros(MIB, MIB), MIB) == bytes(MIB)


@pytest.mark.parametrize("part", ["events", "batches", "entry"])
@pytest.mark.parametrize(
    ("claimed", "held"),
    [(None, 2**30), (100, 2**30), (2**30, 2**30), (2**62, MIB), (MIB, MIB // 2)],
)
def test_run_that_lies_about_its_size_is_refused_in_little_memory(part, claimed, held):
    (run,), frame = runs_of(singles(3)), frame_of_zeros(claimed, held)
    change = {"events": frame, "batches": b""} if part == "entry" else {part: frame}
    with refused_in_little_memory():
        OpenRun(replace(run, **change)).entries()


@pytest.mark.parametrize(
    "columns",
    [
        {"binary": (bytes(100 * KIB),)},
        {"data": b"[%b0]" % (b"0," * 500_000)},
        {"hidden": (0,) * (MAX_TABLE_EVENTS + 1)},
        {"extensions": (None,) * 400_000},
    ],
    ids=["a shared value", "data", "hidden", "extensions"],
)
@pytest.mark.parametrize("batches", [1, MAX_TABLE_EVENTS])
def test_small_table_that_would_expand_to_much_is_refused_in_little_memory(columns, batches):
    (run,) = runs_of(singles(MAX_TABLE_EVENTS))
    if batches == 1:  # Its shape says that it shares nothing.
        rest = [[run.count], [255], [1], [1], [0], [None], {}, {}]
        run = replace(run, batches=compress(msgpack.encode(rest)))
    run = with_columns(run, **columns)
    with refused_in_little_memory():
        OpenRun(run).entries()


def test_table_of_long_lists_is_not_taken_for_one_with_too_many_events():
    entries = singles(100, data=[0] * 1000)
    (run,) = runs_of(entries)
    assert OpenRun(run).is_table and expanded([run]) == entries


def test_pack_with_a_malformed_run_is_named_and_left_out_of_a_merge():
    disk, files = SimulatedDisk(Random(1)), []
    for entry in singles(2):
        (run,) = runs_of([entry])
        name, header = FileName(entry.seq, entry.seq, True), Header(entry.seq, run.seq - 1, 0, 0, 0)
        writer = PackWriter(disk.open(name.path + ".tmp", "create"), name)
        writer.add(run if entry.seq == 1 else with_columns(run, data=b"[1,2]"), 0)
        writer.finish(header, run.last)
        publish(disk, name.path)
        files.append(Sealed(name, header, run.last, 0, 0, 0))
    with pytest.raises(UnpackableError, match=r"offset \d+: a run is malformed") as raised:
        finish(pack(disk, files, None))
    assert raised.value.name == files[1].name
    assert sorted(disk.files) == [file.name.path for file in files]
