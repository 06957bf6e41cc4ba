"""One connection to a node: over ipc on this machine, or over CURVE from another."""

import os
import select
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Self

import zmq

from ...model.errors import ForbiddenError, NodeUnavailableError
from ..directory.keys import format_key
from ..messages.envelope import Body, Envelope, UnreadableError, decode
from . import fragments, zeromq
from .addresses import start_probing, start_resolving
from .targets import (
    DIAL_TICK_S,
    LOCAL_DIAL_S,
    TICK_S,
    ConnectionLostError,
    Local,
    Remote,
    Target,
    cannot_open,
)

_FRAGMENT_PATIENCE_S, _LONGEST_FRAGMENT_S = 10.0, 120.0
_REMOTE_IDLE_S = 30.0
_ADDRESS_PATIENCE_S = 3.0
"""How long a silent address may keep a host's next one waiting."""
_OPENING_S = 1.0


class _DialWatch(zeromq.Watch):
    """If libzmq's thread cannot open a socket, the only sign is that the dial never begins."""

    _REASONS = (  # type: ignore[assignment]
        *zeromq.Watch._REASONS,
        (zmq.EVENT_CONNECT_DELAYED, "begun"),
        (zmq.EVENT_CONNECTED, "begun"),
    )


class Connection:
    """Used by one thread at a time. It never reconnects: once it is lost, make another."""

    is_sending = False
    """libzmq takes a message whole, and sends it by itself."""

    def __init__(self, target: Target, tick_s: float = TICK_S) -> None:
        self._target, self._tick_s = target, tick_s
        self.pid = os.getpid()
        self._joiner = fragments.Joiner() if isinstance(target, Remote) else None
        with _opening_sockets():
            self.socket = self._open()
        self.next_fragment_by = float("-inf")
        """While a message is arriving."""
        self._arriving_since: float | None = None
        self._used_at = time.monotonic()

    def _open(self) -> zeromq.Socket:
        if isinstance(self._target, Remote):
            socket = zeromq.network_dealer(self._target.keys, self._target.server_key)
        else:
            socket = zeromq.local_dealer()
        socket.rcvtimeo = int(self._tick_s * 1000)
        return socket

    def fileno(self) -> int:
        """It becomes readable when something changes after the last look at the socket."""
        return self.socket.fileno()

    def dialling(self, deadline: float) -> Iterator[None]:
        """Connects. Each time it yields, wait a moment, or until `fileno` is readable."""
        with _opening_sockets():
            if isinstance(self._target, Remote):
                yield from self._dial_remote(self._target, deadline)
            else:
                yield from self._dial_local(self._target, deadline)

    def dial(self, deadline: float = float("inf")) -> Self:
        try:
            for _ in self.dialling(deadline):
                self._wait(DIAL_TICK_S)
        except BaseException:
            self.close()
            raise
        return self

    def _dial_local(self, target: Local, deadline: float) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                endpoint = stack.enter_context(target.directory.endpoint(target.name))
            except OSError:
                raise target.directory.not_running() from None
            if (yield from self._connect(endpoint, min(deadline, time.monotonic() + LOCAL_DIAL_S))):
                raise target.unreachable()

    def _dial_remote(self, target: Remote, deadline: float) -> Iterator[None]:
        """Tries each of the host's addresses, until one leads to the node."""
        deadline = min(deadline, time.monotonic() + zeromq.HANDSHAKE_S)
        addresses = yield from _resolving(target.address, deadline)
        telling = "unreachable"
        while True:
            address = addresses.pop(0)
            if addresses:
                left_s = deadline - time.monotonic()
                share_s = left_s / (len(addresses) + 1)
                self.socket.connect_timeout = max(1, int(min(share_s, _ADDRESS_PATIENCE_S) * 1000))
                self.socket.handshake_ivl = max(1, int(left_s / 2 * 1000))
            ending = yield from self._connect(f"tcp://{address}", deadline)
            if ending is None:
                return
            telling = telling if ending == "unreachable" else ending
            if ending == "refused" or not addresses:
                break
            self.socket.close()
            self.socket = self._open()
        if telling == "unopened":
            raise NodeUnavailableError(
                f"no socket could be opened to {target.address}. Either more files are open than "
                "`ulimit -n` allows, or this machine lacks that kind of address."
            )
        if telling == "handshake":
            probe = start_probing(address)
            while not probe.done():
                yield
            telling = telling if probe.result() else "no node"
        key = format_key(target.keys.public)
        reason = zeromq.explain_ending(telling, target.address, key, "client")
        raise ForbiddenError(reason) if telling == "refused" else NodeUnavailableError(reason)

    def _connect(self, endpoint: str, deadline: float) -> Generator[None, None, str | None]:
        """Returns how the attempt ended, if it failed."""
        with closing(_DialWatch(self.socket)) as watch:
            self.socket.connect(endpoint)
            begin_by = time.monotonic() + _OPENING_S
            while not zeromq.is_connected(self.socket):
                if (news := watch.ending()) == "begun":
                    begin_by = float("inf")
                elif news or time.monotonic() > deadline:
                    return news or "unreachable"
                elif time.monotonic() > begin_by:
                    return "unopened"
                zeromq.require_descriptors(1)
                yield
        return None

    def _wait(self, timeout_s: float) -> None:
        """Outside libzmq, where gevent can run other greenlets meanwhile."""
        poller = select.poll()
        poller.register(self, select.POLLIN)
        poller.poll(timeout_s * 1000)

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
            self._used_at = now = time.monotonic()
            if frame is None:
                self._arriving_since = self._arriving_since or now
                waited_s = min(now - self._arriving_since, _LONGEST_FRAGMENT_S)
                self.next_fragment_by = now + _FRAGMENT_PATIENCE_S + waited_s
            else:
                self._arriving_since, self.next_fragment_by = None, float("-inf")
        return None if frame is None else decode(frame)

    def arrivals(self) -> Iterator[Envelope]:
        """The messages that have come by now. It never waits."""
        try:
            while not zeromq.is_quiet(self.socket):
                if envelope := self.receive(zeromq.NOBLOCK):
                    yield envelope
        except UnreadableError:
            raise ConnectionLostError from None

    def reply_to(self, id: int) -> Body | None:
        """Waits for at most one tick, and passes over replies to other requests."""
        if zeromq.is_quiet(self.socket):
            self._wait(self._tick_s)
        return next((envelope.body for envelope in self.arrivals() if envelope.id == id), None)

    def is_fresh(self) -> bool:
        """A router on the way may have forgotten an idle connection without a word."""
        return self._joiner is None or time.monotonic() - self._used_at < _REMOTE_IDLE_S

    def close(self) -> None:
        self.socket.close()


def _resolving(address: str, deadline: float) -> Generator[None, None, list[str]]:
    resolved = start_resolving(address)
    while not resolved.done():
        if time.monotonic() > deadline:
            raise NodeUnavailableError(f"{address} cannot be resolved: no answer came in time")
        yield
    try:
        return resolved.result()
    except OSError as error:
        zeromq.require_descriptors(1)  # A resolver that has none blames the name.
        raise NodeUnavailableError(f"{address} cannot be resolved: {error.strerror}") from None


@contextmanager
def _opening_sockets() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_open(error) from None
    except zmq.ZMQError as error:
        # ZeroMQ's errno does not tell the system's limit from its own.
        raise NodeUnavailableError(
            f"no socket can be opened: {error.strerror}. A process is limited by `ulimit -n`, and "
            "by ZeroMQ to 1,023 sockets. Make fewer calls at once."
        ) from None
