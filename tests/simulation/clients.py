"""Publishers, readers and consumers that run the real client's flows, and keep a ledger."""

import itertools
from contextlib import suppress
from dataclasses import dataclass, field

from simulation.world import Process
from tidelog.client.listings import list_channels
from tidelog.client.protocol import Conversation, Pause, receipts
from tidelog.client.reading import Reading, make_start
from tidelog.model.cursor import OLDEST, Cursor
from tidelog.model.errors import (
    ConflictError,
    CursorExpiredError,
    InvalidCursorError,
    NodeUnavailableError,
    OutcomeUnknownError,
    TidelogError,
)
from tidelog.model.event import Event
from tidelog.model.filter import Filter
from tidelog.model.limits import MAX_NUMBER
from tidelog.model.payload import Payload
from tidelog.transport.messages.client import Done, Trim
from tidelog.transport.sockets.targets import ConnectionLostError

TIME = "2001-01-01T00:00:00Z"
CHANNELS = "orders.eu", "orders.us", "mail"
TYPES = "order.placed", "order.paid", "note"
SUBJECTS = "alice", "bob", None
EVERYTHING = Filter("*")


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
        self._flow, self.done = flow, False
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
    expect: str | None
    began_at: float
    ended_at: float = None
    outcome: str = "unknown"
    receipts: list = None
    error: str = None
    """The code of a rejection."""

    @property
    def stream(self):
        """What `expect` is about."""
        return Filter(self.channel, (), self.events[0].subject)


def publish(client, ledger, publisher, channel, events, expect=None):
    world = client.world
    token = f"{world.random.getrandbits(96):024x}"
    payload = Payload.of(events, token, TIME)
    ids = payload.ids(len(events))
    attempt = Attempt(client.node.name, publisher, channel, token, events, ids, expect, world.now)
    ledger.append(attempt)
    try:
        stored = yield from client.conversation.publish(channel, payload, len(events), expect)
    except OutcomeUnknownError:
        pass
    except ConflictError:
        assert expect, "a publish that expected nothing met a conflict"
        attempt.outcome = "conflict"
    except TidelogError as error:
        assert error.retryable, error
        attempt.outcome, attempt.error = "rejected", error.code
    else:
        attempt.outcome, attempt.receipts = "acknowledged", receipts(ids, stored)
    attempt.ended_at = world.now
    return attempt


def publisher(client, ledger, name, count, pause_s=0.1):
    """Some of its publishes give the last one's ids again, and some expect what it has read."""
    random, numbers = client.world.random, itertools.count()
    attempt = None
    for _ in range(count):
        subjects, expect = SUBJECTS, None
        if attempt and random.random() < (0.1 if attempt.outcome == "acknowledged" else 0.6):
            channel, ids = attempt.channel, attempt.ids
        else:
            channel, given = random.choice(CHANNELS), random.random() < 0.5
            size = random.choice((1, 1, 3))
            ids = [f"{name}.{next(numbers)}" if given else None for _ in range(size)]
            if random.random() < 0.4:
                subjects = [random.choice(SUBJECTS)]
                last = yield from history(client, Filter(channel, (), *subjects), last=1)
                expect = last[-1].cursor if last else OLDEST
        yield Pause(random.random() * pause_s)
        padding = "x" * random.choice((0, 0, 700))
        events = [
            Event(
                [f"{name}:{next(numbers)}", padding],
                id,
                type=random.choice(TYPES),
                subject=random.choice(subjects),
            )
            for id in ids
        ]
        attempt = yield from publish(client, ledger, name, channel, events, expect)


def any_filter(random):
    return Filter(
        random.choice(("*", "*", "orders.*", "*.eu", "mail")),
        random.choice(((), ("order.*",), ("*.paid", "note"), ("order.placed", "note"))),
        random.choice((None, *SUBJECTS)),
    )


@dataclass
class Expiry:
    after: str
    offered: str
    at: float

    def passes(self, event):
        return self.after < event.cursor <= self.offered


