"""A page for a peer, made small for the wire, and opened and checked at the other end."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from ...model.batch import Batch, Entry, Fetched, Run
from ...model.columns import MALFORMED
from ...model.errors import TidelogError
from ...model.limits import KIB, MAX_BATCH_BYTES, MIB
from ...model.paging import NO_ITEMS, decode_batches
from ...model.peer_run import check_whole
from ...model.ranges import Inventory
from ...model.run import OpenRun, batches_in
from ...model.run_maker import RunMaker
from ...model.steps import Steps
from ...model.validation import check_batch
from ...transport.messages.peer import Batches

MAX_OPENED_BYTES = MAX_BATCH_BYTES + 8 * MIB

_ROWS_BYTES = 2 * KIB
"""Up to here, batches are smaller as they are, in the connection's compressed stream."""

_decode_runs = msgspec.msgpack.Decoder(list[Run]).decode
decode_page = msgspec.msgpack.Decoder(Batches).decode


def is_dense(page: Batches) -> bool:
    return page.runs != NO_ITEMS


def compact(page: Batches) -> Batches:
    """The same batches always give the same bytes, so that a page can be resumed."""
    if len(page.batches) <= _ROWS_BYTES:
        return page
    runs, maker, seq = _decode_runs(page.runs), RunMaker(), 1
    for batch in decode_batches(page.batches):
        runs += maker.add(Entry(seq, 0, 0, batch))
        seq += batch.count
    return replace(page, batches=NO_ITEMS, runs=msgspec.msgpack.encode(runs + maker.flush()))


def open_page(
    page: Batches, most_bytes: int, takes_whole: Callable[[OpenRun], bool] = lambda run: False
) -> Steps[list[Fetched]]:
    """Raises `ValueError` if it is malformed, or more than one batch and more than `most_bytes`.

    A run stays one if it is faultless and the caller `takes_whole`. No batch is checked yet.
    """
    fetched: list[Fetched] = []
    size = 0

    def take(more: Sequence[Fetched]) -> None:
        nonlocal size
        fetched.extend(more)
        size += sum([one.size for one in more])
        if len(fetched) > 1 and size > most_bytes:
            raise OverflowError

    try:
        for run in _decode_runs(page.runs) if is_dense(page) else ():
            opened = OpenRun(replace(run, id_digests=b"", arrived=(0, 0), gaps=0))
            whole = check_whole(opened) if takes_whole(opened) else None
            take([whole] if whole else [entry.batch for entry in opened.entries()])
            yield
        take(decode_batches(page.batches))
    except OverflowError:
        raise ValueError("it is larger than was asked for") from None
    except (ValueError, *MALFORMED) as error:
        raise ValueError(f"it is malformed: {error}") from None
    return fetched


def check_page(
    page: Batches,
    most_bytes: int,
    receives: Callable[[str], bool],
    refused: Container[str],
    wanted: Inventory | None = None,
) -> Steps[tuple[list[Fetched], dict[str, str]]]:
    """Returns its good batches, and the fault of each channel that had a bad one. A channel's later
    batches are left out, as are the `refused` channels. Raises `ValueError` if all of it is bad."""
    good: list[Fetched] = []
    faults: dict[str, str] = {}

    def takes_whole(run: OpenRun) -> bool:
        held = run.held()
        is_open = all(receives(name) and name not in refused for name in held.channels)
        return is_open and (wanted is None or all(map(wanted.has_all, held)))

    for batch in (yield from open_page(page, most_bytes, takes_whole)):
        if not isinstance(batch, Batch):
            good.append(batch)
        elif batch.channel not in faults and batch.channel not in refused:
            fault = yield from find_fault(batch, receives)
            if not fault and wanted is not None and not wanted.has_any(*batch.span):
                fault = "was not asked for"
            if fault:
                faults[batch.channel] = f"a batch on {batch.channel!r:.220} {fault}"
            else:
                good.append(batch)
        yield
    return good, faults


def count_events(page: Batches) -> int:
    """Of a page that this node made."""
    in_runs = sum(run.count for run in _decode_runs(page.runs))
    return in_runs + sum(batch.count for batch in decode_batches(page.batches))


def without(fetched: Iterable[Fetched], channels: Container[str]) -> Iterator[Fetched]:
    for one in fetched:
        if isinstance(one, Batch):
            yield from [] if one.channel in channels else [one]
        elif any(channel in channels for channel in one.channels):
            yield from without(batches_in(one), channels)
        else:
            yield one


def find_fault(batch: Batch, receives: Callable[[str], bool]) -> Steps[str | None]:
    if not receives(batch.channel):
        return "is on a channel that was not granted"
    try:
        yield from check_batch(batch)
    except TidelogError as error:
        return f"is refused as {error.code}: {error}"
    return None
