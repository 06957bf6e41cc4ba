"""One connection to a node: over ipc on this machine, or over CURVE from another."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Self

import zmq

from ..model.errors import ForbiddenError, InvalidConfigError, NodeUnavailableError
from ..model.settings import split_address
from . import fragments, sockets
from .directory import NodeDirectory
from .envelope import Body, Envelope, UnreadableError, decode
from .keys import KeyPair, format_key, parse_key

URL_SCHEME = "tidelog://"
TICK_S = 0.1

_LOCAL_DIAL_S = 1.0
_REMOTE_DIAL_S = 10.0
_REMOTE_IDLE_S = 30.0


@dataclass(frozen=True, slots=True)
class Local:
    directory: NodeDirectory
    name: str = "broker"


@dataclass(frozen=True, slots=True)
class Remote:
    address: str
    server_key: bytes
    keys: KeyPair

    @classmethod
    def parse(cls, url: str, keys: KeyPair) -> Self:
        address, _, key = url.removeprefix(URL_SCHEME).partition("/")
        try:
            split_address(address)
            return cls(address, parse_key(key), keys)
        except ValueError as error:
            raise InvalidConfigError(
                f"url: {error}. A node's URL is {URL_SCHEME}HOST:PORT/NODEKEY."
            ) from None


Target = Local | Remote


class ConnectionLostError(Exception):
    """The connection ended, so no reply will come."""


class Connection:
    """Used by one thread at a time. It never reconnects: once it is lost, make another."""

    def __init__(self, target: Target, tick_s: float = TICK_S) -> None:
        self._target = target
        self.pid = os.getpid()
        if isinstance(target, Remote):
            self.socket = sockets.network_dealer(target.keys, target.server_key)
            self._joiner: fragments.Joiner | None = fragments.Joiner()
        else:
            self.socket = sockets.local_dealer()
            self._joiner = None
        self.socket.rcvtimeo = int(tick_s * 1000)
        self.fragment_at = float("-inf")
        """When the last part of an incomplete message arrived."""
        self._used_at = time.monotonic()

    def dialling(self, deadline: float) -> Iterator[None]:
        """Connects. Each time it yields, wait a moment, or until the socket can be written to."""
        target = self._target
        deadline = min(
            deadline, time.monotonic() + (_REMOTE_DIAL_S if self._joiner else _LOCAL_DIAL_S)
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
            watch = sockets.Watch(self.socket)
            stack.callback(watch.close)
            self.socket.connect(endpoint)
            while not sockets.is_connected(self.socket):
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
        if isinstance(target, Remote):
            key = format_key(target.keys.public)
            reason = sockets.explain_ending(ending, target.address, key, "client")
            return ForbiddenError(reason) if ending == "refused" else NodeUnavailableError(reason)
        with suppress(InvalidConfigError):
            if not target.directory.is_locked():
                return target.directory.not_running()
        return NodeUnavailableError(
            f"the {target.name} of the node in {target.directory.path} does not answer. "
            "See `tidelog status`, as the user who runs the node."
        )

    def send(self, frame: bytes) -> bool:
        """False means that the node certainly did not get the whole message."""
        if self._joiner is None:
            return sockets.send(self.socket, frame)
        return all(sockets.send(self.socket, fragment) for fragment in fragments.split(frame))

    def receive(self, flags: int = 0) -> Envelope | None:
        """The next message, or None if there is none yet. Without flags it waits for one tick."""
        try:
            frame: bytes | None = self.socket.recv(flags)
        except zmq.Again:
            if not sockets.is_connected(self.socket):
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
