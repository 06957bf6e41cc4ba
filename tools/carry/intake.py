"""Hands a peer's parcels to the node, a page at a time, and says what came of them."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice

from msgspec import DecodeError, msgpack

from ...model.errors import JournalWriteFailedError, TidelogError, UnsupportedError
from ...model.grants import Peer
from ...model.units import counted
from ...transport.directory.keys import KeyPair
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.carrying import (
    CloseParcel,
    Cover,
    OpenParcel,
    PageStored,
    ParcelClosed,
    ParcelOpened,
    StorePage,
)
from ..common.access import ask
from ..common.terminal import progress_bar, say
from .folder import Parcel
from .sealing import FORMAT, DamagedError

_NAMED = 5


@dataclass(slots=True)
class _Outcome:
    """Of one parcel's pages."""

    events: int = 0
    faults: dict[str, str] = field(default_factory=dict)
    full: list[str] = field(default_factory=list)
    trouble: Exception | None = None
    """What ended it early."""

    @property
    def refused(self) -> list[str]:
        return [*self.faults, *self.full]

    @property
    def is_worth_another_try(self) -> bool:
        return bool(self.full) or isinstance(self.trouble, OSError)


class Intake:
    def __init__(self, directory: NodeDirectory, keys: KeyPair, peer: Peer) -> None:
        self._directory, self._keys, self.peer = directory, keys, peer
        self.shown: bytes | None = None
        """What its parcels show the peer to have."""
        self.failure: TidelogError | None = None
        """It needs the user, and is no reason to keep this node's own events from leaving."""

    def take(self, parcels: list[Parcel]) -> None:
        """A parcel is removed once it is of no more use."""
        if not parcels:
            say(f"found nothing from {self.peer.name}")
        for parcel in (own for own in parcels if not own.is_readable):
            self.failure = UnsupportedError(
                f"{parcel} has format {parcel.format}, and this release reads {FORMAT}. "
                "Upgrade tidelog here, and run the command again."
            )
        for parcel in self._oldest_first([own for own in parcels if own.is_readable]):
            self._take(parcel)

    def _oldest_first(self, parcels: list[Parcel]) -> list[Parcel]:
        serials: dict[Parcel, int] = {}
        for parcel in parcels:
            try:
                cover = msgpack.decode(parcel.cover(self._keys), type=Cover)
            except (DamagedError, OSError, DecodeError) as error:
                self._warn_of(parcel, error)
            else:
                serials[parcel] = cover.lineage[-1].serial
        return sorted(serials, key=serials.__getitem__)

    def _take(self, parcel: Parcel) -> None:
        """Its receipt is read even if the disk is full, since that may be what frees it."""
        name, key, outcome = self.peer.name, self.peer.key, _Outcome()
        with closing(parcel.records(self._keys)) as records:
            cover = next(records)
            try:
                opened = ask(self._directory, OpenParcel(name, key, cover), ParcelOpened)
                self._store(records, opened.lacking, outcome)
            except JournalWriteFailedError as error:
                self.failure, opened = error, None
        closed = ask(self._directory, CloseParcel(name, key, cover, outcome.refused), ParcelClosed)
        say(f"took in {counted(outcome.events, 'new event')} from {name}")
        self.shown = closed.shown or self.shown
        if opened is None:
            return
        if outcome.trouble:
            self._warn_of(parcel, outcome.trouble)
        for warning in _warnings(name, opened, outcome, closed):
            say(f"warning: {warning}")
        if not outcome.is_worth_another_try:
            with suppress(OSError):  # If the folder cannot be written, the answer will say so.
                parcel.remove()

    def _store(self, pages: Iterator[bytes], total: int, outcome: _Outcome) -> None:
        peer = self.peer
        with progress_bar(f"from {peer.name}") as show:
            try:
                for page in pages:
                    request = StorePage(peer.name, peer.key, page, outcome.refused)
                    stored = ask(self._directory, request, PageStored)
                    outcome.events += stored.events
                    outcome.faults |= stored.faults
                    outcome.full += stored.full
                    show(outcome.events, total, f"{max(0, total - outcome.events):,} to go")
            except (DamagedError, OSError, UnsupportedError) as error:
                outcome.trouble = error

    def _warn_of(self, parcel: Parcel, error: Exception) -> None:
        if isinstance(error, DamagedError):
            what = str(error)
        else:
            what = f"cannot be read ({getattr(error, 'strerror', None) or str(error).rstrip('.')})"
        name = self.peer.name
        say(f"warning: {parcel} {what}. {name} sends again all that it has no receipt for.")


def _warnings(
    name: str, opened: ParcelOpened, outcome: _Outcome, closed: ParcelClosed
) -> Iterator[str]:
    if closed.lacking:
        yield f"{name} has {counted(closed.lacking, 'more event')}, for the next trip."
    if opened.missed:
        yield (
            f"{name} left out {counted(opened.missed, 'event')} that this node once had. "
            "They are holes until the next trip."
        )
    if opened.gone:
        yield f"{name} no longer has {counted(opened.gone, 'event')} that this node lacks."
    if outcome.full:
        yield f"this node has no room on {', '.join(outcome.full):.300}, so {name} keeps the rest."
    for fault in islice(outcome.faults.values(), _NAMED):
        yield f"refused from {name}: {fault.rstrip('.')}."
