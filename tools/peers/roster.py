"""`tidelog peer add` and `peer list`."""

import time

from ...model.grants import Peer
from ...model.terms import DEFAULT_PING_S, Terms
from ...model.units import to_the_second
from ...transport.directory.config import load_roster
from ...transport.directory.edits import add_party
from ...transport.directory.layout import NodeDirectory
from ..common.terminal import print_json, say

_PING_BYTES = 280
_NOTABLE_SHARE = 0.2


def add_peer(directory: NodeDirectory, peer: Peer, is_limited: bool) -> None:
    add_party(directory, peer)
    shared = "" if is_limited else ", sharing every channel. Use --channel to share fewer"
    say(f"added peer {peer.name}{shared}")
    warn_of_pings(peer)


def warn_of_pings(peer: Peer) -> None:
    terms = Terms.of(peer)
    for budget in terms.budgets:
        share = budget.period_s / (terms.ping_s or DEFAULT_PING_S) * _PING_BYTES / budget.size
        if share > _NOTABLE_SHARE:
            say(
                f"warning: pings alone would take {share:.0%} of {budget}. "
                "Give a longer --ping, here or on the peer."
            )


def print_peers(directory: NodeDirectory, silent_s: float | None, as_json: bool) -> None:
    from ..common.tables import print_table

    directory.require()
    peers = load_roster(directory).peers
    if silent_s is None and not as_json:
        rows = [
            (own.name, own.address, own.send, own.receive, _flags(own), own.key) for own in peers
        ]
        print_table(("peer", "address", "send", "receive", "link", "key"), rows)
        return
    from .sightings import sight

    sightings = sight(directory, peers)
    if silent_s is not None:
        sightings = [own for own in sightings if own.is_silent_since(time.time() - silent_s)]
        sightings.sort(key=lambda own: own.last_seen or "")
    if as_json:
        print_json(sightings)
    else:
        print_table(
            ("peer", "last seen", "it last said"),
            [
                (
                    own.name,
                    to_the_second(own.last_seen) if own.last_seen else "never",
                    own.their_problems,
                )
                for own in sightings
            ],
        )


def _flags(peer: Peer) -> list[str]:
    given = [("ping", peer.ping), ("linger", peer.linger), *(("budget", b) for b in peer.budget)]
    return [f"{name}={value}" for name, value in given if value is not None]
