"""The broker's state machine. It is handed a message, a moment or a turn, and says what to send."""

from collections.abc import Callable
from dataclasses import dataclass

from ...model.arrivals import Reading, corrections
from ...model.batch import Change, Control
from ...model.errors import NodeUnavailableError, TidelogError, WriterQueueFullError
from ...model.grants import RemoteClient
from ...model.settings import Settings
from ...model.state import End, JournalState
from ...model.status import NodeStatus
from ...model.version import VERSION
from ...transport.messages.carrying import CarryReply
from ...transport.messages.client import (
    Copied,
    Done,
    Failure,
    GetStatus,
    Hello,
    Publish,
    Status,
    Synced,
    Welcome,
)
from ...transport.messages.envelope import Body, Envelope
from ...transport.messages.features import FEATURES
from ...transport.messages.internal.broker import Cancel, Join
from ...transport.messages.internal.link import PageTaken
from ...transport.messages.internal.reader import (
    Counted,
    EventsRead,
    FirstsFound,
    FloorMoved,
    Found,
    IdDigests,
    Progress,
    SpansFound,
    Weighed,
)
from ...transport.messages.internal.writer import (
    Appended,
    Configure,
    DroppedPage,
    Fenced,
    NextPage,
    OpenTerm,
    PackingJob,
    Prospects,
    RemovedPage,
    Room,
    StatePage,
    SweepJob,
    TermOpened,
    WriteFailed,
)
from ...transport.messages.peer import Batches
from .committed import Committed, Retention
from .draft import Draft
from .health import Health
from .outbox import OWNER, Caller, Outbox, Send
from .questions import Questions
from .report import add_channels, describe_waits
from .services import Services
from .space import Limits
from .tasks import Signal, Tasks, Work
from .write_path import Journal, WritePath

BUSY_TICK_S = 0.01
IDLE_TICK_S = 0.4

_REPLIES = (
    Done
    | Failure
    | Counted
    | EventsRead
    | Batches
    | Found
    | IdDigests
    | Progress
    | FloorMoved
    | Status
    | Synced
    | Copied
    | SpansFound
    | FirstsFound
    | Weighed
    | Prospects
    | CarryReply
)


@dataclass(frozen=True, slots=True)
class Surroundings:
    """All that the broker can sense."""

    monotonic: Callable[[], float]
    wall: Callable[[], float]
    """Recorded, and the start of stamps. No timeout depends on it."""
    local_room: Callable[[], int] = lambda: 1
    """How many more bytes may wait for local clients to read them."""
    local_connections: int = 1000
    problems: Callable[[], list[str]] = list
    uptime: Callable[[], float] | None = None
    """If it is not the monotonic clock."""


