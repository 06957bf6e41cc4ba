"""The bridge's own node: its consumer, its writes and its dead letters."""

import asyncio
import time
from collections.abc import Sequence

from msgspec.structs import replace

from ...client.async_driver import AsyncDriver
from ...client.listings import list_consumers
from ...client.protocol import Conversation
from ...client.reading import Reading
from ...model.cursor import OLDEST
from ...model.dead_letters import FROM_BRIDGE, make_letter
from ...model.errors import OutcomeUnknownError
from ...model.event import Event
from ...model.filter import Filter
from ...model.payload import Payload
from ...model.units import format_time
from ...transport.messages.client import Locate
from ...transport.sockets.targets import Local
from .member import Member
from .reporting import Reporter

RETRY_S = 0.5
_TIMEOUT_S = 10.0


class Node:
    def __init__(self, member: Member, reporter: Reporter, has_one_pattern: bool) -> None:
        self._member, self._reporter, self._has_one_pattern = member, reporter, has_one_pattern
        self.identity, self.dead_channel = member.identity, member.dead_channel
        self._conversation = Conversation(_TIMEOUT_S, time.monotonic)
        self._driver = AsyncDriver(Local(member.directory))
        self.run = self._driver.run

    def close(self) -> None:
        self._driver.connections.close()

    def require(self) -> None:
        if not self._member.directory.is_locked():
            raise self._member.directory.not_running()

    async def subscribe(self, patterns: Sequence[str]) -> Reading:
        """A consumer of a list of patterns keeps its position when the list changes."""
        filter = Filter(patterns[0]) if self._has_one_pattern else Filter("*", within=(*patterns,))
        start = Locate(filter, OLDEST, None, None)
        reading = Reading(self._conversation, start, True, self._member.name)
        await self.run(reading.open())
        return reading

    async def lag(self) -> int | None:
        consumers = await self.run(list_consumers(self._conversation))
        return next((own.lag for own in consumers if own.name == self._member.name), None)

    async def publish(self, channel: str, events: list[Event], is_dead: bool = False) -> None:
        """Waits out a node that is away or full. However many tries it takes, it stores once."""
        conversation, now = self._conversation, format_time(time.time())
        while True:
            payload = Payload.of(events, conversation.token(), now)
            with self._reporter.trying(f"storing {channel}"):
                try:
                    await self.run(
                        conversation.publish(channel, payload, len(events), is_dead=is_dead)
                    )
                    return
                except OutcomeUnknownError as error:
                    events = [replace(own, id=id) for own, id in zip(events, error.ids)]
                    raise
            await asyncio.sleep(RETRY_S)

    async def set_aside(self, event: Event, channel: str, error: str) -> None:
        dead = make_letter(replace(event, channel=channel), error, 1, names_channel=bool(event.id))
        dead.extensions[FROM_BRIDGE] = self._member.name
        await self.publish(self.dead_channel, [dead], is_dead=True)
        self._reporter.set_aside(self.dead_channel, error)
