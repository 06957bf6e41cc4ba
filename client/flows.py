"""What a client can do. The blocking and asyncio clients each wrap these, signatures and all."""

import os
import time as clock
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import msgspec

from ..model.cursor import OLDEST
from ..model.errors import InvalidConfigError, InvalidEventError, NodeUnavailableError
from ..model.event import DEFAULT_TYPE, Data, Event, Extensions, Receipt
from ..model.expiry import expiring
from ..model.filter import check_channel
from ..model.payload import Payload, own_extensions
from ..model.units import format_time, parse_duration
from ..transport.directory.keys import load_keys
from ..transport.directory.layout import NodeDirectory
from ..transport.messages.client import Sync, Synced
from ..transport.sockets.targets import URL_SCHEME, Local, Remote, Target
from .asking import PATIENCE_S, REPLY_TYPE, as_reply, as_request, await_reply, ending_by
from .listings import list_consumers
from .models import Converter, Model
from .period import Clock, Moment, Period
from .protocol import Conversation, Flow, receipts
from .reading import Channels, Reading, Types, make_filter, make_start
from .status import gather_status

Duration = float | str | timedelta
PathLike = str | os.PathLike[str]


def seconds(name: str, value: Duration) -> float:
    try:
        return min(parse_duration(value), 1e9)
    except ValueError as error:
        raise InvalidConfigError(f"{name}: {error}.") from None


def find_target(dir_or_url: PathLike | None, dir: PathLike | None) -> Target:
    if isinstance(dir_or_url, str) and "://" in dir_or_url:
        if not dir_or_url.startswith(URL_SCHEME):
            raise InvalidConfigError(f"url: a node's URL is {URL_SCHEME}HOST:PORT/NODEKEY.")
        return Remote.parse(dir_or_url, load_keys(NodeDirectory(dir)))
    return Local(NodeDirectory(dir_or_url or dir))


def unwrap(event: Event) -> Event:
    """`publish` takes either data and attributes, or a whole `Event` in place of the data."""
    if not isinstance(event.data, Event):
        return event
    if event != Event(event.data):
        raise InvalidEventError("an Event has its own attributes. Set them there.")
    return event.data


def with_ttl(event: Event, ttl: Duration | None) -> Event:
    if ttl is None:
        return event
    extensions = expiring(own_extensions(event.extensions), seconds("ttl", ttl), clock.time())
    return msgspec.structs.replace(event, extensions=extensions)


