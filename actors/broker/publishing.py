"""Admits local publishes, and makes a client's own retries exact.

A try carries a token, and a head that its client knew before the first try. If the publish was
stored, it was stored after that head, so the broker looks there: in its memory, or else through the
reader. Where neither reaches back far enough, the answer is `outcome_unknown`.
"""

from collections.abc import Collection
from typing import ClassVar

from ...model.batch import Entry
from ...model.columns import NodePayload, select
from ...model.consumers import DEAD_PREFIX
from ...model.cursor import OLDEST
from ...model.data import split_array
from ...model.errors import (
    InvalidEventError,
    NodeUnavailableError,
    OutcomeUnknownError,
    TidelogError,
)
from ...model.filter import Filter, check_channel
from ...model.grants import RemoteClient
from ...model.id_digests import Fingerprints, fingerprints
from ...model.limits import MAX_BATCH_BYTES, MAX_EXTENSIONS
from ...model.payload import ABSENT, tokens_of
from ...model.settings import Settings
from ...model.steps import Steps
from ...model.validation import check_payload, check_size
from ...transport.messages.client import Done, Failure, Publish, Stale, Stored
from ...transport.messages.envelope import Body
from ...transport.messages.internal.reader import FindLast, FindLatest, FindPublish, Found
from .catalog import Catalog
from .committed import Committed
from .dedup import GivenIds, RecentPublishes, Token
from .draft import Draft
from .expectation import Expectation, Expectations
from .full import FullChannels
from .originals import Originals, Searches
from .outbox import Caller
from .questions import WRITES
from .queue import ID_WEIGHT, Write
from .tasks import Work
from .write_path import WritePath

_OUT_OF_REACH = "an earlier try went unanswered, and the journal no longer reaches back to it."
_KEY_LETTERS = 16
"""Enough of a key that nobody can make another that starts alike."""


class Publishing:
    """What all publishes share."""

    def __init__(
        self,
        settings: Settings,
        committed: Committed,
        ids: GivenIds,
        searches: Searches,
        catalog: Catalog,
        path: WritePath,
        full: FullChannels,
    ) -> None:
        self.full, self.space, self.searches = full, full.space, searches
        self.settings, self.committed, self.ids = settings, committed, ids
        self.catalog, self.counters, self._path = catalog, path.counters, path
        self.recent = RecentPublishes(committed.state.head)
        self.undecided: dict[Token, list[Caller]] = {}
        """Who waits for each publish that is under way. A second try joins the first."""
        self.expectations = Expectations()

    def publish(
        self, caller: Caller, request: Publish, client: RemoteClient | None, arrived_at: float
    ) -> None:
        check_channel(request.channel)
        if client:
            client.check_write(request.channel)
        request.is_dead &= request.channel.startswith(DEAD_PREFIX)
        limit = MAX_BATCH_BYTES if request.is_dead else self.settings.max_batch_size
        check_size(request.payload, request.count, limit)
        callers, timeout_s = [caller], self.settings.write_timeout
        proposal = _Publish(self, request, client, callers)
        self._path.submit(Write(proposal, callers, caller.key, arrived_at, timeout_s))

    def receipt(self, seq: int | None, left_out: dict[int, int] | None) -> Stored:
        cursor = self.committed.state.cursor
        stored = Stored(self.committed.head(), cursor(seq) if seq else None)
        if left_out:
            stored.duplicates = {offset: cursor(original) for offset, original in left_out.items()}
        return stored


