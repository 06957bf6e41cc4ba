"""Admits local publishes, and makes a client's own retries exact.

A try carries a token, and a head that its client knew before the first try. If the publish was
stored, it was stored after that head, so the broker looks there: in its memory, or else through the
reader. Where neither reaches back far enough, the answer is `outcome_unknown`.
"""

from collections.abc import Callable

from ...model.errors import OutcomeUnknownError
from ...model.filter import check_channel
from ...model.grants import RemoteClient
from ...model.id_marks import fingerprints
from ...model.payload import Payload
from ...model.settings import Settings
from ...model.status import Counters
from ...model.validation import check_payload
from ...transport.envelope import Body
from ...transport.internal import FindPublish, Found
from ...transport.messages import Failure, Publish, Stale, Stored
from .committed import Committed
from .draft import Draft, Fingerprints
from .outbox import Caller, Outbox
from .queue import Write
from .write_path import WritePath

_OUT_OF_REACH = "an earlier try went unanswered, and the journal no longer reaches back to it."


class PublishWrite(Write):
    def __init__(
        self,
        caller: Caller,
        request: Publish,
        payload: Payload,
        prints: Fingerprints,
        counters: Counters,
        now: float,
        timeout_s: float,
    ) -> None:
        super().__init__(caller, len(request.payload), now, timeout_s)
        self.token, self.needs_ids = payload.token, bool(prints)
        self._request, self._payload, self._prints = request, payload, prints
        self._counters = counters

    def join(self, draft: Draft) -> Callable[[], Body] | Body:
        request, committed = self._request, draft.committed
        left_out = draft.duplicates(self._prints) if self._prints else {}
        entry = None
        if len(left_out) < request.count:
            entry = draft.publish(
                request.channel,
                request.count,
                request.payload,
                self._payload,
                self._prints,
                left_out,
            )

        def stored() -> Stored:
            self._counters.published += request.count - len(left_out)
            self._counters.duplicates += len(left_out)
            if entry:
                committed.recent.add(self._payload.token, entry)
            return _receipt(committed, entry.seq if entry else None, left_out)

        # A duplicate of something in this group shares its fate.
        return stored if entry or max(left_out.values()) > committed.state.head else stored()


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

    def publish(
        self, caller: Caller, request: Publish, client: RemoteClient | None, arrived_at: float
    ) -> None:
        settings, committed, since = self._settings, self._committed, request.since
        check_channel(request.channel)
        payload = check_payload(
            request.payload, request.count, settings.max_event_size, settings.max_batch_size
        )
        if client:
            client.check_write(request.channel, payload)
        if waiting := self._path.queue.by_token.get(payload.token):
            waiting.callers[1:] = [caller]
            return
        if stored := committed.recent.find(payload.token):
            self._outbox.reply(caller, _receipt(committed, *stored))
            return
        known = since.seq if since and committed.state.knows(since) else -1
        if known < committed.recent.floor and not request.retry:
            self._outbox.reply(caller, Stale(committed.head()))
            return
        if known < min(committed.recent.floor, self._journal_reach()):
            raise OutcomeUnknownError(_OUT_OF_REACH)
        prints = fingerprints(request.channel, settings.name, payload)
        write = PublishWrite(
            caller,
            request,
            payload,
            prints,
            self._path.counters,
            arrived_at,
            settings.write_timeout,
        )
        self._path.submit(write)
        if known < committed.recent.floor:
            self._look_back(write, FindPublish(request.channel, payload.token, known))

    def _journal_reach(self) -> int:
        """The journal holds every entry after this."""
        gaps = self._committed.state.gaps
        return max(self._committed.floor.state.head, gaps[-1].last if gaps else 0)

    def _look_back(self, write: Write, query: FindPublish) -> None:
        def answered(reply: Body) -> None:
            write.lookups -= 1
            if not isinstance(reply, Found):
                self._path.answer(write, Failure.of(OutcomeUnknownError(_OUT_OF_REACH)))
            elif reply.seq:
                self._path.answer(write, _receipt(self._committed, reply.seq, reply.left_out))

        write.lookups += 1
        self._committed.read(query, answered)
