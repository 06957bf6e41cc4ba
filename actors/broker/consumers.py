"""Named consumers. A change is a control record, and takes the same write path."""

from collections.abc import Callable

from msgspec.structs import replace

from ...model.batch import Control
from ...model.consumers import (
    CONSUMERS,
    DEAD_PREFIX,
    Consumer,
    ConsumerStatus,
    consumers_of,
    decode_consumer,
)
from ...model.errors import (
    ConflictError,
    InvalidConfigError,
    SubscriptionNotFoundError,
    TidelogError,
    TooLargeError,
)
from ...model.filter import NAME_RULE, Filter, is_name
from ...model.grants import RemoteClient
from ...model.limits import MAX_NAME_LENGTH
from ...model.settings import Settings
from ...transport.messages.client import Done, Located
from ...transport.messages.consumers import (
    LEASE_S,
    Commit,
    ConsumerRequest,
    Consumers,
    GetConsumers,
    Held,
    Hold,
    OpenConsumer,
    ResetConsumer,
)
from ...transport.messages.envelope import Body
from ...transport.messages.internal import Counted, CountEvents
from .committed import Committed, as_failure
from .control_write import ControlWrite
from .delivery import Delivery
from .draft import Draft
from .outbox import Caller, Outbox
from .write_path import WritePath

_MAX_CONSUMERS = 10_000

Decision = Callable[[Consumer | None], tuple[Consumer | None, Body]]
"""From a consumer's record to its next one, and the reply."""


