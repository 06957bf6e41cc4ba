"""Which of a peer's carried files to believe, when they come in any order.

A file shows what its writer had, and the writer may have been restored from a backup since. So an
old file must not undo what a later one showed to be lacking. No clock can order two files, but
their lineages can: a restored node is a new instance, and does not know of the files that it wrote
after the backup. A file that does not descend from the last one heard puts the peer in doubt, until
it shows that it has read a file that was written here since.
"""

from typing import Annotated, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from .limits import MAX_NUMBER

_MOST_INSTANCES = 16

Verdict = Literal["current", "doubtful", "old"]
"""A current file says what the peer has, a doubtful one only what it lacks, an old one nothing."""


class FileId(Struct, frozen=True, array_like=True):
    instance: int
    """Drawn when its writer started."""
    serial: Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
    """Counts the files for one peer, across instances."""
    written_at: float = 0.0
    """By its writer's wall clock."""


Lineage = Annotated[tuple[FileId, ...], Meta(max_length=_MOST_INSTANCES)]
"""The last file of each instance that wrote any, oldest first."""


def _includes(lineage: Lineage, file: FileId) -> bool:
    return any(own.instance == file.instance and own.serial >= file.serial for own in lineage)


def _ending_with(lineage: Lineage, file: FileId) -> Lineage:
    others = [own for own in lineage if own.instance != file.instance]
    return (*others, file)[-_MOST_INSTANCES:]


class Exchange(Struct, frozen=True, array_like=True):
    """The files that have gone between this node and one peer."""

    written: Lineage = ()
    heard: Lineage = ()
    echo: FileId | None = None
    """The peer's last file. Each of ours names it."""
    heard_at: int = 0
    """Our serial when `heard` last changed."""
    doubted_at: int | None = None
    """Our serial when the doubt began."""

    @property
    def _serial(self) -> int:
        return self.written[-1].serial if self.written else 0

    def wrote(self, instance: int, now: float) -> Self:
        file = FileId(instance, self._serial + 1, now)
        return replace(self, written=_ending_with(self.written, file))

    def met(self, instance: int) -> Self:
        """On a link, which shows the peer as it is now."""
        known = next((own for own in self.heard if own.instance == instance), FileId(instance, 0))
        if self.heard[-1:] == (known,):
            return self
        # A peer that never sent a file has no lineage to remember.
        heard = _ending_with(self.heard if self.echo else (), known)
        return replace(self, heard=heard, heard_at=self._serial)

    def read(self, lineage: Lineage, echo: FileId | None, instance: int) -> tuple[Self, Verdict]:
        """`lineage` ends with the file that was read. `instance` is ours."""
        if _includes(self.heard, lineage[-1]):
            return self, "old"
        answered = echo.serial if echo and _includes(self.written, echo) else 0
        doubted_at, written = self.doubted_at, self.written
        if echo and echo.instance == instance and echo.serial > self._serial:
            # The peer was removed and listed again. It would take a lower serial for an old file.
            written = _ending_with(written, echo)
        serial = written[-1].serial if written else 0
        if self.heard and not _includes(lineage, self.heard[-1]):
            doubted_at = None if answered > self.heard_at else serial
        elif doubted_at is not None and answered > doubted_at:
            doubted_at = None
        after = type(self)(written, lineage, lineage[-1], serial, doubted_at)
        return after, "current" if doubted_at is None else "doubtful"
