"""The events here that were generated the ids which a write gives again.

Generated ids have no digests. So the reader seeks them in the journal, each commit from then on is
watched for them, and the write's own group is searched last.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping

from ...model.batch import Change, Entry, Stored
from ...model.columns import labels_of
from ...model.id_digests import generated_digests, seqs_by_prefix
from ...model.payload import tokens_of
from ...model.run import OpenRun
from ...model.steps import Steps, parts
from ...transport.messages.internal.reader import FindGenerated, IdDigests
from .committed import Committed
from .draft import Draft
from .tasks import Work

_REACH = 1_000_000
_CHANGES_PER_STEP = 20


class Originals:
    """For one write. `ids` are by channel."""

    def __init__(self, ids: dict[str, set[str]]) -> None:
        self._ids = ids
        self._tokens = {channel: tokens_of(own) for channel, own in ids.items()}
        self._committed: dict[bytes, int] = {}
        self._unhashed: list[Entry] = []
        self._draft: Draft | None = None
        self._drafted: dict[bytes, int] = {}
        self._changes_searched = 0

    def seek(self, committed: Committed, asker: str) -> Work[None]:
        for channel, ids in self._ids.items():
            query = FindGenerated(channel, ids, committed.state.head - _REACH)
            found = yield from committed.read(query, IdDigests, asker)
            self._committed |= yield from seqs_by_prefix(found.digests)

    def on_commit(self, stored: list[Stored]) -> None:
        self._unhashed += [entry for one in stored for entry in self._candidates(one)]

    def seqs(self, draft: Draft) -> Steps[Mapping[bytes, int]]:
        """Of those that are committed or in `draft`, under both key and fingerprint."""
        while self._unhashed:
            self._committed |= yield from self._hash(self._unhashed[-1])
            self._unhashed.pop()  # Only now, since a draft may be abandoned at any step.
        if draft is not self._draft:
            self._draft, self._drafted, self._changes_searched = draft, {}, 0
        for changes in parts(draft.changes[self._changes_searched :], _CHANGES_PER_STEP):
            for entry in [entry for change in changes for entry in self._candidates(change)]:
                self._drafted |= yield from self._hash(entry)
            yield
        self._changes_searched = len(draft.changes)
        return ChainMap(self._committed, self._drafted) if self._drafted else self._committed

    def _candidates(self, change: Change) -> Iterator[Entry]:
        if isinstance(change, Entry):
            tokens = self._tokens.get(change.batch.channel)
            if tokens and labels_of(change.batch).token in tokens:
                yield change
        elif isinstance(change, Stored) and (channels := self._tokens.keys() & change.channels):
            run = OpenRun(change.run)
            if any(not self._tokens[channel].isdisjoint(run.tokens) for channel in channels):
                for entry in run.entries():
                    yield from self._candidates(entry)

    def _hash(self, entry: Entry) -> Steps[dict[bytes, int]]:
        digests = yield from generated_digests(entry, self._ids[entry.batch.channel])
        return (yield from seqs_by_prefix(digests))


class Searches:
    """Those of the writes that are not answered yet."""

    def __init__(self, committed: Committed) -> None:
        self._committed = committed
        self._open: set[Originals] = set()

    def begin(self, originals: Originals, asker: str) -> Work[None]:
        self._open.add(originals)
        yield from originals.seek(self._committed, asker)

    def end(self, originals: Originals) -> None:
        self._open.discard(originals)

    def on_commit(self, stored: list[Stored]) -> None:
        for originals in self._open:
            originals.on_commit(stored)