class Broker:
    def __init__(self, settings: Settings, epoch: int, surroundings: Surroundings) -> None:
        self._settings, self._epoch, self._surroundings = settings, epoch, surroundings
        self._clock = surroundings.monotonic
        self._outbox = Outbox(surroundings.local_room)
        self._tasks = Tasks(self._outbox, self._clock)
        self._questions = Questions(self._outbox, self._tasks)
        journal = Journal(self._term_request, self._new_draft, self._commit)
        self._path = WritePath(settings, epoch, self._outbox, self._tasks, journal)
        self._health = Health(settings, self._path)
        self._retention, self._limits = Retention(), Limits(self._tasks)
        self._uptime = surroundings.uptime or surroundings.monotonic
        self._clock_offset_s: float | None = None
        self._arriving = JournalState()
        """The state, until its last page has come from the writer."""
        self._opened = Signal(self._tasks, "the journal to be opened")
        self._early_bytes = 0
        self._services: Services | None = None
        self._draining = False

    @property
    def is_ready(self) -> bool:
        return self._services is not None

    @property
    def has_work(self) -> bool:
        """Whether `work` should be called, as soon as no message is waiting."""
        return self._tasks.has_work

    def drain(self) -> bool:
        """Takes no more writes. Returns whether all that it took have been answered."""
        self._draining = True
        return self._path.is_drained

    def tick_s(self, now: float) -> float:
        """How long the shell may wait for a message before it calls `tick`."""
        if not self._path.is_at_rest:
            return BUSY_TICK_S
        return min(max(self._tasks.next_deadline - now, BUSY_TICK_S), IDLE_TICK_S)

    def handle(self, address: bytes, envelope: Envelope) -> list[Send]:
        body, client = envelope.body, envelope.client
        if isinstance(body, Appended):
            self._path.on_appended(body)
        elif isinstance(body, Publish) or not self._handle_actor(address, envelope.id, body):
            caller = Caller(address, envelope.id, client.key if client else OWNER)
            try:
                self._handle_request(caller, body, client, self._clock())
            except TidelogError as error:
                self._outbox.fail(caller, error)
        return self._sends()

    def gone(self, address: bytes) -> list[Send]:
        """Its writes go on, because its next try may be waiting for one of them."""
        self._tasks.withdraw_all(address)
        return self._sends()

    def work(self) -> list[Send]:
        self._tasks.work()
        return self._sends()

    def tick(self, now: float) -> list[Send]:
        self._path.tick(now)
        self._tasks.tick(now)
        if self._services and not self._draining:
            self._health.tick(now)
        return self._sends()

    def _sends(self) -> list[Send]:
        self._path.advance()
        return self._outbox.take()

    # Other actors

    def _handle_actor(self, address: bytes, id: int, body: Body) -> bool:
        """Returns False if the message is a request instead."""
        match body:
            case _ if isinstance(body, _REPLIES):
                self._questions.answered(address, id, body)
            case Join():
                self._on_join(address, body)
            case StatePage(term, part):
                if term == self._path.term and not self._services:
                    self._arriving.merge(part)
                self._outbox.tell("writer", NextPage())
            case RemovedPage():
                self._on_removed(body)
            case DroppedPage():
                self._on_dropped(body)
            case Configure() | Room() if address != self._outbox.address_of("writer"):
                pass  # A writer that has been replaced is heard late, and would have the last word.
            case Configure():
                self._limits.configure(body.roster)
            case Room():
                self._limits.on_room(body)
            case TermOpened():
                self._clock_offset_s = body.clock_offset_s
                if self._path.on_term_opened(body) and not self._services:
                    self._open(body.end)
            case PackingJob(term) | SweepJob(term):
                if term == self._path.term and self._services:
                    self._services.upkeep.on_job(body)
            case WriteFailed():
                self._path.on_write_failed(body)
            case Fenced():
                self._path.on_fenced(body)
            case Cancel():
                self._tasks.withdraw(address, body.id)
            case PageTaken():
                self._outbox.page_taken(body.size)
            case _:
                return False
        return True

    def _on_join(self, address: bytes, join: Join) -> None:
        before = self._outbox.address_of(join.role)
        if not self._outbox.joined(join.role, address, join.at):
            return
        if before:
            self._tasks.withdraw_all(before)
        if join.role == "writer":
            if roster := self._limits.roster:
                self._outbox.tell("writer", Configure(roster))
            self._path.open_term()
        elif join.role == "peer-link" and self._services:
            self._services.backfill.link_joined()
        self._questions.ask_again(join.role)

    def _on_removed(self, page: RemovedPage) -> None:
        self._outbox.tell("writer", NextPage())
        if (pages := self._retention.add(page)) and self._services:
            self._services.on_removal(pages)

    def _on_dropped(self, page: DroppedPage) -> None:
        self._outbox.tell("writer", NextPage())
        self._retention.add_dropped(page)
        if self._services:
            self._outbox.tell("reader", page)
            self._services.on_dropped(page.part)

    def _open(self, end: End) -> None:
        outbox, tasks, questions = self._outbox, self._tasks, self._questions
        settings, most_polls = self._settings, self._surroundings.local_connections * 7 // 8
        committed = Committed(self._arriving, end, self._retention, settings, outbox, questions)
        self._services = Services(
            settings, committed, self._path, outbox, tasks, questions, self._limits, most_polls
        )
        self._opened.give()

    # The write path's view of the journal

    def _term_request(self, term: int) -> OpenTerm:
        if self._services is None:
            self._arriving = JournalState()
        end = self._services.committed.end if self._services else None
        known = self._retention
        return OpenTerm(term, end, known.oldest_segment, known.floor, known.dropped.serial)

    def _new_draft(self) -> Draft:
        assert self._services
        committed, ids = self._services.committed, self._services.ids.window
        arrival_ms = int(self._surroundings.wall() * 1000)
        clock: list[Control] = []
        if self._clock_offset_s is not None:
            clock_ms = int((self._uptime() + self._clock_offset_s) * 1000)
            now = Reading(committed.state.head + 1, arrival_ms, clock_ms)
            clock = corrections(committed.readings, now)
        return Draft(committed.state, ids, self._epoch, self._settings.name, arrival_ms, clock)

    def _commit(self, changes: list[Change], end: End) -> None:
        assert self._services
        self._services.commit(changes, end)

    # Requests

    def _handle_request(
        self, caller: Caller, body: Body, client: RemoteClient | None, arrived_at: float
    ) -> None:
        services = self._services
        if isinstance(body, Hello):
            head = services.committed.head() if services else None
            self._outbox.reply(caller, Welcome(VERSION, head, FEATURES))
        elif isinstance(body, GetStatus):
            self._tasks.serve(caller, "status", self._status(body, client))
        elif self._draining:
            raise NodeUnavailableError("the node is stopping.")
        elif services:
            services.serve(caller, body, client, arrived_at)
        else:
            self._tasks.serve(caller, "request", self._hold(caller, body, client, arrived_at))

    def _hold(
        self, caller: Caller, body: Body, client: RemoteClient | None, arrived_at: float
    ) -> Work[None]:
        size = len(body.payload) if isinstance(body, Publish) else 0
        if size and self._early_bytes and self._early_bytes + size > self._settings.queue_size:
            raise WriterQueueFullError("the node is starting, and its queue is full. Try again.")
        self._early_bytes += size
        try:
            # Any later, and a write would time out for want of the time that it spent here.
            deadline = arrived_at + self._settings.write_timeout / 2
            if not (self._services or (yield from self._opened.wait(deadline))):
                cause = self._path.rejections.problem or "the writer is still opening the journal"
                raise NodeUnavailableError(f"the node is starting: {cause}.")
        finally:
            self._early_bytes -= size
        self._tasks.hand_over(caller)
        self._handle_request(caller, body, client, arrived_at)

    def _status(self, request: GetStatus, client: RemoteClient | None) -> Work[Status]:
        status, services, now = (
            NodeStatus(self._settings.name, VERSION),
            self._services,
            self._clock(),
        )
        problems = self._health.problems(now) + self._surroundings.problems()
        if self._draining:
            problems.append("the node is stopping")
        if services:
            status.head = str(services.committed.head())
            problems += services.problems(now)
        elif not problems:
            problems.append("the journal is not open yet")
        status.healthy = not problems
        if client is None:
            path = self._path
            status.problems, status.queue_bytes = problems, path.queue.bytes
            status.counters = path.counters
            status.waits = describe_waits(self._tasks.requests(), path.queue, now)
        elif problems:
            status.problems = ["the node has a problem, which its owner can see"]
        if services is None:
            return Status(status)
        if client is None and not request.after:
            yield from services.add_outlook(status)
        return (yield from add_channels(status, services.committed, request, client))
