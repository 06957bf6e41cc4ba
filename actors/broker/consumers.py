"""Named consumers. A change is a control record, and takes the same write path as a publish."""

from collections import Counter
from collections.abc import Callable
from typing import assert_never

from msgspec import msgpack
from msgspec.structs import replace

from ...model.batch import Change, Control
from ...model.consumers import CONSUMERS, Consumer, check_consumer_name, decode_consumer
from ...model.cursor import Cursor
from ...model.errors import (
    ConflictError,
    InvalidCursorError,
    SubscriptionNotFoundError,
    TooLargeError,
)
from ...model.filter import Filter
from ...model.grants import RemoteClient
from ...model.ledger import LONGEST_JOB_S, Ledger, Letters, Running
from ...model.limits import KIB, MIB
from ...model.ranges import RangeSet
from ...model.state import JournalState
from ...model.steps import Steps
from ...model.units import format_size
from ...transport.messages.client import Done, Located
from ...transport.messages.consumers import (
    LEASE_S,
    Books,
    Commit,
    ConsumerChange,
    GetBooks,
    Held,
    Hold,
    OpenConsumer,
    ResetConsumer,
    RetryLetters,
    SaveLedger,
)
from ...transport.messages.envelope import Body
from .control_write import ControlWrite
from .delivery import Delivery
from .draft import Draft
from .expiry import told_by

_MOST_IN_ALL = 10_000, 16 * MIB
_MOST_PER_CLIENT = 2000, 2 * MIB
"""Consumers, and bytes of their records. The state holds them all."""
_MOST_GROWTH = 256 * KIB
"""What a pool's ledger and dead letters may add to a record."""
_FREE_GROWTH = 256
"""So much is never refused, so that a node which is full of consumers still counts tries."""
_MOST_RANGES = 10_000


