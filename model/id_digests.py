"""What deduplication remembers of an event whose id the caller gave.

A digest is 32 bytes: a hash of the channel, source and id; a hash of the type, subject and data;
and the event's sequence number. Entries carry their digests, so a restart need not hash again.
"""

from bisect import bisect_right
from hashlib import blake2b
from itertools import cycle

from .data import split_array
from .payload import ABSENT, Payload
from .steps import STEP_BYTES, Steps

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
    prints, hashed = [], 0
    for offset, (data, id, source, type, subject, binary) in enumerate(
        zip(split_array(payload.data), *map(cycle, columns))
    ):
        if id is not None:
            key = f"{channel} {len(id)} {id}{source or origin_name}".encode()
            content = blake2b(f"{len(type)} {type}{subject or ''}\0".encode(), digest_size=8)
            content.update(data if binary is None else b"\0" + binary)
            prints.append((offset, blake2b(key, digest_size=KEY_BYTES).digest() + content.digest()))
            hashed += len(binary or data) + _BYTES_PER_ID
            if hashed > STEP_BYTES:
                hashed = 0
                yield
    return prints


def make_digest(fingerprint: bytes, seq: int) -> bytes:
    return fingerprint + seq.to_bytes(DIGEST_BYTES - PRINT_BYTES)


def seq_at(digests: bytes | bytearray, at: int) -> int:
    """The sequence number in the digest that starts `at` bytes into `digests`."""
    return int.from_bytes(digests[at + PRINT_BYTES : at + DIGEST_BYTES])


def seqs_by_key(digests: bytes) -> dict[bytes, int]:
    return {
        digests[at : at + KEY_BYTES]: seq_at(digests, at)
        for at in range(0, len(digests), DIGEST_BYTES)
    }


def digests_until(digests: bytes, until: int) -> bytes:
    starts = range(0, len(digests), DIGEST_BYTES)
    return digests[: DIGEST_BYTES * bisect_right(starts, until, key=lambda at: seq_at(digests, at))]
