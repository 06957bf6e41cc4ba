"""Runs flows on an asyncio loop, over a bounded number of connections.

Calls go in two lanes, so that those which wait for news never hold up those which have work to do.
A prompt call has a connection to itself. Long polls are many and nearly idle, so they share a few.
When a lane is full, its calls wait their turn, in order and until their own deadlines.
"""

import asyncio
import threading
import time
from typing import TypeVar

from ..model.errors import NodeUnavailableError, TidelogError
from ..transport.messages.client import AwaitCopies, Poll, Sync
from ..transport.messages.envelope import Body
from ..transport.sockets.targets import ConnectionLostError, Remote, Target
from .driver import Connections, encode_request
from .line import Line
from .protocol import Call, Flow, Pause

T = TypeVar("T")

_PROMPT_CALLS = 64
_POLL_CONNECTIONS = 32
_LOCAL_POLLS = 8192
_REMOTE_POLLS = 512
"""A node bounds the requests that one key has open, and publishes need their share of those."""
_LEAST_ANSWER_S = 1.0
"""For a call whose turn came late. With less, a publish would end as `outcome_unknown`."""


class _Lane:
    def __init__(self, connections: Connections, what: str, calls: int, lines: int | None) -> None:
        """Calls share connections once there are `lines` of them. With None, they never do."""
        self._connections, self._most_lines = connections, lines
        self._turns = asyncio.Semaphore(calls)
        self._lines: list[Line] = []
        self._refusal = (
            f"one client makes {calls:,} {what} at once, and this one's turn did not come in time. "
            "Make fewer, or give the client a longer timeout."
        )

    async def perform(self, call: Call, held_s: float) -> Body:
        id = next(self._connections.ids)
        frame = encode_request(id, call)
        await self._take_turn(call, held_s)
        try:
            return await self._choose_line().ask(id, call, frame)
        finally:
            self._turns.release()

    async def _take_turn(self, call: Call, held_s: float) -> None:
        if not self._turns.locked():
            await self._turns.acquire()
            return
        try:
            async with asyncio.timeout(call.deadline - held_s - time.monotonic()):
                await self._turns.acquire()
        except TimeoutError:
            raise NodeUnavailableError(self._refusal) from None
        call.deadline = max(call.deadline, time.monotonic() + held_s + _LEAST_ANSWER_S)

    def _choose_line(self) -> Line:
        if self._most_lines and len(self._lines) >= self._most_lines:
            return min(self._lines, key=len)
        self._lines.append(line := Line(self._connections, self._lines.remove))
        return line


class _Lanes:
    """One loop's share of a client."""

    def __init__(self, connections: Connections) -> None:
        self.loop = asyncio.get_running_loop()
        polls = _REMOTE_POLLS if isinstance(connections.target, Remote) else _LOCAL_POLLS
        self.prompt = _Lane(connections, "calls", _PROMPT_CALLS, None)
        self.held = _Lane(connections, "long polls", polls, _POLL_CONNECTIONS)


class AsyncDriver:
    def __init__(self, target: Target) -> None:
        self.connections = Connections(target)
        self._thread = threading.local()

    async def run(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    result = await self._perform(step)
                except (TidelogError, ConnectionLostError) as error:
                    step = flow.throw(error)
                else:
                    step = flow.send(result)
        except StopIteration as finished:
            outcome: T = finished.value
            return outcome

    async def _perform(self, call: Call | Pause) -> Body | None:
        if isinstance(call, Pause):
            await asyncio.sleep(call.seconds)
            return None
        lanes, held_s = self._lanes(), _held_s(call.request)
        return await (lanes.held if held_s else lanes.prompt).perform(call, held_s)

    def _lanes(self) -> _Lanes:
        """Loops may share a client, one after another or each in a thread."""
        lanes: _Lanes | None = getattr(self._thread, "lanes", None)
        if lanes is None or lanes.loop is not asyncio.get_running_loop():
            lanes = self._thread.lanes = _Lanes(self.connections)
        return lanes


def _held_s(request: Body) -> float:
    """How long the node may hold a request because it has nothing to say yet."""
    match request:
        case Poll(wait_s=seconds) | Sync(timeout_s=seconds) | AwaitCopies(timeout_s=seconds):
            return seconds
    return 0.0