class _Publish:
    name: ClassVar[str] = "publish"

    _payload: NodePayload

    def __init__(
        self, node: Publishing, request: Publish, client: RemoteClient | None, callers: list[Caller]
    ) -> None:
        self._node, self._request, self._client, self._callers = node, request, client, callers
        self.weight = len(request.payload)
        self._token: Token | None = None
        self._refusal: Failure | None = None
        """The catalog's. It waits for dedup, so that what is already stored is never rejected."""
        self._expectation: Expectation | None = None
        self._given: Fingerprints = []
        self._all: Fingerprints | None = None
        """With the generated ids too, for a try so late that they may have been given since."""
        self._earlier_tokens: Collection[Token] = ()
        self._originals: Originals | None = None
        self._looked_until = 0
        self._entry: Entry | None = None
        self._left_out: dict[int, int] = {}

    # Before it lines up

    def prepare(self) -> Work[Body | None]:
        node, request = self._node, self._request
        limit = MAX_BATCH_BYTES if request.is_dead else node.settings.max_event_size
        checking = check_payload(request.payload, request.count, limit, MAX_EXTENSIONS)
        payload = self._payload = yield from checking
        if self._client:
            self._client.check_subjects(payload)
        token = Token(self._callers[0].key[:_KEY_LETTERS], request.channel, payload.token)
        if reply := (yield from self._find_earlier_try(token)):
            return reply
        if not request.is_dead and node.catalog.applies:
            yield from self._apply_catalog()
        if payload.id != ABSENT or request.retry:
            yield from self._prepare_ids(token)
        elif self._refusal:
            return self._refusal
        if node.space.is_tight:
            yield from node.space.prepare(request.channel, len(request.payload))
        if request.expect is not None:
            yield from self._look_for_last(request.expect)
        return None

    def _find_earlier_try(self, token: Token) -> Work[Body | None]:
        node, since = self._node, self._request.since
        state, reach = node.committed.state, node.recent.reach
        if waiting := node.undecided.get(token):
            waiting[1:] = [self._callers.pop()]
            return Done()
        if stored := node.recent.find(token):
            return node.receipt(*stored)
        known = since.seq if since and state.knows(since) else -1
        if known < reach and not self._request.retry:
            return Stale(node.committed.head())
        self._token, node.undecided[token] = token, self._callers
        if known >= reach:
            return None
        if known < max(node.committed.retention.floor, state.gaps[-1].last if state.gaps else 0):
            raise OutcomeUnknownError(_OUT_OF_REACH)
        query = FindPublish(token.channel, token.text, token.key, known)
        try:
            found = yield from node.committed.read(query, Found, WRITES)
        except TidelogError:
            raise OutcomeUnknownError(_OUT_OF_REACH) from None
        if not found.seq and known < node.committed.retention.gone(token.channel).reach:
            raise OutcomeUnknownError(_OUT_OF_REACH)
        return node.receipt(found.seq, found.left_out) if found.seq else None

    def _apply_catalog(self) -> Steps[None]:
        try:
            if (yield from self._node.catalog.stamp(self._payload)):
                self._request.payload = self._payload.encode()
                check_size(self._request.payload, self._request.count, MAX_BATCH_BYTES)
                self.weight = len(self._request.payload)
        except TidelogError as error:
            self._refusal = Failure.of(error)

    def _prepare_ids(self, token: Token) -> Work[None]:
        node, channel = self._node, self._request.channel
        self._given = yield from fingerprints(channel, node.settings.name, self._payload)
        if self._request.retry:
            yield from self._fingerprint_all()
        self.weight += ID_WEIGHT * len(self._all or self._given)
        yield from node.ids.wait_until_loaded()
        if self._given and node.settings.dedup_ids and (ids := self._payload.ids_given_again()):
            yield None
            self._earlier_tokens = [Token(token.key, channel, text) for text in tokens_of(ids)]
            self._looked_until = node.committed.state.head
            self._originals = Originals({channel: ids})
            yield from node.searches.begin(self._originals, WRITES)

    def _fingerprint_all(self) -> Steps[None]:
        payload, name = self._payload.with_ids(self._request.count), self._node.settings.name
        self._all = yield from fingerprints(self._request.channel, name, payload)

    def _look_for_last(self, expect: str) -> Work[None]:
        committed, channel = self._node.committed, self._request.channel
        subject, *others = set(self._payload.subject)
        if others:
            raise InvalidEventError("with expect, all events of a batch must have one subject.")
        expected = 0 if expect == OLDEST else committed.state.resolve(expect)
        expectation = self._expectation = Expectation(channel, subject, expected)
        self._node.expectations.add(expectation)
        query: FindLast | FindLatest = FindLast(
            Filter(channel, (), subject), 1, committed.state.head
        )
        if subject is not None and self._node.space.limits.rules.of(channel).latest:
            query = FindLatest(channel, subject, committed.state.head)
        found = yield from committed.read(query, Found, WRITES)
        expectation.last = max(expectation.last, found.seq or 0)

    # In its turn

    def join(self, draft: Draft) -> Steps[Body | None]:
        self._entry = None
        if self._earlier_tokens and self._is_overtaken():
            return Failure.of(NodeUnavailableError("an earlier try with these ids is undecided."))
        if self._all is None and self._token in self._node.recent.superseded:
            yield from self._fingerprint_all()
        if prints := self._all or self._given:
            generated = (yield from self._originals.seqs(draft)) if self._originals else {}
            self._left_out = yield from draft.duplicates(prints, generated)
        if len(self._left_out) == self._request.count:
            # A duplicate of something in this group shares its fate.
            return None if max(self._left_out.values()) > draft.state.head else self.committed()
        if self._refusal:
            return self._refusal
        if expectation := self._expectation:
            if draft.last_seq(expectation.channel, expectation.subject):
                return None  # So does a conflict with this very group.
            if expectation.last != expectation.expected:
                return Failure.of(expectation.conflict(draft.state))
        # What is set aside has been stored once, and its consumer could not go on without it.
        if self._node.space.is_tight and not self._request.is_dead:
            channel, size = self._request.channel, len(self._request.payload)
            if error := self._node.space.refusal(channel, size, draft.bytes.get(channel, 0)):
                self._node.counters.channel_full += 1
                self._node.full.add(channel, size, is_needed=False)
                return Failure.of(error)
        yield from self._add_to(draft)
        return None

    def _is_overtaken(self) -> bool:
        for token in self._earlier_tokens:
            seq, _ = self._node.recent.find(token) or (0, None)
            if seq > self._looked_until or token in self._node.undecided:
                return True
        return False

    def _add_to(self, draft: Draft) -> Steps[None]:
        """Its duplicates are cut out, so no peer ever sees them."""
        request, prints, left_out = self._request, self._given, self._left_out
        count, encoded = request.count, request.payload
        if left_out:
            kept = [offset for offset in range(count) if offset not in left_out]
            places = dict(zip(kept, range(count)))
            prints = [(places[offset], print) for offset, print in prints if offset in places]
            yield
            encoded = yield from select(self._payload, split_array(self._payload.data), kept)
        entry = self._entry = draft.publish(request.channel, count - len(left_out), encoded)
        assert self._token
        entry.left_out, entry.publisher = left_out, self._token.key
        if prints:
            yield from draft.remember(entry, prints, [own.text for own in self._earlier_tokens])

    def committed(self) -> Body:
        node, entry, left_out = self._node, self._entry, self._left_out
        if entry is None and len(left_out) < self._request.count:
            assert self._expectation
            return Failure.of(self._expectation.conflict(node.committed.state))
        node.counters.published += self._request.count - len(left_out)
        node.counters.duplicates += len(left_out)
        if entry and self._token:
            node.recent.add(self._token, entry, self._earlier_tokens)
        return node.receipt(entry.seq if entry else None, left_out)

    def ended(self) -> None:
        if self._token:
            del self._node.undecided[self._token]
        if self._originals:
            self._node.searches.end(self._originals)
        if self._expectation:
            self._node.expectations.remove(self._expectation)
