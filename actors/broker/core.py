"""The broker's state machine: it hands each message to the part that owns it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ...model.batch import Change, Control
from ...model.catalog import CATALOG, catalog_of, check_catalog_change
from ...model.errors import NodeUnavailableError, TidelogError, WriterQueueFullError
from ...model.settings import Settings
from ...model.version import VERSION
from ...transport.messages.catalog import GetCatalog, SetType, Types
from ...transport.messages.client import (
    Done,
    Failure,
    GetPeers,
    GetStatus,
    Hello,
    Locate,
    Poll,
    Publish,
    Status,
    Sync,
    Synced,
    Trim,
    Welcome,
)
from ...transport.messages.consumers import ConsumerRequest
from ...transport.messages.envelope import Body, Envelope, refuse
from ...transport.messages.features import FEATURES
from ...transport.messages.internal import (
    Appended,
    CommittedEnd,
    Counted,
    EventsRead,
    Fenced,
    FloorMoved,
    Follow,
    Found,
    GetCommittedEnd,
    IdDigests,
    IndexRecent,
    Join,
    Retained,
    Store,
    TermOpened,
    WriteFailed,
)
from ...transport.messages.peer import Ask, Batches
from .backfill import Backfill
from .committed import Committed
from .consumers import NamedConsumers
from .control_write import ControlWrite
from .delivery import Delivery
from .draft import Draft
from .outbox import Caller, Outbox
from .publishing import Publishing
from .report import report
from .write_path import Clocks, WritePath

BUSY_TICK_S = 0.01
IDLE_TICK_S = 0.4

_HOUSEKEEPING_S = 1.0
_MAX_EARLY_REQUESTS = 4096
_REPLIES = (
    Done,
    Failure,
    Counted,
    EventsRead,
    Batches,
    Found,
    IdDigests,
    FloorMoved,
    Status,
    Synced,
)


@dataclass(frozen=True, slots=True)
class _Services:
    """The parts that can exist only once the writer has reported what is committed."""

    committed: Committed
    publishing: Publishing
    delivery: Delivery
    backfill: Backfill
    consumers: NamedConsumers


class Broker:
    def __init__(
        self,
        settings: Settings,
        epoch: int,
        send: Callable[[bytes, int, Body], object],
        clocks: Clocks,
    ) -> None:
        self._settings, self._clock = settings, clocks.monotonic
        self._outbox = Outbox(send, clocks.monotonic)
        self._path = WritePath(settings, epoch, self._outbox, clocks, self._on_commit)
        self._services: _Services | None = None
        self._early: deque[tuple[Caller, Envelope, float]] = deque()
        """Requests that came before the writer's first report."""
        self._housekeeping_at = 0.0
        self._indexed_head = -1
        self._is_reading = False
        self._draining = False

    @property
    def is_ready(self) -> bool:
        return self._services is not None

    def drain(self) -> bool:
        """Takes no more writes. Returns whether all that it took have been answered."""
        self._draining = True
        return self._path.is_idle

    def tick_s(self, now: float) -> float:
        """How long the shell may wait for a message before it calls `tick`."""
        services = self._services
        if not services or self._path.wants_ticks:
            return BUSY_TICK_S
        return BUSY_TICK_S if services.delivery.next_deadline < now + IDLE_TICK_S else IDLE_TICK_S

    def handle(self, address: bytes, envelope: Envelope) -> None:
        body = envelope.body
        if isinstance(body, Appended):
            self._path.on_appended(body)
            if self._services:
                self._services.backfill.wake()
        elif isinstance(body, Publish) or not self._handle_actor(address, envelope):
            self._handle_request(Caller(address, envelope.id), envelope, self._clock())
        self._path.advance()

    def _handle_actor(self, address: bytes, envelope: Envelope) -> bool:
        """Returns False if the message is a request instead."""
        match body := envelope.body:
            case Join(role, at):
                if not self._outbox.joined(role, address, at):
                    return True
                if role == "writer":
                    self._path.open_term()
                elif role == "peer-link" and self._services:
                    self._services.backfill.link_joined()
            case TermOpened():
                if self._path.on_term_opened(body):
                    self._on_report(body.retained)
            case WriteFailed():
                self._path.on_write_failed(body)
            case Fenced():
                self._path.on_fenced(body)
            case Retained():
                self._on_retained(body)
            case _ if isinstance(body, _REPLIES):
                self._outbox.answered(address, envelope.id, body)
            case _:
                return False
        return True

    def _handle_request(self, caller: Caller, envelope: Envelope, arrived_at: float) -> None:
        body, services = envelope.body, self._services
        try:
            if isinstance(body, Hello):
                head = services.committed.head() if services else None
                self._outbox.reply(caller, Welcome(VERSION, head, FEATURES))
            elif isinstance(body, GetStatus):
                status = report(self._settings.name, self._path, envelope.client)
                self._outbox.reply(caller, Status(status))
            elif self._draining:
                raise NodeUnavailableError("the node is stopping.")
            elif services:
                self._serve(services, caller, envelope, arrived_at)
            else:
                self._hold(caller, envelope, arrived_at)
        except TidelogError as error:
            self._outbox.fail(caller, error)

    def _serve(self, services: _Services, caller: Caller, envelope: Envelope, now: float) -> None:
        body, client = envelope.body, envelope.client
        if isinstance(body, Publish):
            services.publishing.publish(caller, body, client, now)
            return
        if client and isinstance(body, Poll | Locate):
            body.filter = client.narrow(body.filter)
        match body:
            case Poll():
                services.delivery.poll(caller, body)
            case Locate():
                services.publishing.catalog.check_filter(body.filter)
                services.delivery.locate(caller, body)
            case Follow() if self._outbox.is_from("peer-link", caller.address):
                services.backfill.follow(caller, body)
            case Store() if self._outbox.is_from("peer-link", caller.address):
                services.backfill.store(caller, body, now)
            case Ask():
                services.backfill.serve(caller, body)
            case GetCommittedEnd():
                self._outbox.reply(caller, CommittedEnd(services.committed.end))
            case GetPeers() | Sync() | Trim():
                self._pass_on(caller, body)
            case _ if isinstance(body, ConsumerRequest):
                services.consumers.handle(caller, body, client)
            case SetType(type, entry):
                check_catalog_change(services.committed.state, type, entry)

                def decide(draft: Draft) -> Body:
                    draft.set_control(Control.of(CATALOG, type, entry))
                    return Done()

                self._path.submit(ControlWrite(caller, decide, now, self._settings.write_timeout))
            case GetCatalog():
                self._outbox.reply(caller, Types(catalog_of(services.committed.state)))
            case _:
                self._outbox.reply(caller, refuse(body))

    def _pass_on(self, caller: Caller, body: GetPeers | Sync | Trim) -> None:
        self._outbox.ask(
            "writer" if isinstance(body, Trim) else "peer-link",
            body,
            lambda reply: self._outbox.reply(caller, reply),
            body.timeout_s if isinstance(body, Sync) else 0.0,
        )

    # Before the first report

    def _hold(self, caller: Caller, envelope: Envelope, now: float) -> None:
        if isinstance(envelope.body, Publish):
            held = sum(
                len(e.body.payload) for _, e, _ in self._early if isinstance(e.body, Publish)
            )
            if held and held + len(envelope.body.payload) > self._settings.queue_size:
                raise WriterQueueFullError(
                    "the node is starting, and its queue is full. Try again."
                )
        if len(self._early) >= _MAX_EARLY_REQUESTS:
            raise NodeUnavailableError("the node is still starting.")
        self._early.append((caller, envelope, now))

    def _expire_early(self, now: float) -> None:
        while self._early and now - self._early[0][2] > self._settings.write_timeout:
            caller, envelope, _ = self._early.popleft()
            if isinstance(envelope.body, Publish):
                self._outbox.fail(caller, self._path.timeout_error(1))
            else:
                self._outbox.fail(caller, NodeUnavailableError("the node is still starting."))

    def _on_report(self, retained: Retained) -> None:
        committed, path, outbox = self._path.committed, self._path, self._outbox
        assert committed
        if self._services:
            self._on_retained(retained)
            return
        delivery = Delivery(committed, outbox, self._clock)
        self._services = _Services(
            committed,
            Publishing(self._settings, committed, path, outbox),
            delivery,
            Backfill(self._settings, committed, path, outbox),
            NamedConsumers(self._settings, committed, path, delivery, outbox, self._clock),
        )
        self._prepare_reads(committed)
        while self._early:
            self._handle_request(*self._early.popleft())

    # What follows from commits, retention and time

    def _on_commit(self, changes: list[Change]) -> None:
        assert self._services
        self._services.publishing.on_commit(changes)
        self._services.delivery.on_commit(changes)
        self._services.backfill.on_commit(changes)

    def _on_retained(self, retained: Retained) -> None:
        if (
            self._services
            and retained.oldest_segment > self._services.committed.retained.oldest_segment
        ):
            committed = self._services.committed
            committed.retained = retained
            committed.window.expire(self._clock(), retained.removed.head)
            self._services.backfill.on_retained()

    def tick(self, now: float) -> None:
        self._path.tick(now)
        self._path.advance()
        if not self._services:
            self._expire_early(now)
            return
        self._services.delivery.tick(now)
        if now >= self._housekeeping_at:
            self._housekeeping_at = now + _HOUSEKEEPING_S
            committed = self._services.committed
            committed.window.expire(now, committed.retained.removed.head)
            self._outbox.tick(now)
            self._prepare_reads(committed)

    def _prepare_reads(self, committed: Committed) -> None:
        """Has the reader do, one thing at a time, what requests would otherwise wait for."""

        def done(_: object = None) -> None:
            self._is_reading = False

        if self._is_reading:
            return
        if not committed.has_ids:
            self._is_reading = True
            committed.load_ids(done)
        elif self._indexed_head != committed.state.head:
            self._is_reading, self._indexed_head = True, committed.state.head
            committed.read(IndexRecent(), done)
