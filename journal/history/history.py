"""The sealed files and their state, as the writer keeps them.

Invariant: the state log can say what every file holds, and what retention has removed. The one
exception is a segment of format 1 that is not packed yet, for which the checkpoints say both.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress

from msgspec.structs import replace

from ...model.dropped import Dropped, Gone, gone
from ...model.files import FOLDER, FileName, Header, Sealed
from ...model.state import JournalState
from ..disk import Disk, staged
from ..files import corrupt, list_all, without_leftovers
from ..record import StatePart
from ..state_log import COPIES, StateLog, dropped_part, part
from ..tail.segment import Segment
from .pack import Pack, open_file
from .packing import pack_name
from .wear import Wear


def read_sealed(disk: Disk, names: Sequence[FileName], tail: Header) -> list[Sealed]:
    """Checks that each is there in its full length."""
    files, following = [], tail
    for name in reversed(names):
        with open_file(disk, name) as opened:
            size, arrival_ms = following.previous_size, following.previous_arrival_ms
            made = 0, 0.0
            if isinstance(opened, Pack):
                size, arrival_ms, made = (
                    opened.size,
                    opened.arrival_ms,
                    (opened.shed, opened.made_s),
                )
            if (found := opened.file.size()) < size:
                raise corrupt(disk, name.path, found, f"the file should be {size} bytes long")
        files.append(
            Sealed(name, opened.header, following.head, size, arrival_ms, following.opened_s, *made)
        )
        following = opened.header
    return files[::-1]


class History:
    def __init__(self, disk: Disk, files: list[Sealed], tail: Segment) -> None:
        self._disk, self.files, self._newest = disk, files, tail.number
        self._staged: str | None = None
        self.bytes = sum(file.size for file in files)
        self.log = StateLog() if tail.has_checkpoint else StateLog.open(disk, tail.number)
        self.removed = self.log.removed(self.oldest) or self._checkpoint(self.oldest)
        """All that retention has removed. It only grows."""
        self.dropped = self.log.dropped()
        if any(file.name.edition > self.dropped.serial for file in files):
            raise self.log.corrupt(disk, COPIES[0])
        self.has_ragged = any(own.is_ragged for own in self.dropped.channels.values())
        self.drops: list[Dropped] = []
        """Each new one, until the broker has been told."""
        self.changes = 0
        """To files and drops."""
        self._wear: dict[FileName, Wear] = {}

    @property
    def oldest(self) -> int:
        return self.files[0].name.first if self.files else self._newest

    def has_summary(self, file: Sealed) -> bool:
        return file.name.is_pack or self.log.covers(file.name.first, file.name.last)

    def contents(self, file: Sealed) -> JournalState:
        """All that it has ever held. Nothing, if it has no summary."""
        contents = JournalState()
        for summary in self.log.summaries(file.name.first, file.name.last) or ():
            contents.absorb(summary.contents())
        return contents

    def _checkpoint(self, number: int) -> JournalState:
        with Segment(self._disk, number) as segment:
            return segment.checkpoint()[0].contents()

    def mend(self) -> list[str]:
        """Returns the copies of the state log that were behind, damaged or missing."""
        return self.log.mend(self._disk) if self.log.through >= 0 else []

    # Sealing

    def record(self, summary: JournalState, state: JournalState) -> StateLog:
        """Saves the summary of the tail. Pass the result to `add` once the tail has a successor."""
        own = part("summary", self._newest, self._newest, summary)
        if self.log.through >= 0:
            log = self.log.with_part(own)
            log.save(self._disk, self.log)
        else:
            snapshot = part("state", 0, self._newest, state)
            log = StateLog([*self._removed_parts(), own, snapshot])
            log.save(self._disk)
        return log

    def add(self, file: Sealed, log: StateLog, state: JournalState) -> None:
        """`state` is that after `file`."""
        self.files.append(file)
        self.changes += 1
        self.log, self._newest, self.bytes = log, file.name.last + 1, self.bytes + file.size
        if log.is_long:
            with suppress(OSError):  # It can wait until there is room.
                self._rewrite(state=part("state", 0, file.name.last, state))

    def _removed_parts(self, more: Dropped | None = None) -> list[StatePart]:
        drops = [dropped_part(own) for own in (self.dropped, more) if own and own.serial]
        return [part("removed", 0, self.oldest - 1, self.removed), *drops]

    def _rewrite(
        self,
        state: StatePart | None = None,
        added: StatePart | None = None,
        drop: Dropped | None = None,
    ) -> None:
        # Summaries follow the files, so those must stay as they are.
        self._disk.sync_folder(FOLDER)
        names = [file.name for file in self.files]
        log = self.log.rewritten(self._removed_parts(drop), names, state, added)
        self.log.distrust_copies()
        log.save(self._disk)
        self.log = log

    def _do_without_checkpoints(self) -> None:
        """Call it before a segment goes whose checkpoint may be all that says what was removed."""
        if not self.log.covers(self.log.removed_through + 1, self.oldest - 1):
            self._rewrite()

    # Dropping

    def gone(self, channel: str) -> Gone:
        return gone(channel, self.removed, self.dropped)

    def drop(self, dropped: Dropped, places: Iterable[int] = ()) -> None:
        """`places` has a sequence number in each file that loses events."""
        dropped.serial = self.dropped.serial + 1
        log = self.log.with_part(dropped_part(dropped))
        try:
            log.save(self._disk, self.log)
        except OSError:
            self.log.distrust_copies()
            raise
        self.log = log
        self._note_drop(dropped)
        lasts = [file.last_seq for file in self.files]
        for at in {bisect_left(lasts, seq) for seq in places} - {len(lasts)}:
            self._wear.pop(self.files[at].name, None)
        if log.is_long:
            with suppress(OSError):
                self._rewrite()

    def _note_drop(self, dropped: Dropped) -> None:
        self.dropped.merge(dropped)
        self.has_ragged |= any(own.is_ragged for own in dropped.channels.values())
        self.drops.append(dropped)
        self.changes += 1

    def wear(self, file: Sealed) -> Wear:
        if file.name not in self._wear:
            self._wear[file.name] = Wear.of(self.contents(file), self.dropped, file.shed)
        return self._wear[file.name]

    def knows_wear(self, file: Sealed) -> bool:
        return file.name in self._wear

    def shed_by(self, files: Sequence[Sealed]) -> int:
        """The weight that one pack in their place would be without."""
        together = JournalState()
        for file in files if self.dropped.held else ():
            together.absorb(self.contents(file))
        return Wear.of(together, self.dropped, 0).shed

    # Packing

    def expect_staged(self, replaced: Sequence[Sealed]) -> None:
        """Clears away what an abandoned job may have left."""
        if self._staged:
            self._disk.remove(self._staged)
        self._staged = staged(pack_name(replaced).path)

    def give_up_staged(self) -> bool:
        """Frees the space of a pack that the reader is making, whose job then fails."""
        if self._staged:
            with (
                suppress(FileNotFoundError),
                closing(self._disk.open(self._staged, "write")) as file,
            ):
                self._disk.remove(self._staged)
                file.truncate(0)
                return True
        return False

    def swap(self, replaced: Sequence[Sealed], summary: JournalState | None, path: str) -> None:
        """Puts a staged pack in place of its sources, unless retention has come by meanwhile."""
        name, names = pack_name(replaced), [file.name for file in self.files]
        start = names.index(replaced[0].name) if replaced[0].name in names else len(names)
        if self.files[start : start + len(replaced)] != list(replaced):
            self._disk.remove(path)
            return
        if summary is not None:
            summary.head = replaced[-1].last_seq
            self._add_summary(name, summary)
        else:
            self._do_without_checkpoints()
        if self.dropped.held:
            if replaced[0].name == replace(name, edition=self.dropped.serial):
                self.drop(Dropped())  # The new pack needs a name of its own.
            name = replace(name, edition=self.dropped.serial)
        with Pack(self._disk, name, path) as pack:
            times = pack.arrival_ms, replaced[-1].closed_s, pack.shed, pack.made_s
            packed = Sealed(name, pack.header, pack.last_seq, pack.size, *times)
        self._disk.rename(path, name.path)
        self._forget(replaced)
        self.files[start : start + len(replaced)] = [packed]
        self.bytes += packed.size - sum(file.size for file in replaced)
        self._disk.sync_folder(FOLDER)
        for file in replaced:
            self._disk.remove(file.name.path)

    def _add_summary(self, name: FileName, summary: JournalState) -> None:
        drop = Dropped(self.dropped.serial + 1)
        for channel, tally in summary.channels.items():
            drop.channels[channel] = self.gone(channel)
            drop.channels[channel].inherited_bytes += tally.bytes
        self._rewrite(added=part("summary", name.first, name.last, summary.contents()), drop=drop)
        self._note_drop(drop)

    def _forget(self, files: Sequence[Sealed]) -> None:
        self.changes += 1
        for file in files:
            self._wear.pop(file.name, None)

    # Removing

    def removal(self, count: int) -> tuple[int, list[JournalState] | JournalState]:
        """How many of the `count` oldest files can go in one step, and what `remove` then needs."""
        if not self.has_summary(self.files[0]):
            count = next((n for n in range(count) if self.has_summary(self.files[n])), count)
            return count, self._checkpoint(self.files[count - 1].name.last + 1)
        count = next((n for n in range(count) if not self.has_summary(self.files[n])), count)
        self._do_without_checkpoints()
        summaries = self.log.summaries(self.oldest, self.files[count - 1].name.last)
        if summaries is None:
            raise self.log.corrupt(self._disk, "state")
        return count, summaries

    def remove(self, count: int, contents: list[JournalState] | JournalState) -> None:
        if isinstance(contents, JournalState):
            for channel, tally in self.removed.channels.items():  # A checkpoint counts no bytes.
                contents.channels.get(channel, tally).bytes = tally.bytes
            self.removed = contents
        else:
            for summary in contents:
                self.removed.absorb(summary.contents())
        self.bytes -= sum(file.size for file in self.files[:count])
        self._forget(self.files[:count])
        del self.files[:count]

    def leftovers(self) -> list[str]:
        """Files below the floor, and those that a pack replaced."""
        found = list_all(self._disk)
        kept = {name for name in without_leftovers(found) if name.last >= self.oldest}
        return [name.path for name in found if name not in kept]

    def remove_staged(self) -> None:
        for name in self._disk.list(FOLDER):
            if name.endswith(staged(".pack")):
                self._disk.remove(f"{FOLDER}/{name}")
