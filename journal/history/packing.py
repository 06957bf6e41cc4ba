"""Makes one pack out of neighbouring files. It changes nothing that anyone else reads.

The pack is left under a temporary name, synced and read back, for the writer to swap in. Damaged
bytes are never packed: a file that has any stays as it is. Dropped events are left out.
"""

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from ...model.batch import Entry, PeerRun, Run
from ...model.dropped import Dropped
from ...model.errors import JournalCorruptError, UnsupportedError
from ...model.files import FileName, Header, Sealed
from ...model.limits import KIB
from ...model.run import OpenRun, is_small
from ...model.run_maker import RunMaker
from ...model.state import JournalState
from ...model.steps import Steps
from ..disk import Disk, staged
from ..files import corrupt
from ..tail.segment import Segment
from .pack import Pack, PackWriter

_ENTRIES_PER_STEP = 100
_SPARE_BYTES = 32 * KIB
"""Packing leaves this much of a disk to the tail. It is little, since packing makes room."""


@dataclass(slots=True)
class _Stored:
    run: Run
    arrival_ms: int
    """The latest."""
    rest: list[Entry] | None = None
    """If some of its entries were dropped."""


Piece = Entry | _Stored


@dataclass(frozen=True, slots=True)
class Thinning:
    """What a pack leaves out, and what its header says of that."""

    dropped: Dropped = field(default_factory=Dropped)
    shed: int = 0
    made_s: float = 0.0


_WHOLE = Thinning()


class UnpackableError(Exception):
    def __init__(self, name: FileName, cause: JournalCorruptError | UnsupportedError) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause


def pack_name(files: Sequence[Sealed]) -> FileName:
    return FileName(files[0].name.first, files[-1].name.last, is_pack=True)


def pack(
    disk: Disk, files: Sequence[Sealed], summary: JournalState | None, thinning: Thinning = _WHOLE
) -> Steps[None]:
    """Segments of format 1 have no summary yet, so their entries are added to this one."""
    name = pack_name(files)
    pieces = (piece for file in files for piece in _pieces(disk, file, summary, thinning.dropped))
    header, last_seq = files[0].header, files[-1].last_seq
    yield from stage_pack(disk, name, header, last_seq, pieces, _SPARE_BYTES, thinning)


def stage_pack(
    disk: Disk,
    name: FileName,
    header: Header,
    last_seq: int,
    pieces: Iterable[Piece | None],
    spare_bytes: int = 0,
    thinning: Thinning = _WHOLE,
) -> Steps[None]:
    try:
        with closing(disk.open(staged(name.path), "create")) as file:
            writer = PackWriter(file, name)
            for made in _runs(pieces):
                if made:
                    if spare_bytes and disk.free_bytes() < spare_bytes + len(made[0].events):
                        raise OSError(errno.ENOSPC, "No space left on device")
                    writer.add(*made)
                yield
            writer.finish(header, last_seq, thinning.shed, thinning.made_s)
            file.evict()
        yield from _read_back(disk, name)
    except (OSError, UnpackableError):
        with suppress(OSError):
            disk.remove(staged(name.path))
        raise


def _runs(pieces: Iterable[Piece | None]) -> Iterator[tuple[Run, int] | None]:
    """Each with its latest arrival, and None now and then while one fills."""
    maker, arrivals = RunMaker(), list[tuple[int, int]]()

    def dated(runs: list[Run]) -> Iterator[tuple[Run, int]]:
        for run in runs:
            own = [arrival_ms for seq, arrival_ms in arrivals if seq <= run.last]
            del arrivals[: len(own)]
            yield run, max(own)

    for number, piece in enumerate(pieces, 1):
        runs: list[Run] = []
        if isinstance(piece, Entry):
            arrivals.append((piece.seq, piece.arrival_ms))
            runs = maker.add(piece)
        elif piece and piece.rest:
            arrivals += [(entry.seq, entry.arrival_ms) for entry in piece.rest]
            runs = maker.add_rest(piece.run, piece.rest)
        elif piece:
            arrivals.append((piece.run.seq, piece.arrival_ms))
            runs = maker.add_run(piece.run)
        if runs:
            yield from dated(runs)
        elif number % _ENTRIES_PER_STEP == 0 or not isinstance(piece, Entry):
            yield None
    yield from dated(maker.flush())


def _pieces(
    disk: Disk, file: Sealed, summary: JournalState | None, dropped: Dropped
) -> Iterator[Piece | None]:
    """None stands for one that was dropped."""
    try:
        if file.name.is_pack:
            yield from _runs_of(disk, file, dropped)
        else:
            yield from _entries_of(disk, file, summary, dropped)
    except (JournalCorruptError, UnsupportedError) as error:
        raise UnpackableError(file.name, error) from None
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        cause = corrupt(disk, file.name.path, 0, f"it cannot be read ({error.strerror})")
        raise UnpackableError(file.name, cause) from None


def _entries_of(
    disk: Disk, file: Sealed, summary: JournalState | None, dropped: Dropped
) -> Iterator[Piece | None]:
    with Segment(disk, file.name.first) as segment:
        for record in segment.records(segment.first_group(), file.size):
            if record.body is None:
                raise UnsupportedError(f"{file.name.path} has a record of a later release.")
            if isinstance(record.body, Entry):
                if summary is not None:
                    summary.apply(record.body)
                yield None if dropped.hides(record.body) else record.body
            elif isinstance(record.body, PeerRun):
                yield _rest_of(OpenRun(record.body.run), record.body.arrival_ms, dropped)


def _runs_of(disk: Disk, file: Sealed, dropped: Dropped) -> Iterator[Piece | None]:
    with Pack(disk, file.name) as source:
        runs = source.run_list()
        for number, arrival_ms in enumerate(runs.arrivals_ms):
            with source.opened(runs, number) as opened:
                if is_small(opened.run):
                    opened.entries()  # It is about to be joined, and here a fault has a place.
                piece = _rest_of(opened, arrival_ms, dropped)
            yield piece


def _rest_of(opened: OpenRun, arrival_ms: int, dropped: Dropped) -> _Stored | None:
    if isinstance(rest := dropped.rest_of(opened), OpenRun):
        return _Stored(opened.run, arrival_ms)
    return _Stored(opened.run, arrival_ms, rest) if rest else None


def _read_back(disk: Disk, name: FileName) -> Steps[None]:
    try:
        with Pack(disk, name, staged(name.path)) as written:
            runs = written.run_list()
            for number in range(len(runs.offsets)):
                written.run(runs, number)
                yield
    except JournalCorruptError:
        raise OSError(errno.EIO, "what was written did not read back") from None
