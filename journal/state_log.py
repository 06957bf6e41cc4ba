"""The journal's state, written in proportion to what changes.

The log holds two snapshots, and summaries. A summary is what some segments did to the state. So the
state is its snapshot plus the summaries after it, and what retention has removed is the other
snapshot plus the summaries of the files that are gone. Moving the floor writes nothing here.

A roll appends one summary. When the log has doubled it is rewritten, with new snapshots and one
summary for each file. Drops are appended too, and become one when it is rewritten.

Nothing else holds consumers or the catalog for long, so there are two copies, and each mends the
other.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from copy import copy

import msgspec

from ..model.compression import compress, decompress
from ..model.dropped import Dropped
from ..model.errors import JournalCorruptError
from ..model.files import FileName
from ..model.limits import KIB, MAX_NUMBER
from ..model.state import JournalState
from .disk import Disk, read_whole, write_whole
from .files import corrupt
from .record import BadRecordError, Kind, StatePart, encode_group, read_records

COPIES = "state", "state.copy"

_SALT = 0x57A7E
_SLACK_BYTES = 16 * KIB


def part(kind: Kind, first: int, last: int, state: JournalState | Dropped) -> StatePart:
    return StatePart(kind, first, last, compress(msgspec.msgpack.encode(state)))


def dropped_part(dropped: Dropped) -> StatePart:
    return part("dropped", dropped.serial, 0, dropped)


def _state(stored: StatePart) -> JournalState:
    return msgspec.msgpack.decode(decompress(stored.state, 1 << 40), type=JournalState)


class StateLog:
    def __init__(self, parts: Iterable[StatePart] = ()) -> None:
        self.encoded = bytearray()
        self.through = -1
        """The last segment that the state is known after."""
        self._removed = self._snapshot = StatePart("removed", 0, -1, b"")
        self._summaries: dict[int, StatePart] = {}
        self._drops: tuple[StatePart, ...] = ()
        self._last_drop_at: int | None = None
        """If the log ends with a drop."""
        self._rewrite_at = 0
        self._stale = set(COPIES)
        """Those that may differ from `encoded`."""
        for one in parts:
            self._add(one)

    @classmethod
    def read(cls, disk: Disk, path: str, through: int) -> "StateLog":
        """As much of one copy as is whole, less any summary of a roll that was not completed."""
        log = cls()
        with suppress(FileNotFoundError, BadRecordError), closing(disk.open(path)) as file:
            for record in read_records(file, _SALT, 0, file.size()):
                if not isinstance(record.body, StatePart) or record.body.last > through:
                    break
                log._add(record.body)
        return log

    @classmethod
    def open(cls, disk: Disk, newest: int) -> "StateLog":
        """Of the copies that have the state before segment `newest`, the one with most drops."""
        logs = [cls.read(disk, path, newest - 1) for path in COPIES]
        if whole := [log for log in logs if log.through == newest - 1]:
            return max(whole, key=lambda log: log.drops)
        raise logs[0].corrupt(disk, COPIES[0])

    def corrupt(self, disk: Disk, path: str) -> JournalCorruptError:
        return corrupt(disk, path, len(self.encoded), "the state is damaged or missing")

    def _add(self, one: StatePart) -> None:
        self._last_drop_at = len(self.encoded) if one.kind == "dropped" else None
        self.encoded += encode_group([one], 0, _SALT, len(self.encoded))
        if one.kind == "removed":
            self._removed = one
        elif one.kind == "dropped":
            self._drops += (one,)
        elif one.kind == "state":
            self._snapshot, self.through = one, one.last
            self._rewrite_at = 2 * len(self.encoded) + _SLACK_BYTES
        else:
            self._summaries[one.first] = one
            if self._snapshot.state and one.first == self.through + 1:
                self.through = one.last

    # What it says

    @property
    def removed_through(self) -> int:
        return self._removed.last

    @property
    def is_long(self) -> bool:
        return len(self.encoded) > self._rewrite_at

    @property
    def drops(self) -> int:
        return self._drops[-1].first if self._drops else 0

    def dropped(self, most: int = MAX_NUMBER) -> Dropped:
        """The first `most` drops, or more if a rewrite has made them one."""
        dropped = Dropped()
        for one in self._drops:
            if dropped.serial >= most:
                break
            dropped.merge(msgspec.msgpack.decode(decompress(one.state, 1 << 40), type=Dropped))
        return dropped

    def state(self) -> JournalState:
        state = _state(self._snapshot)
        for summary in self.summaries(self._snapshot.last + 1, self.through) or ():
            state.absorb(summary)
        return state

    def removed(self, oldest: int) -> JournalState | None:
        """What the segments before `oldest` held. None if some of them have no summary."""
        summaries = self.summaries(self._removed.last + 1, oldest - 1)
        if summaries is None or not self._removed.state:
            return None
        removed = _state(self._removed)
        for summary in summaries:
            removed.absorb(summary.contents())
        return removed

    def summaries(self, first: int, last: int) -> list[JournalState] | None:
        chain = self._chain(first, last)
        return None if chain is None else list(map(_state, chain))

    def covers(self, first: int, last: int) -> bool:
        return self._chain(first, last) is not None

    def _chain(self, first: int, last: int) -> list[StatePart] | None:
        """The summaries of exactly these segments, if there are such."""
        chain = []
        while first <= last and (summary := self._summaries.get(first)):
            chain.append(summary)
            first = summary.last + 1
        return chain if first == last + 1 else None

    # Changing it. Each gives a new log, which counts once it is saved.

    def with_part(self, one: StatePart) -> "StateLog":
        """A drop, or the summary of the segment that is being sealed."""
        log = copy(self)
        log.encoded, log._summaries = self.encoded.copy(), self._summaries.copy()
        log._add(one)
        return log

    def rewritten(
        self,
        removed: Sequence[StatePart],
        files: Sequence[FileName],
        state: StatePart | None = None,
        added: StatePart | None = None,
    ) -> "StateLog":
        """`added` is a summary of segments that had none. A new `state` lets summaries merge."""
        snapshot = state or self._snapshot
        summaries = {one.first: one for one in self._summaries.values() if one.last > snapshot.last}
        older: list[StatePart] = []
        for name in files:
            if added and added.first <= name.first <= added.last:
                older += [added] if name.first == added.first else []
            elif chain := self._chain(name.first, name.last):
                is_old = name.last <= snapshot.last
                if is_old and (len(chain) > 1 or name.last > self._snapshot.last):
                    chain = [_merged(chain)]
                older += [one for one in chain if one.first not in summaries]
        return StateLog([*removed, *older, snapshot, *summaries.values()])

    def save(self, disk: Disk, before: "StateLog | None" = None) -> None:
        """`before` is what the copies were, if this only adds to it."""
        for path in COPIES:
            if before is None or path in before._stale:
                write_whole(disk, path, bytes(self.encoded))
                continue
            try:
                with closing(disk.open(path, "write")) as file:
                    file.write(len(before.encoded), bytes(self.encoded[len(before.encoded) :]))
                    file.truncate(len(self.encoded))
                    file.sync()
            except FileNotFoundError:
                write_whole(disk, path, bytes(self.encoded))
        self._stale = set()

    def distrust_copies(self) -> None:
        """Before a rewrite, which may fail between the two."""
        self._stale = set(COPIES)

    def mend(self, disk: Disk) -> list[str]:
        """Makes both copies begin with this log, if there is room. Returns those that did not."""
        mended = []
        for path in COPIES:
            if not (read_whole(disk, path) or b"").startswith(self.encoded):
                mended.append(path)
                try:
                    write_whole(disk, path, bytes(self.encoded))
                except OSError:
                    continue
            elif self._last_drop_at is not None:
                self._sync_last_drop(disk, path, self._last_drop_at)
            self._stale.discard(path)
        return mended

    def _sync_last_drop(self, disk: Disk, path: str, offset: int) -> None:
        """Its writer may have died before the sync, or that failed and left it in the cache."""
        with suppress(OSError), closing(disk.open(path, "write")) as file:
            file.write(offset, bytes(self.encoded[offset:]))
            file.sync()


def _merged(chain: list[StatePart]) -> StatePart:
    merged = JournalState()
    for one in chain:
        merged.absorb(_state(one).contents())
    return part("summary", chain[0].first, chain[-1].last, merged)
