"""The reader's queries. Each is a generator that pauses between blocks and returns its reply."""

from collections.abc import Sequence
from typing import assert_never

from msgspec import msgpack

from ...journal.channel_walk import untaken_events
from ...journal.replay import Replay, Search
from ...model.batch import Entry
from ...model.columns import Selector, labels_of
from ...model.errors import JournalCorruptError, TooLargeError, UnsupportedError
from ...model.filter import Filter
from ...model.id_digests import DIGEST_BYTES, generated_digests
from ...model.limits import MAX_NUMBER
from ...model.paging import BatchPager, EventPager, Pager, decode_inventory, offer_block
from ...model.payload import tokens_of
from ...model.ranges import Inventory
from ...model.steps import Steps
from ...transport.messages.envelope import Body
from ...transport.messages.internal.reader import (
    CountEvents,
    EventsRead,
    FindFirsts,
    FindGenerated,
    FindLast,
    FindLatest,
    FindPublish,
    FindSince,
    FindSpans,
    FirstsFound,
    Found,
    IdDigests,
    LoadIds,
    Lookup,
    ReadBatches,
    ReadEvents,
    ReadLatest,
    SpansFound,
    Weighed,
    WeighTaken,
)
from ...transport.messages.peer import Batches
from .counting import count_events
from .latest import Latest

_BLOCKS_PER_PAGE = 512
"""A page that matches little ends after this much reading, so that its reader sees progress."""
_BLOCKS_PER_OFFER, _BLOCKS_PER_STRETCH = 4096, 512
_BLOCKS_PER_SEARCH = 8


def answer(replay: Replay, selector: Selector, latest: Latest, query: Lookup) -> Steps[Body]:
    match query:
        case ReadLatest():
            return (yield from latest.read(query))
        case FindLatest():
            return Found((yield from latest.find(query.channel, query.subject, query.until)))
        case FindFirsts():
            return (yield from _find_firsts(replay, query))
        case WeighTaken():
            return (yield from _weigh_taken(replay, selector, query))
        case ReadEvents():
            events = EventPager(query.filter, query.after, query.max_events, selector)
            more = yield from _fill(
                events, replay, Search.of([query.filter]), query.until, query.takes_tables
            )
            return EventsRead(events.encode(), len(events.items), events.position, more)
        case ReadBatches():
            return (yield from _read_batches(replay, query))
        case FindSpans(most_spans=int(most_spans)):
            return (yield from _find_stretch(replay, query, most_spans))
        case FindSpans():
            return (yield from _find_spans(replay, query))
        case CountEvents():
            return (yield from count_events(replay, query))
        case FindLast():
            return (yield from _find_last(replay, selector, query))
        case FindSince():
            return (yield from _find_since(replay, query))
        case FindPublish():
            return (yield from _find_publish(replay, query))
        case FindGenerated():
            return (yield from _find_generated(replay, query))
        case LoadIds():
            return (yield from _load_ids(replay, query))
        case _:
            assert_never(query)


def _fill(
    pager: Pager, replay: Replay, search: Search, until: int, takes_runs: bool
) -> Steps[bool]:
    """Returns whether the page stops short of `until`."""
    start, blocks = pager.position, 0
    try:
        for block in replay.blocks(start, until, search, expand=not takes_runs):
            if not (yield from offer_block(pager, block, until, takes_runs)):
                return True
            blocks += pager.position > start
            if blocks > _BLOCKS_PER_PAGE and pager.position < until:
                return True
            yield
    except (JournalCorruptError, UnsupportedError):
        if not pager:
            raise
        return True  # What lies before it is served. The next page reports it.
    pager.position = until
    return False


def _read_batches(replay: Replay, query: ReadBatches) -> Steps[Body]:
    wanted = decode_inventory(query.wanted)
    offered = None if query.offered is None else decode_inventory(query.offered)
    pager, sought = BatchPager(wanted, query.after, query.max_bytes, offered), wanted
    if offered:
        sought = wanted.copy()
        sought.update(offered)
    more = yield from _fill(pager, replay, Search.of_batches(sought), query.until, query.takes_runs)
    page = Batches(pager.encode(), pager.position, more, msgpack.encode(pager.runs), pager.between)
    page.name_dropped(sought, replay.dropped, query.until)
    return page


def _find_firsts(replay: Replay, query: FindFirsts) -> Steps[Body]:
    """It stops seeking the channels that it has found, or a late alarm would cost all readings."""
    wanted, seqs = decode_inventory(query.wanted), dict[str, int]()
    after = max(query.after, replay.floor())
    while wanted:
        blocks, sought = 0, len(wanted.channels)
        for entries in replay.forward(after, query.until, Search.of_batches(wanted.copy())):
            for entry in entries:
                if wanted.has_any(*entry.batch.span):
                    seqs[entry.batch.channel] = entry.seq
                    del wanted.channels[entry.batch.channel]
                after = entry.last
            blocks += bool(entries)
            if not wanted or (blocks >= _BLOCKS_PER_SEARCH and len(wanted.channels) < sought):
                break
            yield
        else:
            break
    return FirstsFound(seqs)


