"""The peer link's state machine: who is on each connection, and what they may do.

A key is checked on every message, not only in the handshake, so a change to the roster takes effect
on open connections. A link serves one broker; when that is lost, a new link starts from nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ...model.errors import ForbiddenError, NodeUnavailableError, TidelogError
from ...model.grants import Peer, Roster
from ...model.limits import MAX_MESSAGE_BYTES, MAX_PATTERNS
from ...model.version import VERSION
from ...transport.messages.client import Failure, GetPeers, Status, Sync
from ...transport.messages.envelope import Body
from ...transport.messages.features import FEATURES
from ...transport.messages.internal import Cancel
from ...transport.messages.peer import Bye, Greet, PeerMessage
from .gateway import MAX_REQUEST_BYTES, Gateway
from .mesh import Mesh
from .outbox import Outbox
from .session import SILENCE_S
from .syncs import Syncs

KEY_SESSIONS = 8
"""Two nodes that dial each other have two, and a restart leaves as many behind for a while."""

_SWEEP_S = 1.0


@dataclass(slots=True)
class _Party:
    key: str
    heard_at: float
    greeted: Peer | None = None
    """The peer that we took it for when we greeted it."""


class Link:
    def __init__(
        self,
        roster: Roster,
        instance: int,
        outbox: Outbox,
        problems: Callable[[], list[str]] = list,
    ) -> None:
        """`problems` gives what the shell has to add to `status`."""
        self._instance, self._outbox, self._problems = instance, outbox, problems
        self.mesh = Mesh(outbox)
        self._syncs = Syncs(self.mesh, outbox)
        self._gateway = Gateway(outbox)
        self._parties: dict[int, _Party] = {}
        self._sweep_at = 0.0
        self.configure(roster)

    def configure(self, roster: Roster) -> None:
        self._roster = roster
        for connection, party in list(self._parties.items()):
            if party.greeted and roster.peer(party.key) != party.greeted:
                self._hang_up(connection, "its grants were changed")
        self.mesh.book.configure(roster.peers, self.mesh.holdings.removed)
        self._gateway.configure(roster)

    def admits(self, key: str, host: str) -> bool:
        if self._roster.peer(key) or self._roster.client(key):
            return True
        self._audit_refusal(key, host)
        return False

    def _audit_refusal(self, key: str, host: str) -> None:
        command = f"tidelog peer add NAME --key {key}"
        message = f"refused a key from {host}. To admit it, run: {command} (or `client add`)"
        self._outbox.audit_rarely("key_refused", message, key=key, command=command)

    # Connections

    def opened(self, connection: int, key: str, dialled: bool) -> None:
        self._parties[connection] = _Party(key, self._outbox.clock())
        if dialled and (peer := self._roster.peer(key)):
            self._greet(connection, peer)

    def heard(self, connection: int) -> None:
        """Part of a message arrived."""
        if party := self._parties.get(connection):
            party.heard_at = self._outbox.clock()
            if session := self.mesh.sessions.get(connection):
                session.heard_at = party.heard_at

    def closed(self, connection: int, reason: str) -> None:
        party = self._parties.pop(connection, None)
        self.mesh.close(connection)
        self._gateway.closed(connection)
        if party and party.greeted:
            self.unreachable(party.greeted.name, reason)

    def unreachable(self, name: str, reason: str) -> None:
        if known := self.mesh.book.peers.get(name):
            known.status.problem = reason

    def shut_down(self, reason: str) -> None:
        self._gateway.abandon()
        for connection, party in list(self._parties.items()):
            if party.greeted:
                self._hang_up(connection, reason)

    def _greet(self, connection: int, peer: Peer) -> None:
        self._parties[connection].greeted = peer
        self._outbox.send(
            connection, 0, Greet(VERSION, self._instance, peer.send, peer.receive, FEATURES)
        )

    def _hang_up(self, connection: int, reason: str) -> None:
        self._outbox.send(connection, 0, Bye(reason))
        self._drop(connection, reason)

    def _drop(self, connection: int, reason: str) -> None:
        self._outbox.close(connection)
        self.closed(connection, reason)

    # Messages

    def size_limit(self, connection: int, is_publish: bool) -> int:
        """For a message that has begun to arrive. Decoding can take many times its size."""
        is_bulk = is_publish or connection in self.mesh.sessions
        return MAX_MESSAGE_BYTES if is_bulk else MAX_REQUEST_BYTES

    def received(self, connection: int, id: int, body: Body, size: int = 0) -> None:
        party = self._parties.get(connection)
        if party is None:
            return
        if isinstance(body, Bye):
            self._drop(connection, f"it hung up: {body.reason:.300}")
        elif session := self.mesh.sessions.get(connection):
            self.mesh.handle(session, id, body)
        elif isinstance(body, Greet):
            self._on_greet(connection, party, body)
        elif isinstance(body, PeerMessage) or party.greeted:
            self._hang_up(connection, "the connection has to start with a greeting")
        elif client := self._roster.client(party.key):
            self._gateway.handle(connection, client, id, body, size)
        else:
            remedy = f"On the node, run: tidelog client add NAME --key {party.key}"
            error = ForbiddenError(f"this key is not listed as a client. {remedy}")
            self._outbox.send(connection, id, Failure.of(error))

    def _on_greet(self, connection: int, party: _Party, greet: Greet) -> None:
        peer = self._roster.peer(party.key)
        if peer is None:
            self._audit_refusal(party.key, "an open connection")
            remedy = f"There, run: tidelog peer add NAME --key {party.key}"
            self._hang_up(connection, f"it refused this key. {remedy}")
        elif len(greet.send) + len(greet.receive) > MAX_PATTERNS:
            self._hang_up(connection, "the greeting has too many patterns")
        elif sum(s.peer.key == peer.key for s in self.mesh.sessions.values()) >= KEY_SESSIONS:
            cause = f"this key is at its limit of {KEY_SESSIONS} connections as a peer."
            self.refused(connection, 0, NodeUnavailableError(cause))
        else:
            if not party.greeted:
                self._greet(connection, peer)
            if connection in self._parties:
                self.mesh.open(connection, peer, greet)

    def refused(self, connection: int, id: int, error: TidelogError) -> None:
        """A message could not be taken. `id` is 0 unless it can be answered."""
        party, session = self._parties.get(connection), self.mesh.sessions.get(connection)
        if party is None:
            return
        if isinstance(error, NodeUnavailableError):
            self._outbox.audit_limit(error, party.key)
        else:
            self._outbox.audit_rarely("message_refused", f"refused: {error}", key=party.key)
        is_awaited = session and (asked := session.backfill.awaited) and asked.id == id
        if id and not is_awaited:
            self._outbox.send(connection, id, Failure.of(error))
        else:  # It may have been news that we cannot do without.
            self._hang_up(connection, str(error))

    def from_broker(self, id: int, body: Body) -> None:
        if isinstance(body, Sync):
            self._syncs.begin(id, body)
        elif isinstance(body, Cancel):
            self._syncs.cancel(body.id)
        elif isinstance(body, GetPeers):
            self.mesh.holdings.catch_up(lambda: self._report(id))
        else:
            self._outbox.broker_answered(id, body)

    def _report(self, id: int) -> None:
        status = self.mesh.book.report(list(self.mesh.sessions.values()))
        status.problems += self._problems()
        self._outbox.answer_broker(id, Status(status))

    def tick(self, now: float) -> float:
        """Call after every message. Returns when to call again, if none comes first."""
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_S
            for connection, party in list(self._parties.items()):
                if party.greeted and now - party.heard_at > SILENCE_S:
                    self._hang_up(connection, f"nothing was heard for {SILENCE_S:g} seconds")
        return min(self._syncs.tick(now), self.mesh.tick(now), self._sweep_at)
