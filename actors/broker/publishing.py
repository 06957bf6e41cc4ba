"""Admits local publishes, and makes a client's own retries exact.

A try carries a token, and a head that its client knew before the first try. If the publish was
stored, it was stored after that head, so the broker looks there: in its memory, or else through the
reader. Where neither reaches back far enough, the answer is `outcome_unknown`.
"""

from collections.abc import Callable, Collection

from ...model.batch import Change
from ...model.consumers import DEAD_PREFIX
from ...model.errors import NodeUnavailableError, OutcomeUnknownError, TidelogError
from ...model.filter import check_channel
from ...model.grants import RemoteClient
from ...model.id_digests import fingerprints, seqs_by_key
from ...model.limits import MAX_BATCH_BYTES
from ...model.payload import Payload
from ...model.settings import Settings
from ...model.validation import check_payload
from ...transport.messages.client import Failure, Publish, Stale, Stored
from ...transport.messages.envelope import Body
from ...transport.messages.internal import FindGenerated, FindLast, FindPublish, Found, IdDigests
from .catalog import Catalog
from .committed import Committed, as_failure
from .draft import Draft
from .expectation import Expectation
from .outbox import Caller, Outbox
from .queue import Write
from .write_path import WritePath

_OUT_OF_REACH = "an earlier try went unanswered, and the journal no longer reaches back to it."
_GENERATED_REACH = 1_000_000


class PublishWrite(Write):
    def __init__(
        self,
        caller: Caller,
        request: Publish,
        payload: Payload,
        path: WritePath,
        settings: Settings,
        now: float,
    ) -> None:
        super().__init__(caller, len(request.payload), now, settings.write_timeout)
        self.request, self.payload, self._path = request, payload, path
        self._name = settings.name
        self._prints = fingerprints(request.channel, settings.name, payload)
        self.token, self.needs_ids = payload.token, request.retry or bool(self._prints)
        self.earlier_tokens: Collection[str] = ()
        if self._prints and settings.dedup_ids:
            self.earlier_tokens = payload.earlier_tokens() or ()
        self.generated: dict[bytes, int] = {}
        """Those of its ids that earlier publishes generated, as far as `looked_until`."""
        self.looked_until = 0
        self.refusal: Failure | None = None
        """The catalog's. It waits for dedup, so that what is already stored is never rejected."""
        self.expectation: Expectation | None = None

    def join(self, draft: Draft) -> Callable[[], Body] | Body:
        request, committed, counters = self.request, draft.committed, self._path.counters
        if self.earlier_tokens and self._is_overtaken(committed):
            return Failure.of(NodeUnavailableError("an earlier try with these ids is undecided."))
        prints = self._prints
        if request.retry or self.token in committed.recent.superseded:
            # This try may have been so long on its way that its ids were given again meanwhile.
            prints = fingerprints(request.channel, self._name, self.payload.with_ids(request.count))
        left_out = draft.duplicates(prints, self.generated) if prints else {}
        entry = None
        if len(left_out) < request.count:
            if self.refusal:
                return self.refusal
            if self.expectation and (conflict := self.expectation.judge(draft)):
                return conflict
            entry = draft.publish(request, self.payload, self._prints, left_out)

        def stored() -> Stored:
            counters.published += request.count - len(left_out)
            counters.duplicates += len(left_out)
            if entry:
                committed.recent.add(self.payload.token, entry, self.earlier_tokens)
            return _receipt(committed, entry.seq if entry else None, left_out)

        # A duplicate of something in this group shares its fate.
        return stored if entry or max(left_out.values()) > committed.state.head else stored()

    def _is_overtaken(self, committed: Committed) -> bool:
        for token in self.earlier_tokens:
            seq, _ = committed.recent.find(token) or (0, None)
            if seq > self.looked_until or token in self._path.queue.by_token:
                return True
        return False


def _receipt(committed: Committed, seq: int | None, left_out: dict[int, int] | None) -> Stored:
    cursor = committed.state.cursor
    stored = Stored(committed.head(), cursor(seq) if seq else None)
    if left_out:
        stored.duplicates = {offset: cursor(original) for offset, original in left_out.items()}
    return stored