def _weigh_taken(replay: Replay, selector: Selector, query: WeighTaken) -> Steps[Body]:
    size, after = 0, max(query.after, replay.floor())
    for entries in replay.forward(after, query.until, Search.of([Filter(query.channel)])):
        for entry in entries:
            if entry.batch.channel == query.channel and not any(
                untaken_events(entry, claim, selector) for claim in query.claims
            ):
                size += len(entry.batch.payload)
        if size >= query.enough_bytes:
            break
        yield
    return Weighed(size)


def _find_spans(replay: Replay, query: FindSpans) -> Steps[Body]:
    """It may name a few from outside the stretch, which a run has beside those within."""
    found, channels, blocks = Inventory(), set(query.channels), 0
    search = Search.of([Filter(channel) for channel in channels])
    for block in replay.blocks(query.after, query.until, search, expand=False):
        for span in [e.batch.span for e in block] if isinstance(block, list) else block.held():
            if span[0] in channels:
                found.add(*span)
        if (blocks := blocks + bool(block)) > _BLOCKS_PER_OFFER:
            raise TooLargeError("so much has come since the bookmark that a full offer is quicker.")
        yield
    return SpansFound(found, query.until)


def _find_stretch(replay: Replay, query: FindSpans, most_spans: int) -> Steps[Body]:
    found, channels, blocks = Inventory(), set(query.channels), 0
    search, origins = Search.of([Filter(channel) for channel in channels]), set[tuple[str, int]]()
    for entries in replay.forward(query.after, query.until, search):
        blocks += bool(entries)
        for entry in entries:
            if (batch := entry.batch).channel in channels:
                found.add(*batch.span)
                origins.add((batch.channel, batch.origin_id))
            if len(origins) >= most_spans or blocks > _BLOCKS_PER_STRETCH:
                return SpansFound(found, entry.last)
        yield
    return SpansFound(found, query.until)


def _find_last(replay: Replay, selector: Selector, query: FindLast) -> Steps[Body]:
    seq, remaining, filter = None, query.count, query.filter
    for block, until in replay.backward(query.until, Search.of([filter])):
        for part in block if isinstance(block, list) else [block]:
            offsets: Sequence[int] = ()
            if not isinstance(part, Entry):
                offsets = yield from part.offsets(filter, 0, until)
            elif part.seq <= until and filter.covers(part.batch.channel):
                offsets = yield from selector.offsets(part, filter)
            if offsets:
                at = offsets[max(0, len(offsets) - remaining)]
                seq = part.seq + at if isinstance(part, Entry) else part.seqs[at]
                remaining -= len(offsets)
                if remaining <= 0:
                    return Found(seq)
        yield
    return Found(seq)


def _find_since(replay: Replay, query: FindSince) -> Steps[Body]:
    for entries in replay.forward(replay.floor(), query.until, Search(since_ms=query.since_ms)):
        for entry in entries:
            if entry.arrival_ms >= query.since_ms:
                return Found(entry.seq)
        yield
    return Found(None)


def _find_publish(replay: Replay, query: FindPublish) -> Steps[Body]:
    for entries in replay.forward(
        query.after, MAX_NUMBER, Search.of_tokens(query.channel, [query.token])
    ):
        for entry in entries:
            batch = entry.batch
            if (
                (batch.channel, batch.origin_id) == (query.channel, entry.epoch)
                and entry.publisher in (query.publisher, None)
                and labels_of(batch).token == query.token
            ):
                return Found(entry.seq, entry.left_out)
        yield
    return Found(None)


def _find_generated(replay: Replay, query: FindGenerated) -> Steps[Body]:
    digests: list[bytes] = []
    tokens = tokens_of(query.ids)
    search = Search.of_tokens(query.channel, tokens)
    for entries in replay.forward(max(query.after, replay.floor()), MAX_NUMBER, search):
        for entry in entries:
            batch = entry.batch
            if batch.channel == query.channel and labels_of(batch).token in tokens:
                digests.append((yield from generated_digests(entry, query.ids)))
        yield
    return IdDigests(b"".join(digests))


def _load_ids(replay: Replay, query: LoadIds) -> Steps[Body]:
    newest_first: list[bytes] = []
    room = query.count * DIGEST_BYTES
    for digests in replay.id_digests(query.until):
        if digests:
            newest_first.append(digests[-room:])
            room -= len(newest_first[-1])
            if not room:
                break
        yield
    return IdDigests(b"".join(reversed(newest_first)))
