"""The reader's queries. Each is a generator that pauses between blocks and returns its reply."""

from collections.abc import Generator, Iterator
from typing import assert_never

from ..journal.replay import Replay, Search
from ..model.batch import Entry
from ..model.errors import JournalCorruptError
from ..model.filter import Filter
from ..model.id_digests import DIGEST_BYTES, digests_until, fingerprints, make_digest
from ..model.paging import BatchPager, EventPager, Pager, matching_offsets
from ..model.payload import decode_payload
from ..transport.messages.client import Done
from ..transport.messages.envelope import Body
from ..transport.messages.internal import (
    Counted,
    CountEvents,
    EventsRead,
    FindGenerated,
    FindLast,
    FindPublish,
    FindSince,
    Found,
    IdDigests,
    IndexRecent,
    LoadIds,
    Query,
    ReadEvents,
)
from ..transport.messages.peer import Ask, Batches

Task = Generator[None, None, Body]

_BLOCKS_PER_PAGE = 512
"""A page that matches little ends after this much reading, so that its reader sees progress."""


def answer(replay: Replay, query: Query) -> Task:
    match query:
        case ReadEvents():
            events = EventPager(query.filter, query.after, query.max_events)
            more = yield from _fill(events, replay, _search(query.filter), query.until)
            return EventsRead(events.encode(), len(events.items), events.position, more)
        case Ask():
            batches = BatchPager(query.wanted, query.after, query.max_bytes)
            search = Search(
                [query.wanted.channels], lambda index: index.held.overlaps(query.wanted)
            )
            more = yield from _fill(batches, replay, search, query.until)
            return Batches(batches.encode(), batches.position, more)
        case CountEvents():
            return (yield from _count(replay, query))
        case FindLast():
            return (yield from _find_last(replay, query))
        case FindSince():
            return (yield from _find_since(replay, query))
        case FindPublish():
            return (yield from _find_publish(replay, query))
        case FindGenerated():
            return (yield from _find_generated(replay, query))
        case LoadIds():
            return (yield from _load_ids(replay, query))
        case IndexRecent():
            yield from replay.index_recent()
            return Done()
        case _:
            assert_never(query)


def _search(filter: Filter) -> Search:
    needs: list[tuple[str, ...]] = []
    if filter.subject is not None:
        needs.append((filter.subject,))
    for keys in ((filter.channel,), filter.types):
        if keys and not any("*" in key for key in keys):
            needs.append(keys)
    return Search(needs, lambda index: any(map(filter.covers, index.held.channels)))


def _fill(pager: Pager, replay: Replay, search: Search, until: int) -> Generator[None, None, bool]:
    """Returns whether the page stops short of `until`."""
    start, blocks = pager.position, 0
    try:
        for entry in _until(replay.forward(start, search), until):
            if entry is None:
                blocks += pager.position > start
                if blocks > _BLOCKS_PER_PAGE:
                    return True
                yield
            elif not pager.offer(entry):
                return True
    except JournalCorruptError:
        if not pager.items:
            raise
        return True  # What lies before the damage is served. The next page reports it.
    pager.position = until
    return False


def _until(entries: Iterator[Entry | None], until: int) -> Iterator[Entry | None]:
    for entry in entries:
        if entry is not None and entry.seq > until:
            return
        yield entry
        if entry is not None and entry.last == until:
            return


def _count(replay: Replay, query: CountEvents) -> Task:
    count = 0
    for entry in _until(replay.forward(query.after, _search(query.filter)), query.until):
        if entry is None:
            yield
        else:
            count += len(matching_offsets(entry, query.filter, query.after))
    return Counted(count)


def _find_last(replay: Replay, query: FindLast) -> Task:
    seq, remaining = None, query.count
    for entry in replay.backward(_search(query.filter)):
        if entry is None:
            yield
        elif entry.seq <= query.until and (offsets := matching_offsets(entry, query.filter)):
            seq = entry.seq + offsets[max(0, len(offsets) - remaining)]
            remaining -= len(offsets)
            if remaining <= 0:
                break
    return Found(seq)


def _find_since(replay: Replay, query: FindSince) -> Task:
    entries = replay.forward(replay.floor(), Search(since_ms=query.since_ms))
    for entry in _until(entries, query.until):
        if entry is None:
            yield
        elif entry.arrival_ms >= query.since_ms:
            return Found(entry.seq)
    return Found(None)


def _find_publish(replay: Replay, query: FindPublish) -> Task:
    for entry in replay.forward(query.after, Search([[query.token]])):
        if entry is None:
            yield
        elif decode_payload(entry.batch.payload).token == query.token:
            return Found(entry.seq, entry.left_out)
    return Found(None)


def _find_generated(replay: Replay, query: FindGenerated) -> Task:
    digests = []
    after = max(query.after, replay.floor())
    for entry in replay.forward(after, Search([query.tokens, [query.channel]])):
        if entry is None:
            yield
        elif (batch := entry.batch).channel == query.channel:
            payload = decode_payload(batch.payload)
            if payload.token in query.tokens:
                payload = payload.with_ids(batch.count)
                prints = fingerprints(batch.channel, batch.origin_name, payload)
                digests += [make_digest(print, entry.seq + offset) for offset, print in prints]
    return IdDigests(b"".join(digests))


def _load_ids(replay: Replay, query: LoadIds) -> Task:
    newest_first: list[bytes] = []
    room = query.count * DIGEST_BYTES
    for digests in replay.id_digests():
        if digests is not None:
            newest_first.append(digests_until(digests, query.until)[-room:])
            room -= len(newest_first[-1])
            if not room:
                break
        yield
    return IdDigests(b"".join(reversed(newest_first)))
