"""When each peer was last seen and what it said, whether the node runs or not."""

from collections.abc import Sequence
from datetime import datetime

from msgspec.structs import astuple

from ...model.grants import Peer
from ...model.peer_record import PEERS, PeerRecord, decode_peer_records
from ...model.units import format_time
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.client import GetPeers, Status
from ..common.access import ask, if_stopped, open_journal


class Sighting(Peer, frozen=True):
    connected: bool = False
    last_seen: str | None = None
    their_problems: Sequence[str] = ()

    def is_silent_since(self, moment: float) -> bool:
        if self.connected:
            return False
        return not self.last_seen or datetime.fromisoformat(self.last_seen).timestamp() <= moment


def sight(directory: NodeDirectory, peers: Sequence[Peer]) -> list[Sighting]:
    with if_stopped(directory, needs_journal=False) as stopped:
        return _as_recorded(directory, peers) if stopped else _as_running(directory, peers)


def _as_running(directory: NodeDirectory, peers: Sequence[Peer]) -> list[Sighting]:
    seen = {
        own.name: (own.connected, own.last_seen, own.their_problems)
        for own in ask(directory, GetPeers(), Status).part.peers
    }
    return [Sighting(*astuple(peer), *seen.get(peer.name, ())) for peer in peers]


def _as_recorded(directory: NodeDirectory, peers: Sequence[Peer]) -> list[Sighting]:
    records: dict[str, PeerRecord] = {}
    if directory.has_journal():
        with open_journal(directory) as journal:
            records = decode_peer_records(journal.state.controls.get(PEERS, {}))
    seen = {
        (name, own.key): (False, format_time(own.last_seen), own.condition.problems)
        for name, own in records.items()
        if own.last_seen is not None
    }
    return [Sighting(*astuple(peer), *seen.get((peer.name, peer.key), ())) for peer in peers]
