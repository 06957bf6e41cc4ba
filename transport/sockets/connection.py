"""One connection to a node: over ipc on this machine, or over CURVE from another."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Self

import zmq

from ...model.errors import ForbiddenError, NodeUnavailableError
from ..directory.keys import format_key
from ..messages.envelope import Body, Envelope, UnreadableError, decode
from . import fragments, zeromq
from .targets import LOCAL_DIAL_S, TICK_S, ConnectionLostError, Local, Remote, Target

_REMOTE_DIAL_S = 10.0
_REMOTE_IDLE_S = 30.0


class Connection:
    """Used by one thread at a time. It never reconnects: once it is lost, make another."""

    def __init__(self, target: Target, tick_s: float = TICK_S) -> None:
        self._target = target
        self.pid = os.getpid()
        if isinstance(target, Remote):
            self.socket = zeromq.network_dealer(target.keys, target.server_key)
            self._joiner: fragments.Joiner | None = fragments.Joiner()
        else:
            self.socket = zeromq.local_dealer()
            self._joiner = None
        self.socket.rcvtimeo = int(tick_s * 1000)
        self.fragment_at = float("-inf")
        """When the last part of an incomplete message arrived."""
        self._used_at = time.monotonic()

    def dialling(self, deadline: float) -> Iterator[None]:
        """Connects. Each time it yields, wait a moment, or until the socket can be written to."""
        target = self._target
        deadline = min(
            deadline, time.monotonic() + (_REMOTE_DIAL_S if self._joiner else LOCAL_DIAL_S)
        )
        ending = None
        with ExitStack() as stack:
            if isinstance(target, Remote):
                endpoint = f"tcp://{target.address}"
            else:
                try:
                    endpoint = stack.enter_context(target.directory.endpoint(target.name))
                except OSError:
                    raise target.directory.not_running() from None
            watch = zeromq.Watch(self.socket)
            stack.callback(watch.close)
            self.socket.connect(endpoint)
            while not zeromq.is_connected(self.socket):
                if (ending := watch.ending()) or time.monotonic() > deadline:
                    raise self._unreachable(ending or "unreachable")
                yield

    def dial(self, deadline: float = float("inf")) -> Self:
        try:
            for _ in self.dialling(deadline):
                self.socket.poll(5, zmq.POLLOUT)
        except BaseException:
            self.close()
            raise
        return self

    def _unreachable(self, ending: str) -> NodeUnavailableError | ForbiddenError:
        target = self._target
        if isinstance(target, Local):
            return target.unreachable()
        key = format_key(target.keys.public)
        reason = zeromq.explain_ending(ending, target.address, key, "client")
        return ForbiddenError(reason) if ending == "refused" else NodeUnavailableError(reason)

    def send(self, frame: bytes) -> bool:
        """False means that the node certainly did not get the whole message."""
        if self._joiner is None:
            return zeromq.send(self.socket, frame)
        return all(zeromq.send(self.socket, fragment) for fragment in fragments.split(frame))

    def receive(self, flags: int = 0) -> Envelope | None:
        """The next message, or None if there is none yet. Without flags it waits for one tick."""
        try:
            frame: bytes | None = self.socket.recv(flags)
        except zmq.Again:
            if not zeromq.is_connected(self.socket):
                raise ConnectionLostError from None
            return None
        if self._joiner and frame is not None:
            frame = self._joiner.add(frame)
            self._used_at = time.monotonic()
            self.fragment_at = self._used_at if frame is None else float("-inf")
        return None if frame is None else decode(frame)

    def reply_to(self, id: int, flags: int = 0) -> Body | None:
        """Like `receive`, for the reply to one request."""
        try:
            envelope = self.receive(flags)
        except UnreadableError:
            raise ConnectionLostError from None
        return envelope.body if envelope and envelope.id == id else None

    def is_fresh(self) -> bool:
        """A router on the way may have forgotten an idle connection without a word."""
        return self._joiner is None or time.monotonic() - self._used_at < _REMOTE_IDLE_S

    def close(self) -> None:
        self.socket.close()