class Flows:
    def __init__(self, target: Target, timeout: Duration) -> None:
        self.target = target
        self.conversation = Conversation(seconds("timeout", timeout), clock.monotonic)

    def publish(
        self,
        channel: str,
        data: Any = None,
        *,
        type: str = DEFAULT_TYPE,
        subject: str | None = None,
        id: str | None = None,
        source: str | None = None,
        time: str | None = None,
        datacontenttype: str | None = None,
        extensions: Extensions | None = None,
        expect: str | None = None,
        copies: int = 1,
        ttl: Duration | None = None,
    ) -> Flow[Receipt]:
        """Returns once the event is on disk.

        `data` is a JSON value, bytes, a dataclass, a struct, a pydantic model or an `Event`.
        With `ttl`, no pool runs it once that time has passed.

        With `expect`, it is stored only if that cursor is the last event of this channel and
        subject on this node, or for `"0"` if there is none. With `copies`, it returns once that
        many nodes have it, this one included, or else raises `TooFewCopiesError`.
        """
        deadline = None if copies == 1 else (yield from self.conversation.prepare_copies(copies))
        event = Event(data, id, source, type, subject, time, datacontenttype, extensions or {})
        event, token = with_ttl(unwrap(event), ttl), self.conversation.token()
        payload = Payload.of_one(event, token, format_time(clock.time()))
        stored = yield from self.conversation.publish(channel, payload, 1, expect)
        cursor = stored.first or stored.duplicates[0]
        receipt = Receipt(event.id or payload.ids(1)[0], str(cursor), stored.first is None)
        if deadline is not None:
            yield from self.conversation.await_copies(channel, [receipt], copies, deadline)
        return receipt

    def publish_many(
        self,
        channel: str,
        events: Iterable[Event],
        *,
        expect: str | None = None,
        copies: int = 1,
        ttl: Duration | None = None,
    ) -> Flow[list[Receipt]]:
        """Stores all of the events or none, here and on every peer."""
        deadline = None if copies == 1 else (yield from self.conversation.prepare_copies(copies))
        events = events if isinstance(events, list) else list(events)
        if not events:
            check_channel(channel)
            return []
        try:
            events = events if ttl is None else [with_ttl(event, ttl) for event in events]
            payload = Payload.of(events, self.conversation.token(), format_time(clock.time()))
        except AttributeError:
            raise InvalidEventError("publish_many takes Events, as in Event(data).") from None
        stored = yield from self.conversation.publish(channel, payload, len(events), expect)
        all_receipts = receipts(payload.ids(len(events)), stored)
        if deadline is not None:
            yield from self.conversation.await_copies(channel, all_receipts, copies, deadline)
        return all_receipts

    def request(
        self,
        channel: str,
        data: Any = None,
        *,
        timeout: Duration = 30.0,
        type: str = DEFAULT_TYPE,
        subject: str | None = None,
        id: str | None = None,
        extensions: Extensions | None = None,
        model: Model[Data] = None,
    ) -> Flow[Event[Data]]:
        """Publishes an event, and returns the first `reply` to it, with its data as `model`.

        At the timeout it raises `NoReplyError`, and the request has expired.
        """
        convert = Converter(model)  # A bad one is refused before anything is stored.
        event = unwrap(Event(data, id, None, type, subject, extensions=extensions or {}))
        timeout_s = seconds("timeout", timeout)
        event = with_ttl(as_request(event, self.conversation.token()), timeout_s)
        now = self.conversation.clock
        deadline = now() + timeout_s
        storing = self.publish(channel, event)
        receipt = yield from ending_by(max(deadline, now() + PATIENCE_S), now, storing)
        waiting = await_reply(self.conversation, channel, event, receipt, deadline)
        return convert((yield from ending_by(deadline, now, waiting, PATIENCE_S)))

    def reply(
        self,
        event: Event,
        data: Any = None,
        *,
        type: str = REPLY_TYPE,
        id: str | None = None,
        extensions: Extensions | None = None,
    ) -> Flow[Receipt]:
        """Answers `event` on its channel, and with its subject. Pools skip replies."""
        if isinstance(data, Event) and type == REPLY_TYPE:
            own = REPLY_TYPE if data.type == DEFAULT_TYPE else data.type
            data, type = msgspec.structs.replace(data, type=own), DEFAULT_TYPE
        reply = as_reply(unwrap(Event(data, id, None, type, extensions=extensions or {})), event)
        return (yield from self.publish(event.channel, reply))

    def subscribe(
        self,
        channel: Channels,
        *,
        type: Types = None,
        subject: str | None = None,
        after: str | None = None,
        since: Moment | None = None,
        last: int | None = None,
        consumer: str | None = None,
        raw: bool = False,
        latest: bool = False,
        model: Model[Data] = None,
    ) -> Flow[Reading[Data]]:
        """Starts from now, unless told otherwise. The start is fixed before this returns.

        A `consumer` goes on from its last commit. A new one starts from the oldest event kept.
        With `latest` it gives each subject's latest event, and then each that becomes the latest.
        """
        default = OLDEST if latest or consumer is not None else None
        start = make_start(make_filter(channel, type, subject), after, since, last, default)
        reading = Reading(self.conversation, start, raw, consumer, latest, model)
        yield from reading.open()
        return reading

    def read(
        self,
        channel: Channels,
        *,
        type: Types = None,
        subject: str | None = None,
        after: str | None = None,
        since: Moment | None = None,
        last: int | None = None,
        raw: bool = False,
        latest: bool = False,
        until: Moment | None = None,
        clock: Clock = "arrival",
        model: Model[Data] = None,
    ) -> Reading[Data]:
        """The events stored by now, from the oldest kept unless told otherwise.

        `since` and `until` go by when an event arrived, or with `clock="event"` by its own time.
        An event whose data is no `model` raises `InvalidEventError`, and the iterator can go on.
        """
        period = Period.of(since, until, clock)
        if (until is not None or clock == "event") and (latest or last is not None):
            raise InvalidConfigError("until and clock do not go with last or latest.")
        since = since if clock == "arrival" else None
        start = make_start(make_filter(channel, type, subject), after, since, last, OLDEST)
        return Reading(self.conversation, start, raw, None, latest, model, period)

    def latest(
        self,
        channel: str,
        *,
        subject: str | None = None,
        raw: bool = False,
        model: Model[Data] = None,
    ) -> Flow[dict[str, Event[Data]]]:
        """Each subject's latest event, which is the same on all nodes that have synced."""
        check_channel(channel)
        reading = self.read(channel, subject=subject, raw=raw, latest=True, model=model)
        events: dict[str, Event[Data]] = {}
        yield from reading.open(history_only=True)
        while (yield from reading.fetch_history()):
            events |= {own.subject or "": own for own in reading.converted(reading.hand_out())}
        return events

    def status(self, *, channels: bool = True) -> Flow[dict[str, Any]]:
        """What `tidelog status --json` prints. A node of many channels is quicker without them."""
        status = yield from gather_status(self.conversation, self.target, channels)
        return dict(msgspec.to_builtins(status))

    def consumers(self) -> Flow[list[dict[str, Any]]]:
        """What `tidelog consumer list --json` prints."""
        return list(msgspec.to_builtins((yield from list_consumers(self.conversation))))

    def sync(self, peer: str | None = None, timeout: Duration = 60.0) -> Flow[dict[str, Any]]:
        """Returns once this node and `peer`, or every peer, hold all that the other had."""
        timeout_s = seconds("timeout", timeout)
        outcome = yield from self.conversation.request(Sync(peer, timeout_s), Synced, timeout_s)
        if outcome.unreached:
            reasons = "; ".join(f"{name} ({why})" for name, why in outcome.unreached.items())
            raise NodeUnavailableError(f"after {timeout_s:g}s, still not level with {reasons}.")
        return {"level": outcome.level, "unshared": outcome.unshared}
