"""Which of a peer's generated ids may have come here before, as given ids.

That is what an import of `tidelog read` makes of them. To hash every generated id that a peer sends
would take most of a catch-up, so the journal notes whose ids were given, and only those are judged.
"""

from collections.abc import Iterable
from zlib import crc32

from msgspec import Struct, msgpack

from ...model.batch import Batch, Control, Entry, Fetched
from ...model.columns import labels_of
from ...model.payload import STEM_LETTERS
from ...model.run import OpenRun
from ...model.state import JournalState
from .dedup import IdWindow

IMPORTS = "imports"

_MOST_CLIENTS = 1024
_AHEAD = 10_000
"""A note covers this many events to come, so that a long import writes few."""


class _Note(Struct, frozen=True, array_like=True):
    """Of one channel. It may name too much, which costs only time."""

    until: int = 0
    """No such id was given after this sequence number."""
    clients: frozenset[int] = frozenset()
    """A small hash of each client that generated one."""


_decode = msgpack.Decoder(_Note).decode


def _clients(tokens: Iterable[str]) -> set[int]:
    stems = {token[:STEM_LETTERS] for token in tokens}
    return {crc32(stem.encode()) % _MOST_CLIENTS for stem in stems}


class Imports:
    """What is committed, and what was added here."""

    def __init__(self, state: JournalState, window: IdWindow) -> None:
        self._records, self._window = state.controls.get(IMPORTS, {}), window
        self._notes: dict[str, _Note] = {}
        self.exist = bool(self._records)
        """If not, `may_include` need not be asked."""

    def add(self, entry: Entry, tokens: Iterable[str]) -> Control | None:
        """`entry` gives ids that `tokens` generated. Returns what must be journalled with it."""
        channel, clients = entry.batch.channel, _clients(tokens)
        note = self._note(channel)
        if entry.last <= note.until and clients <= note.clients:
            return None
        note = self._notes[channel] = _Note(entry.last + _AHEAD, note.clients | clients)
        self.exist = True
        return Control.of(IMPORTS, channel, note)

    def may_include(self, one: Fetched) -> bool:
        if isinstance(one, Batch):
            clients = self._note(one.channel).clients
            return bool(clients and clients & _clients([labels_of(one).token]))
        clients = frozenset().union(*(self._note(channel).clients for channel in one.channels))
        return bool(clients and clients & _clients(OpenRun(one.run).tokens))

    def _note(self, channel: str) -> _Note:
        if channel not in self._notes:
            note = _decode(record) if (record := self._records.get(channel)) else _Note()
            self._notes[channel] = _Note() if self._window.has_passed(note.until) else note
        return self._notes[channel]
