"""What `sync --via` asks of a node, with parcels that are lists and not sealed files."""

from tidelog.transport.messages.carrying import (
    CloseParcel,
    OpenParcel,
    PageRead,
    PageStored,
    ParcelClosed,
    ParcelOpened,
    ParcelPlanned,
    PlanParcel,
    ReadPage,
    StorePage,
)

_PAGE_BYTES = 2000


def visit(client, peer, parcel):
    """Takes in the peer's parcel, if there is one. Returns the one that this node leaves."""
    ask, whose = client.conversation.request, (peer.name, peer.name)
    shown = (yield from _take_in(ask, whose, *parcel)) if parcel else None
    plan = yield from ask(PlanParcel(*whose, shown, []), ParcelPlanned)
    records = [plan.cover]
    for load in plan.loads:
        after, has_more = 0, True
        while has_more:
            read = yield from ask(ReadPage(*whose, load, after, _PAGE_BYTES, True), PageRead)
            records += [read.page] if read.events else []
            after, has_more = read.position, read.truncated
    return records


def _take_in(ask, whose, cover, *pages):
    refused = []
    yield from ask(OpenParcel(*whose, cover), ParcelOpened)
    for page in pages:
        stored = yield from ask(StorePage(*whose, page, refused), PageStored)
        refused = [*refused, *stored.faults, *stored.full]
    return (yield from ask(CloseParcel(*whose, cover, refused), ParcelClosed)).shown
