"""A run from a peer, checked as a whole so that it can be journalled as it came.

Expanding it, and then checking and storing each batch, takes several times as long. This is only a
short cut: a run that is unusual in any way goes the long way, which also names its fault.
"""

from collections.abc import Iterable
from contextlib import suppress

from msgspec import msgpack

from .batch import PeerRun
from .compression import stated_size
from .errors import TidelogError
from .filter import is_name
from .limits import MAX_ATTRIBUTE_LENGTH, MAX_EXTRAS_BYTES, MAX_NAME_LENGTH, MAX_NUMBER, MIB
from .payload import ABSENT, each
from .run import OpenRun
from .steps import finish
from .validation import check_batch, check_payload

_FEWEST_EVENTS = 8
_MOST_BYTES = MIB
"""Opening it is one step on the broker's loop."""


def check_whole(opened: OpenRun) -> PeerRun | None:
    """None unless each batch would pass `check_batch`, with no given id. Raises `BadRunError`."""
    run, held = opened.run, opened.held()
    if run.count < _FEWEST_EVENTS or stated_size(run.events) > _MOST_BYTES:
        return None
    with suppress(TidelogError):
        if not opened.is_table:
            batch = opened.only_entry.batch
            if finish(check_batch(batch)).id == ABSENT:
                return PeerRun(run, held, {batch.channel: run.count - 1}, opened.size())
        elif (
            held.count() == run.count
            and all(stop < MAX_NUMBER for *_, stop in held)
            and all(map(is_name, held.channels))
            and _has_plain_single_events(opened)
        ):
            table = opened.table
            payload = msgpack.encode((table.token[0], table.data, *opened.attributes()))
            finish(check_payload(payload, run.count, _MOST_BYTES))
            lasts = dict(zip(each(table.channel, run.count), range(run.count)))
            return PeerRun(run, held, lasts, opened.size())
    return None


def _has_plain_single_events(opened: OpenRun) -> bool:
    table, batches = opened.table, opened.batches
    extras = map(msgpack.encode, batches.extras.values())
    return (
        (len(batches.count), batches.shape) == (opened.run.count, (0,))
        and (table.position, table.id) == ((0,), ABSENT)
        and _are_within(table.origin_name, MAX_NAME_LENGTH)
        and _are_within(table.token, MAX_ATTRIBUTE_LENGTH)
        and max(map(len, extras), default=0) <= MAX_EXTRAS_BYTES // 2
    )


def _are_within(texts: Iterable[str], most: int) -> bool:
    lengths = set(map(len, texts))
    return min(lengths) > 0 and max(lengths) <= most