class Publishing:
    def __init__(
        self, settings: Settings, committed: Committed, path: WritePath, outbox: Outbox
    ) -> None:
        self._settings, self._committed, self._path = settings, committed, path
        self._outbox = outbox
        self.catalog = Catalog(committed.state, settings.catalog == "strict")
        self._expecting: list[PublishWrite] = []

    def publish(
        self, caller: Caller, request: Publish, client: RemoteClient | None, arrived_at: float
    ) -> None:
        settings, committed, since = self._settings, self._committed, request.since
        check_channel(request.channel)
        limits = settings.max_event_size, settings.max_batch_size
        if is_dead := request.is_dead and request.channel.startswith(DEAD_PREFIX):
            limits = MAX_BATCH_BYTES, MAX_BATCH_BYTES
        payload = check_payload(request.payload, request.count, *limits)
        if client:
            client.check_write(request.channel, payload)
        if waiting := self._path.queue.by_token.get(payload.token):
            waiting.callers[1:] = [caller]
            return
        if stored := committed.recent.find(payload.token):
            self._outbox.reply(caller, _receipt(committed, *stored))
            return
        known = since.seq if since and committed.state.knows(since) else -1
        if known < committed.recent.reach and not request.retry:
            self._outbox.reply(caller, Stale(committed.head()))
            return
        if known < min(committed.recent.reach, self._journal_reach()):
            raise OutcomeUnknownError(_OUT_OF_REACH)
        refusal = None if is_dead else self._apply_catalog(request, payload)
        write = PublishWrite(caller, request, payload, self._path, settings, arrived_at)
        write.refusal = refusal
        if refusal and not write.needs_ids:
            raise refusal.error()
        if request.expect is not None:
            write.expectation = Expectation(
                request.channel, payload, request.expect, committed.state
            )
        self._path.submit(write)
        if write.expectation:
            self._look_for_last(write, write.expectation)
        if known < committed.recent.reach:
            self._look_back(write, FindPublish(request.channel, payload.token, known))
        if write.earlier_tokens:
            self._look_for_generated(write)

    def _apply_catalog(self, request: Publish, payload: Payload) -> Failure | None:
        try:
            if self.catalog.stamp(payload):
                request.payload = payload.encode()
                check_payload(request.payload, request.count, MAX_BATCH_BYTES, MAX_BATCH_BYTES)
        except TidelogError as error:
            return Failure.of(error)
        return None

    def _journal_reach(self) -> int:
        """The journal holds every entry after this."""
        gaps = self._committed.state.gaps
        return max(self._committed.retained.removed.head, gaps[-1].last if gaps else 0)

    def _look_back(self, write: Write, query: FindPublish) -> None:
        def answered(reply: Body) -> None:
            write.lookups -= 1
            if not isinstance(reply, Found):
                self._path.answer(write, Failure.of(OutcomeUnknownError(_OUT_OF_REACH)))
            elif reply.seq:
                self._path.answer(write, _receipt(self._committed, reply.seq, reply.left_out))

        write.lookups += 1
        self._committed.read(query, answered)

    def _look_for_generated(self, write: PublishWrite) -> None:
        """Generated ids have no digests, so one that is given again is sought in the journal."""

        def answered(reply: Body) -> None:
            write.lookups -= 1
            if isinstance(reply, IdDigests):
                write.generated = seqs_by_key(reply.digests)
            else:
                self._path.answer(write, as_failure(reply))

        write.lookups += 1
        write.looked_until = self._committed.state.head
        after = write.looked_until - _GENERATED_REACH
        query = FindGenerated(write.request.channel, set(write.earlier_tokens), after)
        self._committed.read(query, answered)

    def _look_for_last(self, write: PublishWrite, expectation: Expectation) -> None:
        def answered(reply: Body) -> None:
            write.lookups -= 1
            if isinstance(reply, Found):
                expectation.last = max(expectation.last, reply.seq or 0)
            else:
                self._path.answer(write, as_failure(reply))

        write.lookups += 1
        self._expecting = [write, *(other for other in self._expecting if not other.answered)]
        self._committed.read(FindLast(expectation.filter, 1, self._committed.state.head), answered)

    def on_commit(self, changes: list[Change]) -> None:
        if self._expecting:
            self._expecting = [write for write in self._expecting if not write.answered]
            for write in self._expecting:
                assert write.expectation
                write.expectation.last = write.expectation.last_after(changes)
