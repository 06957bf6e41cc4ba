"""What deduplication remembers of an event whose id the caller gave.

A digest is 32 bytes: a hash of the channel, source and id; a hash of the type, subject and data;
and the event's sequence number. Entries carry their digests, so a restart need not hash again.
Data counts as it is printed, so an event that was carried in a file is still the same event.
"""

from bisect import bisect_right
from collections.abc import Container
from hashlib import blake2b
from itertools import cycle

from .batch import Batch, Entry
from .columns import decode_node_payload
from .data import split_array
from .payload import ABSENT, Payload
from .printing import is_all_printed_as_is, is_printed_as_is, printed_parts
from .steps import STEP_BYTES, Steps, parts

KEY_BYTES = 16
PRINT_BYTES = 24
DIGEST_BYTES = 32

_BYTES_PER_ID = 512
"""Starting two hashes takes about as long as hashing this much."""


Fingerprints = list[tuple[int, bytes]]
"""For each event with a given id: its offset, and its digest less the sequence number."""


def fingerprints(channel: str, origin_name: str, payload: Payload) -> Steps[Fingerprints]:
    if payload.id == ABSENT:
        return []
    columns = payload.id, payload.source, payload.type, payload.subject, payload.binary
    json = payload.data
    is_short = len(json) <= STEP_BYTES
    is_plain = is_printed_as_is(json) if is_short else (yield from is_all_printed_as_is(json))
    prints, hashed = [], 0
    for offset, (data, id, source, type, subject, binary) in enumerate(
        zip(split_array(json), *map(cycle, columns))
    ):
        if id is not None:
            key = f"{channel} {len(id)} {id}{source or origin_name}".encode()
            content = blake2b(f"{len(type)} {type}{subject or ''}\0".encode(), digest_size=8)
            if is_plain or binary is not None:
                content.update(data if binary is None else b"\0" + binary)
            else:
                for part in printed_parts(memoryview(data)):
                    content.update(part)
                    yield
            prints.append((offset, blake2b(key, digest_size=KEY_BYTES).digest() + content.digest()))
            hashed += len(binary or data) + _BYTES_PER_ID
            if hashed > STEP_BYTES:
                hashed = 0
                yield
    return prints


def generated_fingerprints(batch: Batch, only: Container[str] | None = None) -> Steps[Fingerprints]:
    """What its events with generated ids would have, had those been given."""
    payload = decode_node_payload(batch.payload)
    ids = zip(payload.ids(batch.count), cycle(payload.id))
    payload.id = tuple(
        [id if not own and (only is None or id in only) else None for id, own in ids]
    )
    return (yield from fingerprints(batch.channel, batch.origin_name, payload))


def generated_digests(entry: Entry, ids: Container[str]) -> Steps[bytes]:
    """For the events that it delivered, of those that were generated one of `ids`."""
    prints, hidden = (yield from generated_fingerprints(entry.batch, ids)), set(entry.hidden)
    return b"".join([make_digest(own, entry.seq + at) for at, own in prints if at not in hidden])


def make_digest(fingerprint: bytes, seq: int) -> bytes:
    return fingerprint + seq.to_bytes(DIGEST_BYTES - PRINT_BYTES)


def seq_at(digests: bytes | bytearray, at: int) -> int:
    """The sequence number in the digest that starts `at` bytes into `digests`."""
    return int.from_bytes(digests[at + PRINT_BYTES : at + DIGEST_BYTES])


def seqs_by_prefix(digests: bytes) -> Steps[dict[bytes, int]]:
    """Each digest's sequence number, under both its key and its whole fingerprint."""
    seqs = {}
    for starts in parts(range(0, len(digests), DIGEST_BYTES)):
        for at in starts:
            key, fingerprint = digests[at : at + KEY_BYTES], digests[at : at + PRINT_BYTES]
            seqs[key] = seqs[fingerprint] = seq_at(digests, at)
        yield
    return seqs


def digests_until(digests: bytes, until: int) -> bytes:
    starts = range(0, len(digests), DIGEST_BYTES)
    return digests[: DIGEST_BYTES * bisect_right(starts, until, key=lambda at: seq_at(digests, at))]
