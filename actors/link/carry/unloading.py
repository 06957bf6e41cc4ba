"""Takes in a peer's parcel. Its pages are checked and stored as those from the network are.

What the parcel leaves out, and this node lacks, is journalled as a hole before any page is stored.
The pages are in the sender's journal order, so any number of the first ones leaves no silent gap.
"""

from functools import partial

from msgspec import msgpack

from ....model.batch import Batch, Fetched
from ....model.columns import MALFORMED
from ....model.errors import JournalWriteFailedError, UnsupportedError
from ....model.ranges import Inventory
from ....transport.messages.carrying import (
    CloseParcel,
    OpenParcel,
    PageStored,
    ParcelClosed,
    ParcelOpened,
    StorePage,
)
from ....transport.messages.internal.link import Store
from ..mesh import Mesh
from ..outbox import Outbox
from ..pages import MAX_OPENED_BYTES, check_page, decode_page
from ..peer_book import KnownPeer
from .covers import decode_cover, granted
from .errands import Errand
from .receipts import Receipts

_NOT_STORED = (
    "the node could not store all that the folder holds, so that stays there. "
    "See `tidelog status`, and run the command again."
)


class Unloading:
    def __init__(self, mesh: Mesh, outbox: Outbox, instance: int) -> None:
        self._mesh, self._holdings = mesh, mesh.holdings
        self._receipts = Receipts(mesh, outbox, instance)

    def open(self, known: KnownPeer, request: OpenParcel) -> Errand[ParcelOpened]:
        cover, recorder = decode_cover(request.cover), self._mesh.recorder
        missed, gone = self._lacking(known, cover.assumed), self._lacking(known, cover.gone)
        gone = gone.minus(self._holdings.holes)
        recorder.found_holes(missed, cover.names)
        recorder.found_holes(gone, cover.names)
        while unrecorded := recorder.new_holes.count():
            yield recorder.flush
            if recorder.new_holes.count() == unrecorded:
                raise JournalWriteFailedError(_NOT_STORED)
        lacking = self._lacking(known, cover.enclosed)
        return ParcelOpened(lacking.count(), missed.count(), gone.count())

    def store(self, known: KnownPeer, request: StorePage) -> Errand[PageStored]:
        name, receives = known.peer.name, granted(known.peer.receive)
        try:
            page = decode_page(request.page)
            good, faults = yield from check_page(
                page, MAX_OPENED_BYTES, receives, set(request.refused)
            )
        except (ValueError, *MALFORMED) as error:
            self._mesh.audit_faults(name, [str(error)])
            raise UnsupportedError(f"a page was refused: {error!s:.200}.") from None
        self._mesh.audit_faults(name, faults.values())
        if page.expired:
            self._mesh.recorder.found_holes(page.expired.on(receives), page.names)
        fresh = _spans_of(good).minus(self._holdings.held)
        full = (yield partial(self._holdings.store, Store.of(good))) if fresh else []
        if full is None:
            raise JournalWriteFailedError(_NOT_STORED)
        events = fresh.shared_with(self._holdings.held).count()
        known.status.events_received += events
        return PageStored(events, faults, full)

    def close(self, known: KnownPeer, request: CloseParcel) -> Errand[ParcelClosed]:
        cover, recorder = decode_cover(request.cover), self._mesh.recorder
        receives, lacking = granted(known.peer.receive), self._lacking(known, cover.enclosed)
        # An event counts as superseded only once its successor is here.
        recorder.found_superseded(
            cover.superseded.on(lambda name: receives(name) and name not in lacking.channels)
        )
        shown = yield from self._receipts.read(known, cover)
        yield recorder.flush
        refused = set(request.refused)
        events = lacking.on(lambda name: name not in refused).count()
        return ParcelClosed(events, msgpack.encode(shown) if shown else None)

    def _lacking(self, known: KnownPeer, named: Inventory) -> Inventory:
        wanted = named.on(granted(known.peer.receive))
        return wanted.minus(self._holdings.held).minus(self._holdings.superseded)


def _spans_of(fetched: list[Fetched]) -> Inventory:
    spans = Inventory()
    for one in fetched:
        if isinstance(one, Batch):
            spans.add(*one.span)
        else:
            spans.update(one.held)
    return spans
