"""What the link knows about each listed peer, whether or not it is connected."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, permutations

from msgspec.structs import replace

from ...model.batch import Control
from ...model.filter import matches_any
from ...model.grants import Peer
from ...model.peer_record import PEERS, PeerRecord, decode_peer_record
from ...model.state import JournalState
from ...model.status import NodeStatus, PeerStatus
from ...model.units import format_time
from .outbox import Outbox
from .session import Session

_LAST_SEEN_PRECISION_S = 600.0
_CHANNELS_NAMED = 50


@dataclass(slots=True)
class KnownPeer:
    peer: Peer
    status: PeerStatus
    record: PeerRecord


class PeerBook:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.peers: dict[str, KnownPeer] = {}
        self._stored: dict[str, PeerRecord] = {}

    def load(self, stored: dict[str, bytes], removed: JournalState) -> None:
        self._stored = {name: decode_peer_record(record) for name, record in stored.items()}
        for name, known in self.peers.items():
            record = self._stored.get(name)
            is_same = record and record.key == known.peer.key
            known.record = (
                record if record and is_same else PeerRecord(known.peer.key, 0, removed.head)
            )

    def configure(self, peers: Sequence[Peer], removed: JournalState) -> None:
        before, self.peers = self.peers, {}
        for peer in peers:
            known = before.get(peer.name)
            if known is None or known.peer.key != peer.key:
                known = KnownPeer(
                    peer, PeerStatus(peer.name), PeerRecord(peer.key, 0, removed.head)
                )
            known.peer = peer
            self.peers[peer.name] = known

    def note(self, session: Session) -> None:
        known = self.peers.get(session.peer.name)
        if known and known.peer.key == session.peer.key and session.unsent() is not None:
            seen = self._outbox.wall() - (self._outbox.clock() - session.heard_at)
            known.record = replace(known.record, taken=session.taken, last_seen=seen)

    def audit_retention(self, removed: JournalState) -> None:
        """`removed` is what retention has removed since the last call."""
        newest_first = sorted(removed.channels.items(), key=lambda item: -item[1].last)
        ages = [-tally.last for _, tally in newest_first]
        for name, known in self.peers.items():
            safe = max(known.record.taken, known.record.audited)
            untaken = islice(newest_first, bisect_left(ages, -safe))
            shared = (channel for channel, _ in untaken if matches_any(known.peer.send, channel))
            if channels := ", ".join(sorted(islice(shared, _CHANNELS_NAMED))):
                message = f"retention removed events that {name} had not taken: {channels:.500}"
                self._outbox.audit("expired_unsent", message, peer=name)
                known.record = replace(known.record, audited=removed.head)

    def changes(self) -> list[Control]:
        """The records that differ enough from the journal's to be worth a write."""
        changes = [Control(PEERS, name, None) for name in self._stored if name not in self.peers]
        for name, known in self.peers.items():
            record, stored = known.record, self._stored.get(name)
            if (
                stored is None
                or replace(stored, last_seen=record.last_seen) != record
                or abs((record.last_seen or 0) - (stored.last_seen or 0)) > _LAST_SEEN_PRECISION_S
            ):
                changes.append(Control(PEERS, name, record.encode()))
        return changes

    def stored(self, changes: list[Control]) -> None:
        for change in changes:
            if change.value is None:
                self._stored.pop(change.key, None)
            else:
                self._stored[change.key] = decode_peer_record(change.value)

    def report(self, sessions: Sequence[Session]) -> NodeStatus:
        report = NodeStatus()
        for session in sessions:
            self.note(session)
        for name, known in self.peers.items():
            status = _describe(
                known, [session for session in sessions if session.peer.name == name]
            )
            report.peers.append(status)
        return report


def _describe(known: KnownPeer, sessions: list[Session]) -> PeerStatus:
    status = replace(known.status)
    if known.record.last_seen is not None:
        status.last_seen = format_time(known.record.last_seen)
    if not sessions:
        status.problem = status.problem or (None if known.peer.address else "it has not dialled in")
        return status
    # A session that a restarted peer left behind falls silent when the new one opens.
    status.key_in_use_twice = any(
        one.instance != other.instance and one.heard_at > other.opened_at >= one.opened_at
        for one, other in permutations(sessions, 2)
    )
    latest = max(sessions, key=lambda session: session.heard_at)
    current = [s for s in sessions if status.key_in_use_twice or s.instance == latest.instance]
    status.connected, status.problem = True, latest.backfill.problem
    if status.key_in_use_twice:
        status.problem = "two nodes use this key. Run `tidelog key --new` on one of them"
    unsent = [count for session in current if (count := session.unsent()) is not None]
    if len(unsent) == len(current):
        status.unsent = max(unsent)
    if all(session.is_started and session.their_last for session in current):
        status.behind = max(session.backfill.lacking() for session in current)
    return status
