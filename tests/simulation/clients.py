"""Publishers and subscribers that run the real client's flows, and keep a ledger."""

import itertools
from dataclasses import dataclass

from simulation.world import Process
from tidelog.client.protocol import Conversation, Pause, receipts
from tidelog.client.reading import Reading, make_filter, make_start
from tidelog.model.errors import (
    CursorExpiredError,
    NodeUnavailableError,
    OutcomeUnknownError,
    TidelogError,
)
from tidelog.model.event import Event
from tidelog.model.payload import Payload
from tidelog.transport.sockets.targets import ConnectionLostError

TIME = "2001-01-01T00:00:00Z"


class Client(Process):
    """Drives one flow, as the real drivers do."""

    def __init__(self, node, timeout_s=1.5):
        super().__init__(node.world)
        self.node = node
        self.conversation = Conversation(timeout_s, self.world.clock)
        self.done = False
        self.result = None
        self._end = None
        self._ids = itertools.count(1)
        self._awaited = None

    def begin(self, flow):
        self._flow = flow
        self.after(0, self._advance, flow.send, None)
        return self

    def finish(self, flow, seconds=30):
        self.begin(flow)
        assert self.world.run(seconds, lambda: self.done), "a client never got its answer"
        return self.result

    def _advance(self, resume, value):
        self._awaited = None
        try:
            step = resume(value)
        except StopIteration as finished:
            self.done, self.result = True, finished.value
            return
        if isinstance(step, Pause):
            self.after(step.seconds + 1e-6, self._advance, self._flow.send, None)
            return
        self._end = self._end or self.node.dial(self, self._on_message, self.hang_up)
        if self._end is None:
            self.after(0, self._advance, self._flow.throw, NodeUnavailableError("no node."))
            return
        self._awaited = id = next(self._ids)
        self._end.send(id, step.request)
        self.after(max(0, step.deadline - self.world.now) + 0.1, self._time_out, id)

    def _on_message(self, envelope):
        if envelope.id == self._awaited:
            self._advance(self._flow.send, envelope.body)

    def _time_out(self, id):
        if id == self._awaited:
            self.hang_up()

    def hang_up(self):
        if self._end:
            self._end.close()
            self._end = None
            if self._awaited:
                self._advance(self._flow.throw, ConnectionLostError())


@dataclass
class Attempt:
    """One call to publish. Its events' data is unique to it, even where their ids are not."""

    node: str
    publisher: str
    channel: str
    token: str
    events: list
    ids: list
    outcome: str = "unknown"
    receipts: list = None


def publish(client, ledger, publisher, channel, events):
    token = f"{client.world.random.getrandbits(96):024x}"
    payload = Payload.of(events, token, TIME)
    attempt = Attempt(client.node.name, publisher, channel, token, events, payload.ids(len(events)))
    ledger.append(attempt)
    try:
        stored = yield from client.conversation.publish(channel, payload, len(events))
    except OutcomeUnknownError:
        pass
    except TidelogError as error:
        assert error.retryable, error
        attempt.outcome = "rejected"
    else:
        attempt.outcome, attempt.receipts = "acknowledged", receipts(attempt.ids, stored)
    return attempt


def publisher(client, ledger, name, count, channels=("a", "b"), pause_s=0.1):
    random, numbers = client.world.random, itertools.count()
    attempt = None
    for _ in range(count):
        yield Pause(random.random() * pause_s)
        if attempt and random.random() < (0.1 if attempt.outcome == "acknowledged" else 0.6):
            channel, ids = attempt.channel, attempt.ids
        else:
            channel, given = random.choice(channels), random.random() < 0.5
            size = random.choice((1, 1, 3))
            ids = [f"{name}.{next(numbers)}" if given else None for _ in range(size)]
        padding = "x" * random.choice((0, 0, 700))
        events = [Event([f"{name}:{next(numbers)}", padding], id, subject=name) for id in ids]
        attempt = yield from publish(client, ledger, name, channel, events)


def follower(client, seen, channel="*"):
    """Adds to `seen` each event, and for each expiry the cursors that it jumps between."""
    after = f"1{0:015d}-{0:016x}"
    while True:
        start = make_start(make_filter(channel, None, None), after, None, None, None)
        reading = Reading(client.conversation, start, raw=False)
        try:
            yield from reading.open()
            while True:
                page = yield from reading.poll(client.world.random.randint(1, 5), 5.0)
                seen += page.events
                after = page.cursor
        except NodeUnavailableError:
            pass
        except CursorExpiredError as expired:
            seen.append((after, expired.oldest_available_cursor))
            after = expired.oldest_available_cursor


def history(client):
    while True:
        start = make_start(make_filter("*", None, None), "0", None, None, None)
        reading = Reading(client.conversation, start, raw=False)
        try:
            yield from reading.open(history_only=True)
            events = []
            while (yield from reading.fetch_history()):
                events += reading.hand_out()
        except (NodeUnavailableError, CursorExpiredError):
            continue
        return events
