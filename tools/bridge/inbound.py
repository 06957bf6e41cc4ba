"""From the other system to the node. A message is acknowledged only once it is on disk."""

import asyncio
from functools import lru_cache
from typing import NamedTuple

from ...model.errors import (
    InvalidEventError,
    LifecycleViolationError,
    TooLargeError,
    UnregisteredEventTypeError,
)
from ...model.event import Event
from .messages import VIA, Message
from .node import Node
from .reporting import Reporter
from .routes import Routes
from .system import Source

_NEVER_STORED = (
    InvalidEventError,
    LifecycleViolationError,
    TooLargeError,
    UnregisteredEventTypeError,
)
_TOPICS_REMEMBERED = 4096
_CHANNELS_AT_ONCE = 32


class _Arrival(NamedTuple):
    message: Message
    event: Event


class Inbound:
    def __init__(self, node: Node, routes: Routes, reporter: Reporter, source: Source) -> None:
        self._node, self._routes, self._reporter, self._source = node, routes, reporter, source
        self._channels_for = lru_cache(_TOPICS_REMEMBERED)(routes.channels_for)
        self._turns = asyncio.Semaphore(_CHANNELS_AT_ONCE)
        self._in_hand = 0
        self.busy = asyncio.Lock()
        """Held while a stop would make it repeat something."""

    @property
    def lag(self) -> int:
        return self._in_hand + self._source.backlog

    async def run(self) -> None:
        while True:
            messages = await self._source.receive()
            self._in_hand = len(messages)
            async with self.busy:
                await self._store_all(messages)
                await self._source.acknowledge()
            self._in_hand = 0

    async def _store_all(self, messages: list[Message]) -> None:
        by_channel: dict[str, list[Message]] = {}
        for message in messages:
            if message.attributes.get(VIA) != self._node.identity:
                for channel in self._channels_for(message.topic):
                    by_channel.setdefault(channel, []).append(message)
        async with asyncio.TaskGroup() as channels:  # Together they share a sync.
            for channel, own in by_channel.items():
                await self._turns.acquire()
                storing = channels.create_task(self._convert_and_store(channel, own))
                storing.add_done_callback(lambda _: self._turns.release())

    async def _convert_and_store(self, channel: str, messages: list[Message]) -> None:
        arrivals, could_turn_back = [], bool(self._routes.routes_for(channel))
        for message in messages:
            try:
                event = message.event()
            except InvalidEventError as error:
                await self._node.set_aside(message.unparsed(), channel, str(error))
                continue
            if could_turn_back:
                event.extensions[VIA] = self._node.identity
            arrivals.append(_Arrival(message, event))
        if arrivals:
            await self._store(channel, arrivals)

    async def _store(self, channel: str, arrivals: list[_Arrival]) -> None:
        try:
            await self._node.publish(channel, [own.event for own in arrivals])
        except _NEVER_STORED as error:
            if half := len(arrivals) // 2:  # Either the batch is too large, or some are at fault.
                await self._store(channel, arrivals[:half])
                await self._store(channel, arrivals[half:])
            else:
                await self._set_aside(arrivals[0], channel, str(error))
        else:
            self._reporter.status.received += len(arrivals)

    async def _set_aside(self, arrival: _Arrival, channel: str, error: str) -> None:
        try:
            await self._node.set_aside(arrival.event, channel, error)
        except _NEVER_STORED:
            await self._node.set_aside(arrival.message.unparsed(), channel, error)
