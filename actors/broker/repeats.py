"""Finds the events in a peer's page that this node has already delivered, from another origin."""

from contextlib import suppress

from ...model.batch import Batch, Entry
from ...model.columns import NodePayload
from ...model.errors import JournalCorruptError, UnsupportedError
from ...model.id_digests import Fingerprints, fingerprints, generated_fingerprints
from ...model.payload import tokens_of
from ...model.ranges import Span
from ...model.steps import Steps
from .dedup import GivenIds
from .draft import Draft
from .originals import Originals, Searches
from .queue import PEERS
from .tasks import Work


class Repeats:
    """For one page. Batches are hashed beforehand where that is possible, to keep groups quick."""

    def __init__(self, ids: GivenIds, searches: Searches) -> None:
        self._ids, self._searches = ids, searches
        self.hashed = 0
        self.given: dict[int, Fingerprints] = {}
        """By the batch's place in the page."""
        self._generated: dict[Span, Fingerprints] = {}
        self._earlier_tokens: dict[int, set[str]] = {}
        self._given_again: dict[str, set[str]] = {}
        self._originals: Originals | None = None

    def hash_given(self, place: int, batch: Batch, payload: NodePayload) -> Steps[None]:
        self.given[place] = yield from fingerprints(batch.channel, batch.origin_name, payload)
        self.hashed += len(self.given[place])
        if self._ids.capacity and (ids := payload.ids_given_again()):
            self._earlier_tokens[place] = tokens_of(ids)
            self._given_again.setdefault(batch.channel, set()).update(ids)

    def hash_generated(self, batch: Batch) -> Steps[Fingerprints]:
        if batch.span not in self._generated:
            self._generated[batch.span] = yield from generated_fingerprints(batch)
            self.hashed += batch.count
        return self._generated[batch.span]

    def prepare(self) -> Work[None]:
        if self.hashed:
            yield from self._ids.wait_until_loaded()
        if self._given_again:
            self._originals = Originals(self._given_again)
            # What cannot be read here must not stop a link, which may be bringing its refill.
            with suppress(JournalCorruptError, UnsupportedError):
                yield from self._searches.begin(self._originals, PEERS)

    def hide_given(self, draft: Draft, entry: Entry, place: int) -> Steps[None]:
        originals = (yield from self._originals.seqs(draft)) if self._originals else {}
        visible = yield from draft.hide_known(entry, self.given[place], originals)
        yield from draft.remember(entry, visible, self._earlier_tokens.get(place, ()))

    def hide_generated(self, draft: Draft, entry: Entry) -> Steps[None]:
        yield from draft.hide_known(entry, (yield from self.hash_generated(entry.batch)), {})

    def end(self) -> None:
        if self._originals:
            self._searches.end(self._originals)
