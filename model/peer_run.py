"""A run from a peer, checked as a whole so that it can be journalled as it came.

Expanding it, and then checking and storing each batch, takes several times as long. This is only a
short cut: a run that is unusual in any way goes the long way, which also names its fault.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import cycle
from operator import lt

from msgspec import msgpack

from .batch import PeerRun, Tally
from .compression import stated_size
from .errors import TidelogError
from .filter import is_name
from .limits import MAX_ATTRIBUTE_LENGTH, MAX_NAME_LENGTH, MAX_NUMBER, MIB
from .payload import ABSENT, each
from .run import OpenRun, pick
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
                tally = Tally(run.count - 1, run.count, len(batch.payload), batch.stamp)
                tallies, names = {batch.channel: tally}, {batch.origin_id: batch.origin_name}
                return PeerRun(run, held, tallies, batch.size, names, {batch.channel: batch.stamp})
        elif (
            held.count() == run.count
            and all(stop < MAX_NUMBER for *_, stop in held)
            and all(map(is_name, held.channels))
            and _has_plain_single_events(opened)
        ):
            table = opened.table
            payload = msgpack.encode((table.token[0], table.data, *opened.attributes()))
            finish(check_payload(payload, run.count, _MOST_BYTES))
            return _tallied(opened)
    return None


def _tallied(opened: OpenRun) -> PeerRun:
    run, table = opened.run, opened.table
    offsets: dict[str, Sequence[int]] = {table.channel[0]: range(run.count)}
    if len(table.channel) > 1:
        by_channel: dict[str, list[int]] = {channel: [] for channel in table.channel}
        for offset, channel in enumerate(table.channel):
            by_channel[channel].append(offset)
        offsets.update(by_channel)
    ids = opened.batches.origin_id
    names = dict(zip(each(ids, max(len(table.origin_name), len(ids))), cycle(table.origin_name)))
    checked = PeerRun(run, opened.held(), {}, opened.size(), names, {})
    for channel, own in offsets.items():
        stamps = pick(opened.stamps, own) if opened.stamps else [0]
        checked.tallies[channel] = Tally(own[-1], len(own), opened.payload_bytes(own), max(stamps))
        checked.first_stamps[channel] = stamps[0] if all(map(lt, stamps, stamps[1:])) else 0
    return checked


def _has_plain_single_events(opened: OpenRun) -> bool:
    table, batches = opened.table, opened.batches
    return (
        (len(batches.count), batches.shape) == (opened.run.count, (0,))
        and (table.position, table.id) == ((0,), ABSENT)
        and _are_within(table.origin_name, MAX_NAME_LENGTH)
        and _are_within(table.token, MAX_ATTRIBUTE_LENGTH)
        and not batches.extras
    )


def _are_within(texts: Iterable[str], most: int) -> bool:
    lengths = set(map(len, texts))
    return min(lengths) > 0 and max(lengths) <= most
