"""The events of a run. Each carries its label, and is remembered by a checksum."""

import sys
import zlib
from random import Random

from ...client import Event
from .channels import KEPT_CHANNELS, STATE, SUBJECTS
from .history import Delivery

_MOST_DATA_BYTES = 200
_FILLER = "tidelog " * 128
"""It fills segments quickly, and leaves their packs small enough to be merged."""


def make_event(random: Random, channel: str, label: str, id: str | None) -> Event:
    """The label is its subject, but for a revision, which shares its subject with others."""
    if channel == STATE:
        return Event(label, id, type="chaos.revision", subject=random.choice(SUBJECTS))
    noise = random.randbytes(random.randrange(_MOST_DATA_BYTES))
    if channel not in KEPT_CHANNELS or random.random() < 0.25:
        return Event(noise, id, type="chaos.bytes", subject=label)
    return Event({"noise": noise.hex(), "filler": _FILLER}, id, type="chaos.json", subject=label)


def checksum(event: Event) -> int:
    return zlib.crc32(repr((event.type, event.data)).encode())


def delivery_of(event: Event) -> Delivery:
    own = event.data if event.channel == STATE else event.subject
    # Every subscriber and replay repeats these strings, and a long run keeps them all.
    label, id, cursor, channel = (
        sys.intern(str(text)) for text in (own, event.id, event.cursor, event.channel)
    )
    return Delivery(label, checksum(event), id, cursor, channel)