@dataclass
class Follower:
    """Reads from the very first event on, whatever happens."""

    filter: Filter = EVERYTHING
    cursor: str = str(Cursor(0, 0))
    events: list = field(default_factory=list)
    expiries: list = field(default_factory=list)
    rest_s: float = 0.0
    """After each page. One that lags reads what has been packed meanwhile."""
    is_latest: bool = False

    def follow(self, client):
        while True:
            start = make_start(self.filter, self.cursor, None, None, None)
            reading = Reading(client.conversation, start, raw=False, latest=self.is_latest)
            try:
                yield from reading.open()
                while True:
                    page = yield from reading.poll(client.world.random.randint(1, 5), 5.0)
                    self.events += page.events
                    self.cursor = page.cursor
                    if self.rest_s:
                        yield Pause(self.rest_s)
            except NodeUnavailableError:
                pass
            except InvalidCursorError:
                self.cursor = Follower.cursor  # The checks will name what was lost, or repeated.
            except CursorExpiredError as expired:
                after, self.cursor = self.cursor, expired.oldest_available_cursor
                self.expiries.append(Expiry(after, self.cursor, client.world.now))


@dataclass
class Consumer:
    """Opens, reads a page and commits, over and over. Some commits are late tries of old ones."""

    name: str
    filter: Filter
    steps: list = field(default_factory=list)
    """Each is `opened`, `committing` or `committed`, and a cursor."""
    commits: list = field(default_factory=list)
    """When each commit was first sent, and its cursor."""

    def position_at(self, time):
        """It had committed no further."""
        return max((cursor for at, cursor in self.commits if at <= time), default="")

    def open(self, client):
        start = make_start(self.filter, None, None, None, OLDEST)
        reading = Reading(client.conversation, start, raw=False, consumer=self.name)
        yield from reading.open()
        self.steps.append(("opened", reading.cursor))
        return reading

    def consume(self, client, pause_s):
        random = client.world.random
        while True:
            yield Pause(random.random() * pause_s)
            try:
                reading = yield from self.open(client)
                yield from self._commit(reading, (yield from self._read(reading)))
                if random.random() < 0.2:
                    commits = [cursor for step, cursor in self.steps if step == "committing"]
                    yield from self._commit(reading, random.choice(commits))
            except TidelogError as error:
                assert error.retryable or isinstance(error, OutcomeUnknownError), error

    def catch_up(self, client):
        while True:
            reading = yield from self.open(client)
            position = reading.cursor
            if (cursor := (yield from self._read(reading, 1000, wait_s=0.1))) == position:
                return
            yield from self._commit(reading, cursor)

    def _read(self, reading, most=5, wait_s=5.0):
        try:
            return (yield from reading.poll(most, wait_s)).cursor
        except CursorExpiredError as expired:
            return expired.oldest_available_cursor

    def _commit(self, reading, cursor):
        place = str(Cursor.parse(cursor))
        self.steps.append(("committing", place))
        self.commits.append((reading.conversation.clock(), place))
        yield from reading.commit(cursor)
        self.steps.append(("committed", place))


def history(client, filter=EVERYTHING, last=None, is_latest=False):
    while True:
        start = make_start(filter, None, None, last, OLDEST)
        reading, events = Reading(client.conversation, start, raw=False, latest=is_latest), []
        with suppress(NodeUnavailableError, CursorExpiredError):
            yield from reading.open(history_only=True)
            while (yield from reading.fetch_history()):
                events += reading.hand_out()
            return events


def latest(client, channel, subject=None):
    events = yield from history(client, Filter(channel, (), subject), is_latest=True)
    return {event.subject: event for event in events}


def trim(client):
    """All that has arrived."""
    client.node.is_trimmed = True
    with suppress(TidelogError):
        yield from client.conversation.request(Trim(MAX_NUMBER), Done)


def channels(client):
    return list_channels(client.conversation)


@dataclass
class Glance:
    filter: Filter
    events: list
    ended_at: float


def glancer(client, glances, pause_s):
    """Reads all that is kept, again and again."""
    world = client.world
    while True:
        yield Pause(world.random.random() * pause_s)
        filter = any_filter(world.random) if world.chance(0.5) else EVERYTHING
        events = yield from history(client, filter)
        glances.append(Glance(filter, events, world.now))
