"""`tidelog peer add` and `peer list`."""

from ..model.grants import Peer
from ..model.terms import DEFAULT_PING_S, Terms
from ..transport.directory.config import load_roster
from ..transport.directory.edits import add_party
from ..transport.directory.layout import NodeDirectory
from .terminal import say

_PING_BYTES = 280
_NOTABLE_SHARE = 0.2


def add_peer(directory: NodeDirectory, peer: Peer, is_limited: bool) -> None:
    add_party(directory, peer)
    shared = "" if is_limited else ", sharing every channel. Use --channel to share fewer"
    say(f"added peer {peer.name}{shared}")
    terms = Terms.of(peer)
    for budget in terms.budgets:
        share = budget.period_s / (terms.ping_s or DEFAULT_PING_S) * _PING_BYTES / budget.size
        if share > _NOTABLE_SHARE:
            say(
                f"warning: pings alone would take {share:.0%} of {budget}. "
                "Give a longer --ping, here or on the peer."
            )


def print_peers(directory: NodeDirectory) -> None:
    from .tables import print_table

    directory.require()
    rows = [
        (peer.name, peer.address, peer.send, peer.receive, _flags(peer), peer.key)
        for peer in load_roster(directory).peers
    ]
    print_table(("peer", "address", "send", "receive", "link", "key"), rows)


def _flags(peer: Peer) -> list[str]:
    given = [("ping", peer.ping), ("linger", peer.linger), *(("budget", b) for b in peer.budget)]
    return [f"{name}={value}" for name, value in given if value is not None]
