"""Tells streams and waiting reads when there may be something new for them.

One poll waits at the node for all of them. Were each to wait there itself, each would cost the node
a connection, and one large batch would arrive as many times at once. A follower is told of every
event of its channel and subject that is stored after it began to follow, and of some others.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...client.async_driver import AsyncDriver
from ...client.protocol import Conversation
from ...client.reading import BULK_EVENTS, LONGEST_POLL_S
from ...model.columns import decode_node_payload
from ...model.errors import NodeUnavailableError, TidelogError
from ...model.filter import Filter, is_among
from ...model.paging import decode_slices
from ...transport.messages.client import Events, Locate, Located, Poll
from .connection import Connection

_EVERYTHING = Filter("*")
_RETRY_S = 0.1


@dataclass(eq=False, slots=True)
class Follower:
    connection: Connection
    has_news: bool = False


BySubject = dict[str | None, set[Follower]]


class Doorbell:
    def __init__(self, driver: AsyncDriver, conversation: Conversation, most: int) -> None:
        self._driver, self._conversation, self._most = driver, conversation, most
        self._channels: dict[str, BySubject] = {}
        self._patterns: dict[str, BySubject] = {}
        self._followers: set[Follower] = set()
        self._is_wanted = asyncio.Event()

    @contextmanager
    def follow(self, filter: Filter, connection: Connection) -> Iterator[Follower]:
        if len(self._followers) >= self._most:
            raise NodeUnavailableError(
                f"the service has {self._most:,} streams and waiting reads, which is its limit. "
                "Try again later."
            )
        follower = Follower(connection)
        index = self._channels if filter.is_one_channel else self._patterns
        subjects = index.setdefault(filter.channel, {})
        alike = subjects.setdefault(filter.subject, set())
        alike.add(follower)
        self._followers.add(follower)
        self._is_wanted.set()
        try:
            yield follower
        finally:
            self._followers.remove(follower)
            alike.remove(follower)
            if not alike:
                del subjects[filter.subject]
            if not subjects:
                del index[filter.channel]
            if not self._followers:
                self._is_wanted.clear()

    async def watch(self) -> None:
        while await self._is_wanted.wait():
            try:
                await self._watch_from_now()
            except TidelogError:  # If it concerns a follower, its own read will say so.
                await asyncio.sleep(_RETRY_S)

    async def _watch_from_now(self) -> None:
        run, request = self._driver.run, self._conversation.request
        at: Located | Events = await run(request(Locate(_EVERYTHING, None, None, None), Located))
        _ring(self._followers)  # For what was stored while nobody watched.
        while self._followers:
            poll = Poll(_EVERYTHING, at.cursor, BULK_EVENTS, LONGEST_POLL_S, at.repairs)
            at = await run(request(poll, Events, LONGEST_POLL_S))
            await self._announce(at.slices)

    async def _announce(self, slices: bytes) -> None:
        news: dict[str, set[str | None]] = {}
        for part in decode_slices(slices):
            news.setdefault(part.channel, {None}).update(decode_node_payload(part.payload).subject)
        for channel, subjects in news.items():
            groups = [group for name, group in self._patterns.items() if is_among(name, channel)]
            for group in (self._channels.get(channel, {}), *groups):
                for subject in filter(subjects.__contains__, group):
                    _ring(group[subject])
            await asyncio.sleep(0)


def _ring(followers: Iterable[Follower]) -> None:
    for follower in followers:
        follower.has_news = True
        follower.connection.wake()