class NamedConsumers:
    def __init__(self, state: JournalState, delivery: Delivery, clock: Callable[[], float]) -> None:
        self._state, self._delivery, self._clock = state, delivery, clock
        self._records = state.controls.setdefault(CONSUMERS, {})
        self._leases: dict[str, tuple[str, float]] = {}
        self._running: dict[str, tuple[list[Running], float]] = {}
        """What each pool last said that it is running, and when."""
        self._inherited_until = clock() + LEASE_S
        """A pool that held a consumer under the last broker keeps it until then."""
        self._usage = _Usage(self._records)

    def change(self, request: ConsumerChange, client: RemoteClient | None) -> ControlWrite | Body:
        """The write that makes the change, or the reply if none is needed."""
        # No client can move another's position.
        name = f"{client.name}/{request.name}" if client else request.name
        size = len(self._records.get(name, b""))
        match request:
            case OpenConsumer():
                check_consumer_name(request.name)
                request.filter.check()
                self._state.resolve(request.cursor)
                filter = client.narrow(request.filter) if client else request.filter
                new = Consumer(filter, request.cursor, request.repairs)
                return ControlWrite(lambda draft: self._open(draft, name, new), filter.size())
            case Commit(cursor=cursor):
                self._state.resolve(cursor)
                return ControlWrite(lambda draft: self._commit(draft, name, cursor), size)
            case Hold():
                return self._hold(name, request)
            case ResetConsumer(after=after):
                return ControlWrite(lambda draft: self._reset(draft, name, after), size)
            case GetBooks():
                consumer = _existing(name, self._records.get(name))
                ledger, letters = consumer.ledger or Ledger(), consumer.letters or Letters()
                return Books(consumer.filter, ledger, letters, bool(self._lease(name, consumer)))
            case SaveLedger():
                self._state.resolve(request.cursor)
                if request.ledger.reached.seq:
                    self._state.resolve(str(request.ledger.reached))
                self._check_past(request.resolved)
                return ControlWrite(lambda draft: self._save(draft, name, request), size)
            case RetryLetters():
                self._check_past(request.ranges, request.given_up)
                return ControlWrite(lambda draft: self._retry(draft, name, request), size)
            case _:
                assert_never(request)

    def running(self, name: str) -> list[Running]:
        running, told_at = self._running.get(name, ([], 0.0))
        if (age_s := self._clock() - told_at) >= LEASE_S:
            return []
        return [
            replace(own, seconds=min(round(own.seconds + age_s, 3), LONGEST_JOB_S))
            for own in running
        ]

    def on_commit(self, changes: list[Change]) -> None:
        """Call it before the state has them."""
        controls = [c for c in changes if isinstance(c, Control) and c.table == CONSUMERS]
        for name, record in {control.key: control.value for control in controls}.items():
            self._usage.change(name, record)

    def _open(self, draft: Draft, name: str, new: Consumer) -> Steps[Body]:
        record = draft.control(CONSUMERS, name)
        consumer = decode_consumer(record) if record else new
        if _describe(consumer.filter) != _describe(new.filter) or (
            (consumer.filter.within is None) != (new.filter.within is None)
        ):
            raise ConflictError(
                f"consumer {name} reads {_describe(consumer.as_listed(name)):.1000}. "
                "Use that filter or another name, or `tidelog consumer remove` it."
            )
        # A bridge's list of patterns may change, and its position stays.
        if record is None or ("/" not in name and consumer.filter.within != new.filter.within):
            control = Control.of(CONSUMERS, name, replace(consumer, filter=new.filter))
            self._usage.check_room(name, draft.controls(CONSUMERS) | {name: control.value})
            draft.set_control(control)
        yield
        return Located(consumer.cursor, self._state.head, consumer.repairs)

    def _commit(self, draft: Draft, name: str, cursor: str) -> Steps[Body]:
        consumer = _existing(name, draft.control(CONSUMERS, name))
        if (moved := _moved_on(consumer, cursor)) is not consumer:
            # The ledger tells what is unfinished after the position that it was saved with.
            draft.set_control(Control.of(CONSUMERS, name, replace(moved, ledger=None)))
        yield
        return Done()

    def _check_past(self, *sets: RangeSet) -> None:
        if any(own.bounds and own.bounds[-1] > self._state.head + 1 for own in sets):
            raise InvalidCursorError("a pool has named an event that this node has yet to store.")
        _check_ranges(*sets)

    def _save(self, draft: Draft, name: str, request: SaveLedger) -> Steps[Body]:
        consumer = _existing(name, draft.control(CONSUMERS, name))
        serial = consumer.ledger.serial if consumer.ledger else 0
        # A try that comes late must not undo a later one, nor a pool what its successor did.
        if consumer.holder != request.holder or request.ledger.serial < serial:
            raise ConflictError(f"another pool has worked as {name} meanwhile.")
        if consumer.letters:
            consumer.letters.resolve(request.resolved)
        self._grow(draft, name, replace(_moved_on(consumer, request.cursor), ledger=request.ledger))
        self._running[name] = request.running, self._clock()
        yield
        return Done()

    def _retry(self, draft: Draft, name: str, request: RetryLetters) -> Steps[Body]:
        consumer = _existing(name, draft.control(CONSUMERS, name))
        letters = consumer.letters or Letters()
        letters.resolve(request.given_up)
        letters.ask(request.ranges)
        _check_ranges(letters.asked, letters.resolved)
        self._grow(draft, name, replace(consumer, letters=letters))
        yield
        return Done()

    def _grow(self, draft: Draft, name: str, consumer: Consumer) -> None:
        control = Control.of(CONSUMERS, name, consumer)
        growth = len(msgpack.encode((consumer.ledger, consumer.letters)))
        if growth > _MOST_GROWTH:
            raise TooLargeError(f"a pool's ledger takes at most {format_size(_MOST_GROWTH)}.")
        is_larger = len(control.value or b"") > len(draft.control(CONSUMERS, name) or b"")
        if is_larger and growth > _FREE_GROWTH:
            self._usage.check_room(name, draft.controls(CONSUMERS) | {name: control.value})
        draft.set_control(control)

    def _lease(self, name: str, consumer: Consumer) -> str | None:
        """Who holds the consumer now."""
        holder, until = self._leases.get(name, (consumer.holder, self._inherited_until))
        return holder if self._clock() < until else None

    def _hold(self, name: str, request: Hold) -> ControlWrite | Body:
        recorded = _existing(name, self._records.get(name))
        is_lost = request.renews and recorded.holder != request.holder
        if is_lost or self._lease(name, recorded) not in (None, request.holder):
            return Held(False)
        self._leases[name] = request.holder, self._clock() + (0 if request.release else LEASE_S)
        self._running[name] = request.running, self._clock()
        holder = None if request.release else request.holder
        held = Held(True, bool(recorded.letters and recorded.letters.asked.bounds))

        def decide(draft: Draft) -> Steps[Body]:
            consumer = _existing(name, draft.control(CONSUMERS, name))
            draft.set_control(Control.of(CONSUMERS, name, replace(consumer, holder=holder)))
            yield
            return held

        is_recorded = holder == recorded.holder
        return held if is_recorded else ControlWrite(decide, len(self._records[name]))

    def _reset(self, draft: Draft, name: str, after: str | None) -> Steps[Body]:
        consumer = _existing(name, draft.control(CONSUMERS, name))
        moved = None
        if after is not None:
            start = yield from self._delivery.start(consumer.filter, after, self._state.repairs())
            cursor = str(self._state.cursor(start.seq))
            moved = replace(consumer, cursor=cursor, repairs=start.known, holder=None, ledger=None)
        if self._lease(name, consumer):
            raise ConflictError(
                f"a pool is working as {name}. Stop it, or if it was killed wait {LEASE_S:g}s."
            )
        self._leases.pop(name, None)
        self._running.pop(name, None)
        draft.set_control(Control.of(CONSUMERS, name, moved))
        return Done()


