"""The files of a journal, as its actors speak of them."""

from msgspec import Struct

FOLDER = "journal"


class FileName(Struct, frozen=True, order=True, array_like=True, gc=False):
    first: int
    last: int
    """The numbers of the segments that it holds."""
    is_pack: bool = False
    edition: int = 0
    """Of a pack that may lack dropped events: how many drops there had been."""

    @property
    def path(self) -> str:
        if self.is_pack:
            edition = f"-{self.edition}" if self.edition else ""
            return f"{FOLDER}/{self.first:012d}-{self.last:012d}{edition}.pack"
        return f"{FOLDER}/{self.first:012d}.seg"


class Header(Struct, frozen=True, array_like=True):
    """How a file begins. A pack has that of its first segment."""

    number: int
    head: int
    """The last sequence number before this file."""
    previous_size: int
    previous_arrival_ms: int
    """The size of the segment before, and its latest arrival by the wall clock."""
    opened_s: float
    """By the journal's own clock, which no step of the wall clock moves."""


class Sealed(Struct, frozen=True, array_like=True):
    """A file of the history."""

    name: FileName
    header: Header
    last_seq: int
    size: int
    arrival_ms: int
    closed_s: float
    shed: int = 0
    """Of a pack: the weight of the dropped events that it lacks..."""
    made_s: float = 0.0
    """...and when it was made."""