class NamedConsumers:
    def __init__(
        self,
        settings: Settings,
        committed: Committed,
        path: WritePath,
        delivery: Delivery,
        outbox: Outbox,
        clock: Callable[[], float],
    ) -> None:
        self._committed, self._path, self._delivery = committed, path, delivery
        self._outbox, self._clock, self._timeout_s = outbox, clock, settings.write_timeout
        self._leases = {
            name: (consumer.holder, clock() + LEASE_S)
            for name, consumer in consumers_of(committed.state).items()
            if consumer.holder
        }

    def handle(self, caller: Caller, request: ConsumerRequest, client: RemoteClient | None) -> None:
        match request:
            case OpenConsumer(name, filter):
                _check_name(name)
                filter.check()
                filter = client.narrow(filter) if client else filter
                self._open(caller, _scoped(name, client), filter, request)
            case Commit(name, cursor):
                self._commit(caller, _scoped(name, client), cursor)
            case Hold(name):
                self._hold(caller, _scoped(name, client), request)
            case ResetConsumer():
                self._reset(caller, request)
            case GetConsumers():
                self._list(caller)

    def _submit(self, caller: Caller, decide: Callable[[Draft], Body]) -> None:
        self._path.submit(ControlWrite(caller, decide, self._clock(), self._timeout_s))

    def _change(self, caller: Caller, name: str, decision: Decision) -> None:
        def decide(draft: Draft) -> Body:
            record = draft.control(CONSUMERS, name)
            before = decode_consumer(record) if record else None
            after, reply = decision(before)
            if after != before:
                draft.set_control(Control.of(CONSUMERS, name, after))
            return reply

        self._submit(caller, decide)

    def _open(self, caller: Caller, name: str, filter: Filter, request: OpenConsumer) -> None:
        state = self._committed.state
        state.resolve(request.cursor)

        def decision(consumer: Consumer | None) -> tuple[Consumer, Body]:
            if consumer is None:
                if len(state.controls.get(CONSUMERS, ())) >= _MAX_CONSUMERS:
                    raise TooLargeError(f"a node has at most {_MAX_CONSUMERS:,} consumers.")
                consumer = Consumer(filter, request.cursor, request.repairs)
            elif _describe(consumer.filter) != _describe(filter):
                raise ConflictError(
                    f"consumer {name} reads {_describe(consumer.filter)}. "
                    "Use that filter or another name, or `tidelog consumer remove` it."
                )
            return consumer, Located(consumer.cursor, state.head, consumer.repairs)

        self._change(caller, name, decision)

    def _commit(self, caller: Caller, name: str, cursor: str) -> None:
        self._committed.state.resolve(cursor)

        def decision(consumer: Consumer | None) -> tuple[Consumer, Body]:
            consumer = _existing(name, consumer)
            return replace(consumer, cursor=max(cursor, consumer.cursor)), Done()

        self._change(caller, name, decision)

    def _hold(self, caller: Caller, name: str, request: Hold) -> None:
        now = self._clock()
        record = self._committed.state.controls.get(CONSUMERS, {}).get(name)
        recorded = _existing(name, decode_consumer(record) if record else None).holder
        holder, until = self._leases.get(name, (None, now))
        if holder != request.holder and now < until:
            self._outbox.reply(caller, Held(False))
            return
        self._leases[name] = request.holder, now if request.release else now + LEASE_S
        holder = None if request.release else request.holder

        def decision(consumer: Consumer | None) -> tuple[Consumer, Body]:
            return replace(_existing(name, consumer), holder=holder), Held(True)

        if holder == recorded:
            self._outbox.reply(caller, Held(True))
        else:
            self._change(caller, name, decision)

    def _reset(self, caller: Caller, request: ResetConsumer) -> None:
        state, name, after = self._committed.state, request.name, request.after

        def decision(consumer: Consumer | None) -> tuple[Consumer | None, Body]:
            consumer = _existing(name, consumer)
            if name in self._leases and self._clock() < self._leases[name][1]:
                raise ConflictError(
                    f"a pool is working as {name}. Stop it, or if it was killed wait {LEASE_S:g}s."
                )
            if after is None:
                self._leases.pop(name, None)
                return None, Done()
            seq, repairs = self._delivery.start(consumer.filter, after, state.repairs())
            return replace(consumer, cursor=str(state.cursor(seq)), repairs=repairs), Done()

        self._change(caller, name, decision)

    def _list(self, caller: Caller) -> None:
        """Counts one consumer's lag at a time, so a long list does not crowd the reader."""
        state = self._committed.state
        waiting, listing = iter(consumers_of(state).items()), list[ConsumerStatus]()

        def counted(reply: Body) -> None:
            if isinstance(reply, Counted):
                listing[-1].lag = reply.count
            else:
                listing[-1].problem = as_failure(reply).message
            carry_on()

        def carry_on() -> None:
            for name, consumer in waiting:
                filter, cursor = consumer.filter, consumer.cursor
                status = ConsumerStatus(
                    name, filter.channel, filter.types, filter.subject, cursor, 0
                )
                listing.append(status)
                try:
                    after, _ = self._delivery.start(filter, cursor, consumer.repairs)
                except TidelogError as error:
                    status.lag, status.problem = None, error.code
                    continue
                if state.last_seq(filter) > after:
                    status.lag = None
                    self._committed.read(CountEvents(filter, after, state.head), counted)
                    return
            self._outbox.reply(caller, Consumers(listing))

        carry_on()


def _check_name(name: str) -> None:
    if not is_name(name) or not is_name(DEAD_PREFIX + name):
        longest = MAX_NAME_LENGTH - len(DEAD_PREFIX)
        rule = NAME_RULE.replace(str(MAX_NAME_LENGTH), str(longest))
        raise InvalidConfigError(f"consumer: {name!r:.220} is not a name. Use {rule}.")


def _scoped(name: str, client: RemoteClient | None) -> str:
    """No client can move another's position."""
    return f"{client.name}/{name}" if client else name


def _existing(name: str, consumer: Consumer | None) -> Consumer:
    if consumer is None:
        raise SubscriptionNotFoundError(
            f"there is no consumer named {name:.220}. See `tidelog consumer list`."
        )
    return consumer


def _describe(filter: Filter) -> str:
    types = f" of type {', '.join(sorted(set(filter.types)))}" if filter.types else ""
    return filter.channel + types + (f" with subject {filter.subject!r}" if filter.subject else "")
