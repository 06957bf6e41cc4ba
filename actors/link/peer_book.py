"""What the link knows about each listed peer, whether or not it is connected."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from msgspec.structs import replace

from ...model.batch import Control
from ...model.filter import matches_any
from ...model.grants import Peer
from ...model.peer_record import PEERS, PeerRecord, decode_peer_record
from ...model.state import JournalState
from ...model.status import NodeStatus, PeerStatus
from ...model.units import format_time
from .ports import Ports
from .session import Session

_LAST_SEEN_PRECISION_S = 600.0


@dataclass(slots=True)
class Page:
    peer: Peer
    status: PeerStatus
    record: PeerRecord


class PeerBook:
    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self.pages: dict[str, Page] = {}
        self._stored: dict[str, PeerRecord] = {}

    def load(self, stored: dict[str, bytes], floor: JournalState) -> None:
        self._stored = {name: decode_peer_record(record) for name, record in stored.items()}
        for name, page in self.pages.items():
            record = self._stored.get(name)
            is_same = record and record.key == page.peer.key
            page.record = record if record and is_same else PeerRecord(page.peer.key, 0, floor.head)

    def configure(self, peers: Sequence[Peer], floor: JournalState) -> None:
        known, self.pages = self.pages, {}
        for peer in peers:
            page = known.get(peer.name)
            if page is None or page.peer.key != peer.key:
                page = Page(peer, PeerStatus(peer.name), PeerRecord(peer.key, 0, floor.head))
            page.peer = peer
            self.pages[peer.name] = page

    def note(self, session: Session) -> None:
        page = self.pages.get(session.peer.name)
        if page and page.peer.key == session.peer.key and session.unsent() is not None:
            seen = self._ports.wall() - (self._ports.clock() - session.heard_at)
            page.record = replace(page.record, taken=session.taken, last_seen=seen)

    def audit_retention(self, floor: JournalState) -> None:
        for name, page in self.pages.items():
            safe = max(page.record.taken, page.record.audited)
            channels = ", ".join(
                channel
                for channel, tally in floor.channels.items()
                if tally.last > safe and matches_any(page.peer.send, channel)
            )
            if channels:
                message = f"retention removed events that {name} had not taken: {channels:.500}"
                self._ports.audit("expired_unsent", message, peer=name)
                page.record = replace(page.record, audited=floor.head)

    def changes(self) -> list[Control]:
        """The records that differ enough from the journal's to be worth a write."""
        changes = [Control(PEERS, name, None) for name in self._stored if name not in self.pages]
        for name, page in self.pages.items():
            record, stored = page.record, self._stored.get(name)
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
        for name, page in self.pages.items():
            status = _describe(page, [session for session in sessions if session.peer.name == name])
            report.peers.append(status)
        return report


def _describe(page: Page, sessions: list[Session]) -> PeerStatus:
    status = replace(page.status)
    if page.record.last_seen is not None:
        status.last_seen = format_time(page.record.last_seen)
    if not sessions:
        status.problem = status.problem or (None if page.peer.address else "it has not dialled in")
        return status
    # A session that a restarted peer left behind falls silent when the new one opens.
    status.key_in_use_twice = any(
        one.instance != other.instance and one.heard_at > other.opened_at >= one.opened_at
        for one, other in permutations(sessions, 2)
    )
    latest = max(sessions, key=lambda session: session.heard_at)
    current = [s for s in sessions if status.key_in_use_twice or s.instance == latest.instance]
    status.connected, status.problem = True, latest.sink.problem
    if status.key_in_use_twice:
        status.problem = "two nodes use this key. Run `tidelog key --new` on one of them"
    unsent = [count for session in current if (count := session.unsent()) is not None]
    if len(unsent) == len(current):
        status.unsent = max(unsent)
    if all(session.is_started and session.their_last for session in current):
        status.behind = max(session.sink.lacking() for session in current)
    return status
