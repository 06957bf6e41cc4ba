"""A table from a peer, checked and journalled as a whole.

Expanding a table, and then checking and storing each batch, takes ten times as long. This is only
a short cut: a table that is unusual in any way goes the long way, which also names its fault.
"""

from collections.abc import Iterable

from msgspec import Raw, msgpack
from msgspec.structs import replace

from .batch import CheckedRun, PeerRun, Run
from .compression import compress
from .errors import TidelogError
from .filter import is_name
from .limits import MAX_ATTRIBUTE_LENGTH, MAX_EXTRAS_BYTES, MAX_NAME_LENGTH, MAX_NUMBER
from .payload import ABSENT, each
from .run import NodeTable, OpenRun
from .steps import finish
from .table import MAX_TABLE_BYTES
from .validation import check_payload

_FEWEST_EVENTS = 8
_MOST_BYTES = MAX_TABLE_BYTES // 2
_HIDDEN, _EPOCH = map(NodeTable.__struct_fields__.index, ("hidden", "epoch"))

_decode_columns = msgpack.Decoder(list[Raw]).decode


def check_whole(opened: OpenRun) -> CheckedRun | None:
    """None if it must be checked batch by batch. Raises `BadRunError`."""
    run = replace(opened.run, id_digests=b"")
    if not opened.is_table or run.count < _FEWEST_EVENTS or not _is_plain(opened):
        return None
    table, held = opened.table, opened.held()
    if not (
        held.count() == run.count
        and all(stop < MAX_NUMBER for *_, stop in held)
        and all(map(is_name, held.channels))
        and _are_within(table.origin_name, MAX_NAME_LENGTH)
        and _are_within(table.token, MAX_ATTRIBUTE_LENGTH)
    ):
        return None
    try:
        payload = msgpack.encode((table.token[0], table.data, *opened.attributes()))
        finish(check_payload(payload, run.count, MAX_TABLE_BYTES))
    except TidelogError:
        return None
    lasts = dict(zip(each(table.channel, run.count), range(run.count)))
    return CheckedRun(run, held, lasts, opened.size())


def _is_plain(opened: OpenRun) -> bool:
    table, batches = opened.table, opened.batches
    extras = map(msgpack.encode, batches.extras.values())
    return (
        (len(batches.count), batches.shape) == (opened.run.count, (0,))
        and (table.position, table.id) == ((0,), ABSENT)
        and max(len(opened.encoded), len(msgpack.encode(batches))) <= _MOST_BYTES
        and max(map(len, extras), default=0) <= MAX_EXTRAS_BYTES // 2
    )


def _are_within(texts: Iterable[str], most: int) -> bool:
    lengths = set(map(len, texts))
    return min(lengths) > 0 and max(lengths) <= most


def place(checked: CheckedRun, seq: int, epoch: int, arrival_ms: int) -> PeerRun:
    """Replaces all in it that was local to the sender."""
    opened = OpenRun(checked.run)
    columns: list[object] = [*_decode_columns(opened.encoded)]
    columns[_HIDDEN], columns[_EPOCH] = (), (epoch,)
    arrivals = (arrival_ms, *[0] * (checked.count - 1))
    batches = replace(opened.batches, arrival_ms=arrivals, publisher=ABSENT, left_out={})
    events, rest = compress(msgpack.encode(columns)), compress(msgpack.encode(batches))
    run = Run(seq, checked.count, events, rest, b"")
    return PeerRun(run, epoch, arrival_ms, checked.held, checked.lasts)