class _Usage:
    """How many consumers each remote client has, and their bytes. Under None, those of all."""

    def __init__(self, records: dict[str, bytes]) -> None:
        self._records = records
        self._counts, self._bytes = Counter[str | None](), Counter[str | None]()
        for name, record in records.items():
            self._add(name, 1, len(record))

    def change(self, name: str, record: bytes | None) -> None:
        self._add(name, *self._growth(name, record))

    def check_room(self, name: str, changes: dict[str, bytes | None]) -> None:
        for client in _shares(name):
            count, size = self._counts[client], self._bytes[client]
            for changed, record in changes.items():
                if client in _shares(changed):
                    more, larger = self._growth(changed, record)
                    count, size = count + more, size + larger
            most, most_bytes = _MOST_PER_CLIENT if client else _MOST_IN_ALL
            if count > most or size > most_bytes:
                raise TooLargeError(
                    f"a {'remote client' if client else 'node'} has at most {most:,} consumers, "
                    f"with {format_size(most_bytes)} of filters and ledgers. "
                    "See `tidelog consumer remove`."
                )

    def _growth(self, name: str, record: bytes | None) -> tuple[int, int]:
        before = self._records.get(name)
        return bool(record) - bool(before), len(record or b"") - len(before or b"")

    def _add(self, name: str, count: int, size: int) -> None:
        for client in _shares(name):
            self._counts[client] += count
            self._bytes[client] += size


def _moved_on(consumer: Consumer, cursor: str) -> Consumer:
    place, known = str(Cursor.parse(cursor)), told_by(cursor, consumer.repairs)
    is_later = (place, known) > (consumer.cursor, consumer.repairs)
    return replace(consumer, cursor=place, repairs=known) if is_later else consumer


def _check_ranges(*sets: RangeSet) -> None:
    if sum(len(own.bounds) for own in sets) > 2 * _MOST_RANGES:
        raise TooLargeError(
            f"the dead letters that were run again lie in at most {_MOST_RANGES:,} separate "
            "ranges. Run those between them too, or let `channel set --age` remove old ones."
        )


def _shares(name: str) -> tuple[str | None, ...]:
    client, slash, _ = name.partition("/")
    return (client, None) if slash else (None,)


def _existing(name: str, record: bytes | None) -> Consumer:
    if record is None:
        raise SubscriptionNotFoundError(
            f"there is no consumer named {name:.220}. See `tidelog consumer list`."
        )
    return decode_consumer(record)


def _describe(filter: Filter) -> str:
    types = f" of type {', '.join(sorted(set(filter.types)))}" if filter.types else ""
    return filter.channel + types + (f" with subject {filter.subject!r}" if filter.subject else "")
