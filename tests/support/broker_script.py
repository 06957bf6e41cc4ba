"""A `Broker` with no sockets: each step hands it one thing, and returns all that came out."""

from tidelog.actors.broker.core import Broker, Surroundings
from tidelog.actors.broker.outbox import FENCE, SUPERVISOR
from tidelog.actors.broker.questions import UPKEEP
from tidelog.model.batch import Batch, Entry
from tidelog.model.cursor import Cursor
from tidelog.model.event import Event
from tidelog.model.payload import Payload
from tidelog.model.settings import Settings
from tidelog.model.stamps import stamped
from tidelog.model.state import End, JournalState
from tidelog.transport.messages.client import GetStatus, Publish
from tidelog.transport.messages.envelope import decode, encode
from tidelog.transport.messages.internal.broker import Join
from tidelog.transport.messages.internal.writer import Append, Appended, StatePage, TermOpened

EPOCH = 100
"""The first group's id is one more."""
END = End(1, 0)
START = Cursor(0, 0)


def payload(token, *events):
    return Payload.of(events or [Event()], token, "2001-01-01T00:00:00Z").encode()


def publish(token, *events, channel="c", since=START, **options):
    return Publish(channel, len(events) or 1, payload(token, *events), since, **options)


def entry(seq, request, first=None, publisher=""):
    first = first or seq
    stamp = stamped(first)  # The wall clock stands at zero, so stamps only count.
    batch = Batch(request.channel, EPOCH, "a", first, request.count, request.payload, extras=stamp)
    return Entry(seq, EPOCH, 0, batch, publisher=publisher)


def at(seq):
    return Cursor(seq, EPOCH)


class BrokerScript:
    """What comes out is a list of (to, id, body). Tasks run until they rest, unless told not to."""

    def __init__(self, state=None, is_open=True, local_connections=1000, **settings):
        self.now, self.room, self.is_working = 0.0, 1 << 30, True
        self.pace_s = 0.0
        around = Surroundings(self._clock, lambda: 0.0, lambda: self.room, local_connections)
        self.broker = Broker(Settings(name="a", **settings), EPOCH, around)
        for role in ("writer", "reader", "peer-link"):
            self.hear(role, 0, Join(role, 0.0))
        if is_open:
            self.opening = self.open(state or JournalState())

    def _clock(self):
        self.now += self.pace_s
        return self.now

    def open(self, state):
        for part in state.pages():
            self.hear("writer", 0, StatePage(1, part))
        sends = self.hear("writer", 0, TermOpened(1, END))
        # Its first question to the reader is for an index. Left unanswered, it is the last such.
        return [send for send in sends if send[0] != "reader" or send[2].asker != UPKEEP]

    def hear(self, address, id, body, client=None):
        return self._out(self.broker.handle(address.encode(), decode(encode(id, body, client))))

    def gone(self, address):
        return self._out(self.broker.gone(address.encode()))

    def tick(self, after_s):
        self.now += after_s
        return self._out(self.broker.tick(self.now))

    def work(self):
        return self._copied(self.broker.work())

    def commit(self, sends):
        """Has the writer report the group among `sends`."""
        (append,) = [body for _, _, body in sends if isinstance(body, Append)]
        return self.hear("writer", 0, Appended(append.term, append.group, END))

    def change(self, request, client=None):
        """The reply to a request that writes, whether or not it had to."""
        sends = self.hear("owner", 1, request, client)
        ((_, _, reply),) = self.commit(sends) if sends[0][0] == "writer" else sends
        return reply

    def status(self):
        ((_, _, status),) = self.hear("owner", 99, GetStatus())
        return status.part

    def _out(self, sends):
        sends = self._copied(sends)
        while self.is_working and self.broker.has_work:
            sends += self.work()
        return sends

    def _copied(self, sends):
        names = {FENCE: "fence", SUPERVISOR: "audit"}
        return [
            (names.get(s.address, s.address.decode()), s.id, decode(encode(0, s.body)).body)
            for s in sends
        ]
