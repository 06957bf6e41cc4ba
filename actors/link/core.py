"""The peer link's state machine: who is on each connection, and what they may do.

A key is checked on every message, not only in the handshake, so a change to the roster takes effect
on open connections. A link serves one broker; when that is lost, a new link starts from nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...model.admission import Application
from ...model.errors import ForbiddenError, NodeUnavailableError, TidelogError, UnsupportedError
from ...model.grants import Peer, Roster
from ...model.limits import MAX_MESSAGE_BYTES, MAX_PATTERNS
from ...model.terms import DEFAULT_PING_S, Terms
from ...model.version import VERSION
from ...transport.messages.carrying import CarryRequest
from ...transport.messages.client import AwaitCopies, Done, Failure, GetPeers, Status, Sync
from ...transport.messages.envelope import Body
from ...transport.messages.features import FEATURES
from ...transport.messages.internal.broker import Cancel
from ...transport.messages.internal.writer import Settle
from ...transport.messages.joining import MAX_REDEEM_BYTES, Redeem
from ...transport.messages.peer import Bye, Greet, PeerMessage
from .carry.carrier import Carrier
from .carry.errands import Errands
from .condition import OwnCondition
from .copies import Copies
from .gateway import MAX_REQUEST_BYTES, Gateway
from .mesh import Mesh
from .outbox import Outbox
from .pipe.pipe import FIRST_PATIENCE_S
from .report import describe_all
from .syncs import Syncs

KEY_SESSIONS = 8
"""Two nodes that dial each other have two, and a restart leaves as many behind for a while."""


@dataclass(slots=True)
class _Party:
    key: str
    has_dialled: bool
    """Whether this node did."""
    greeted: Peer | None = None
    """The peer that we took it for when we greeted it."""


class Link:
    def __init__(
        self,
        roster: Roster,
        instance: int,
        outbox: Outbox,
        problems: Callable[[], list[str]] = list,
        name: str = "",
    ) -> None:
        """`problems` gives what the shell has to add to `status`."""
        self._instance, self._outbox, self._problems = instance, outbox, problems
        self.mesh = Mesh(outbox, self._hang_up)
        self._name, self.condition = name, OwnCondition(name, self.mesh, outbox)
        self.applications: dict[int, tuple[int, Application]] = {}
        """By connection, with the request's id. The shell decides them, since that is a write."""
        self._syncs = Syncs(self.mesh, outbox)
        self._copies = Copies(self.mesh, outbox)
        self._carrier = Carrier(self.mesh, outbox, self.condition, instance)
        self._errands = Errands(outbox)
        self._gateway = Gateway(outbox)
        self._parties: dict[int, _Party] = {}
        self._greeted_at: dict[int, float] = {}
        """For each connection that has not greeted back, oldest first."""
        self.configure(roster)

    def configure(self, roster: Roster) -> None:
        self._roster = roster
        for connection, party in list(self._parties.items()):
            if (peer := party.greeted) is None:
                continue
            if roster.peer(party.key) != peer:
                self._hang_up(connection, "its grants were changed")
            elif Terms.of(peer, roster.policies) != self.mesh.book.peers[peer.name].terms:
                self._hang_up(connection, "its priorities were changed")
        self.mesh.book.configure(roster)
        self._gateway.configure(roster)

    def admits(self, key: str, host: str) -> bool:
        if self._roster.peer(key) or self._roster.client(key) or self._roster.invitation(key):
            return True
        self._audit_refusal(key, host)
        return False

    def _audit_refusal(self, key: str, host: str) -> None:
        if whose := self._roster.former_holder(key):
            message = f"refused the key of {whose}, which was removed, from {host}"
            self._outbox.audit_rarely("key_refused", message, key=key)
            return
        command = f"tidelog peer add NAME --key {key}"
        message = f"refused a key from {host}. To admit it, run: {command} (or `client add`)"
        self._outbox.audit_rarely("key_refused", message, key=key, command=command)

    # Connections

    def opened(self, connection: int, key: str, dialled: bool) -> None:
        self._parties[connection] = _Party(key, dialled)
        if dialled and (peer := self._roster.peer(key)):
            self._greeted_at[connection] = self._outbox.clock()
            self._greet(connection, peer)

    def heard(self, connection: int, size: int) -> None:
        """A frame or a fragment arrived."""
        if session := self.mesh.sessions.get(connection):
            session.heard(size)

    def closed(self, connection: int, reason: str) -> None:
        """It ended by itself, and not because this node has withdrawn anything from the peer."""
        self.mesh.keep_arrived(connection)
        self._forget(connection, reason)

    def _forget(self, connection: int, reason: str) -> None:
        party = self._parties.pop(connection, None)
        self._greeted_at.pop(connection, None)
        self.mesh.close(connection)
        self._gateway.closed(connection)
        self.condition.closed(connection)
        self.applications.pop(connection, None)
        if party and party.greeted:
            self.unreachable(party.greeted.name, reason)

    def is_working(self, connection: int) -> bool:
        session = self.mesh.sessions.get(connection)
        return session is not None and any(lane.their_last for lane in session.lanes.values())

    def ping_s(self, name: str) -> float:
        known = self.mesh.book.peers.get(name)
        return known.agreement.ping_s if known else DEFAULT_PING_S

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
        opening = self.mesh.book.opening(peer, self.condition.greet(connection, peer))
        greet = Greet(VERSION, self._instance, peer.send, peer.receive, FEATURES, opening)
        self._outbox.send(connection, 0, greet)

    def _hang_up(self, connection: int, reason: str) -> None:
        self._outbox.send(connection, 0, Bye(reason))
        self._drop(connection, reason)

    def _drop(self, connection: int, reason: str) -> None:
        self._outbox.close(connection)
        self._forget(connection, reason)

    # Messages

    def size_limit(self, connection: int, is_publish: bool) -> int:
        """For a message that has begun to arrive. Decoding can take many times its size."""
        if (party := self._parties.get(connection)) and self._roster.invitation(party.key):
            return MAX_REDEEM_BYTES
        is_bulk = is_publish or connection in self.mesh.sessions
        return MAX_MESSAGE_BYTES if is_bulk else MAX_REQUEST_BYTES

    def has_pipe(self, connection: int) -> bool:
        return connection in self.mesh.sessions and self.mesh.sessions[connection].pipe is not None

    def frame_received(self, connection: int, frame: bytes) -> None:
        try:
            self.mesh.on_frame(self.mesh.sessions[connection], frame)
        except TidelogError as error:
            self.refused(connection, 0, error)

    def received(self, connection: int, id: int, body: Body, size: int = 0) -> None:
        party = self._parties.get(connection)
        if party is None:
            return
        if isinstance(body, Bye):
            self._drop(connection, f"it hung up: {body.reason:.300}")
        elif self.has_pipe(connection):
            self.refused(connection, 0, UnsupportedError("a message came outside of any frame."))
        elif session := self.mesh.sessions.get(connection):
            self.mesh.handle(session, session.lanes["normal"], id, body)
        elif isinstance(body, Redeem) or self._roster.invitation(party.key):
            self._on_redeem(connection, party, id, body)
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

    def _on_redeem(self, connection: int, party: _Party, id: int, body: Body) -> None:
        if isinstance(body, Redeem) and self._roster.invitation(party.key):
            self.applications[connection] = (
                id,
                Application(party.key, body.key, body.name, body.attempt),
            )
        else:
            error = ForbiddenError("an invitation is needed to join, and is good for nothing else.")
            self._outbox.send(connection, id, Failure.of(error))
            self._drop(connection, str(error))

    def decided(self, connection: int, answer: Body) -> None:
        if waiting := self.applications.pop(connection, None):
            self._outbox.send(connection, waiting[0], answer)
            if isinstance(answer, Failure):
                self._outbox.audit_rarely("join_refused", f"refused a join: {answer.message}")
            self._drop(connection, "it has its answer")

    def _on_greet(self, connection: int, party: _Party, greet: Greet) -> None:
        peer = self._roster.peer(party.key)
        if peer is None:
            self._audit_refusal(party.key, "an open connection")
            remedy = f"There, run: tidelog peer add NAME --key {party.key}"
            self._hang_up(connection, f"it refused this key. {remedy}")
        elif len(greet.send) + len(greet.receive) > MAX_PATTERNS:
            self._hang_up(connection, "the greeting has too many patterns")
        elif len(self.mesh.book.peers[peer.name].sessions) >= KEY_SESSIONS:
            cause = f"this key is at its limit of {KEY_SESSIONS} connections as a peer."
            self.refused(connection, 0, NodeUnavailableError(cause))
        else:
            if not party.greeted:
                self._greet(connection, peer)
            if connection in self._parties:
                self._greeted_at.pop(connection, None)
                self.mesh.open(connection, peer, greet, party.has_dialled)

    def refused(self, connection: int, id: int, error: TidelogError) -> None:
        """A message could not be taken. `id` is 0 unless it can be answered."""
        party, session = self._parties.get(connection), self.mesh.sessions.get(connection)
        if party is None:
            return
        if isinstance(error, NodeUnavailableError):
            self._outbox.audit_limit(error, party.key)
        else:
            self._outbox.audit_rarely("message_refused", f"refused: {error}", key=party.key)
        asked = session and session.lanes["normal"].backfill.awaited
        if id and not (asked and asked.id == id) and not self.has_pipe(connection):
            self._outbox.send(connection, id, Failure.of(error))
        else:  # It may have been news that we cannot do without.
            self._hang_up(connection, str(error))

    def from_broker(self, id: int, body: Body) -> None:
        if isinstance(body, Sync):
            self._syncs.begin(id, body)
        elif isinstance(body, AwaitCopies):
            self._copies.begin(id, body)
        elif isinstance(body, CarryRequest):
            self._errands.begin(id, self._carrier.serve(body))
        elif isinstance(body, Cancel):
            self._errands.cancel(body.id)
            self._copies.cancel(body.id)
            self._syncs.cancel(body.id)
        elif isinstance(body, Settle):
            done = partial(self._outbox.answer_broker, id, Done())
            self.mesh.holdings.catch_up(partial(self.mesh.recorder.flush, done))
        elif isinstance(body, GetPeers):
            self.mesh.holdings.catch_up(lambda: self._report(id))
        else:
            self._outbox.broker_answered(id, body)

    def _report(self, id: int) -> None:
        status = describe_all(self.mesh.book, self._name)
        status.problems += self._problems()
        self._outbox.answer_broker(id, Status(status))

    def tick(self, now: float) -> float:
        """Call after every message. Returns when to call again, if none comes first."""
        give_up_at = float("inf")
        while self._greeted_at:
            connection, greeted_at = next(iter(self._greeted_at.items()))
            if now < greeted_at + FIRST_PATIENCE_S:
                give_up_at = greeted_at + FIRST_PATIENCE_S
                break
            self._hang_up(connection, f"nothing was heard for {FIRST_PATIENCE_S:g} seconds")
        self._errands.work()
        wake_at = min(self._syncs.tick(now), self._copies.tick(now), self.mesh.tick(now))
        return now if self._errands.has_work else min(wake_at, give_up_at)
