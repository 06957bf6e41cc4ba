"""Leaves a parcel for each peer.

Room goes first to every peer's cover, since that is its receipt, then to every peer's high
priority, and so on down. What does not fit stays unconfirmed, and goes on a later trip.
"""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from ...model.grants import Peer
from ...model.limits import KIB, MIB
from ...model.policies import PRIORITIES
from ...transport.directory.keys import KeyPair, parse_key
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.carrying import Load, PageRead, ParcelPlanned, PlanParcel, ReadPage
from ..common.access import ask
from ..common.terminal import progress_bar
from .folder import Folder, Parcel
from .sealing import DamagedError
from .writing import ParcelWriter

PAGE_BYTES = MIB
_SMALLEST_PAGE = KIB
_SPARE_SHARE, _MOST_SPARE = 16, 64 * MIB


@dataclass(slots=True)
class Consignment:
    peer: Peer
    plan: ParcelPlanned
    writer: ParcelWriter
    events: int = 0
    left_out: int = 0
    """For want of room."""


class Outgoing:
    def __init__(self, directory: NodeDirectory, keys: KeyPair, folder: Folder) -> None:
        self._directory, self._keys, self._folder = directory, keys, folder
        self.consignments: list[Consignment] = []

    def plan(self, peer: Peer, shown: bytes | None, earlier: list[Parcel]) -> None:
        """Also removes those of our `earlier` parcels that the new one makes needless."""
        key, covers = parse_key(peer.key), dict[Parcel, bytes]()
        for parcel in earlier:
            try:
                if parcel.is_readable:
                    covers[parcel] = parcel.cover(self._keys)
            except DamagedError:
                parcel.remove()
        request = PlanParcel(peer.name, peer.key, shown, list(covers.values()))
        plan = ask(self._directory, request, ParcelPlanned)
        for parcel, is_replaced in zip(covers, plan.replaces):
            if is_replaced:
                parcel.remove()
        self._folder.remove_junk(self._keys.public, key)
        writer = ParcelWriter(self._folder.path, self._keys, key)
        self.consignments.append(Consignment(peer, plan, writer))

    def write(self) -> None:
        """Returns once all that was written is on the device."""
        begun = [own for own in self.consignments if own.writer.append(own.plan.cover)]
        loads = [(own, load) for own in begun for load in own.plan.loads]
        loads.sort(key=lambda pair: PRIORITIES.index(pair[1].priority))
        # Other sites may come after this one, with receipts and alarms of their own.
        spare = min(self._free_bytes() // _SPARE_SHARE, _MOST_SPARE)
        done, total = 0, sum(load.events for _, load in loads)
        with progress_bar("writing") as show:
            for own, load in loads:
                for events in self._write(own, load, 0 if load.priority == "high" else spare):
                    own.events, done = own.events + events, done + events
                    show(done, total, f"{total - done:,} to go")
            show(0, None, "waiting for the device")
            for own in begun:
                own.writer.sync()
            self._folder.sync()

    def _write(self, own: Consignment, load: Load, spare: int) -> Iterator[int]:
        """Yields the number of events in each page. Pages shrink to fit what room is left."""
        after, size, written = 0, PAGE_BYTES, 0
        while size >= _SMALLEST_PAGE:
            request = ReadPage(own.peer.name, own.peer.key, load, after, size, size == PAGE_BYTES)
            read = ask(self._directory, request, PageRead)
            has_room = not spare or self._free_bytes() - len(read.page) >= spare
            if read.events and not (has_room and own.writer.append(read.page)):
                size = min(size, len(read.page)) // 2 if read.events > 1 else 0
                continue
            after, written = read.position, written + read.events
            yield read.events
            if not read.truncated:
                return
        own.left_out += load.events - written

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._folder.path).free
