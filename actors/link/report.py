"""The link's part of `status`."""

from itertools import permutations

from msgspec.structs import replace

from ...model.status import NodeStatus, PeerStatus
from ...model.units import format_duration, format_time
from .peer_book import KnownPeer, PeerBook
from .session import Session

_NAMED = 5


def describe_all(book: PeerBook, own_name: str) -> NodeStatus:
    """A node's name is its events' source, so namesakes that give the same id lose events."""
    status = NodeStatus(peers=[describe(book, known) for known in book.peers.values()])
    namesakes: dict[str, list[PeerStatus]] = {}
    for peer in status.peers:
        if peer.node_name:
            namesakes.setdefault(peer.node_name, []).append(peer)
    for name, peers in namesakes.items():
        if len(peers) > 1:
            who = ", ".join(peer.name for peer in peers[:_NAMED])
            who = f"peers {who}" + f" and {len(peers) - _NAMED:,} more" * (len(peers) > _NAMED)
            status.problems.append(problem := _shared(who, name))
        elif name == own_name:
            problem = _shared("it and this node", name)
        else:
            continue
        for peer in peers:
            peer.problem = peer.problem or problem
    del status.problems[_NAMED:]
    return status


def _shared(who: str, name: str) -> str:
    return (
        f"{who} share the node name {name}, so their events with the same id count as one. "
        "Give each its own with `tidelog config set name NAME`"
    )


def describe(book: PeerBook, known: KnownPeer) -> PeerStatus:
    book.note(known)
    meter, sessions = known.meter, known.sessions
    status = replace(known.status, bytes_sent=meter.sent, bytes_received=meter.received)
    status.budget_left_bytes = meter.left()
    if known.record.last_seen is not None:
        status.last_seen = format_time(known.record.last_seen)
    status.untaken = book.untaken(known)
    status.node_name = known.record.condition.name or None
    status.their_problems = list(known.record.condition.problems)
    if not sessions:
        if not (known.peer.address or known.record.exchange.echo):
            status.problem = status.problem or "it has not dialled in"
        return status
    # A session that a restarted peer left behind falls silent when the new one opens.
    status.key_in_use_twice = any(
        one.instance != other.instance and one.heard_at > other.opened_at >= one.opened_at
        for one, other in permutations(sessions, 2)
    )
    latest = max(sessions, key=lambda session: session.heard_at)
    current = [s for s in sessions if status.key_in_use_twice or s.instance == latest.instance]
    status.connected, status.held_by_budget = True, bool(latest.pipe and meter.spent())
    status.problem = latest.problem() or _restraint(known, latest)
    if status.key_in_use_twice:
        status.problem = "two nodes use this key. Run `tidelog key --new` on one of them"
    status.unsent = _most([session.unsent() for session in current])
    status.untaken = status.untaken if status.unsent is None else status.unsent
    status.behind = _most([session.behind() for session in current])
    status.holes = {
        channel: events
        for lane in latest.lanes.values()
        for channel, events in lane.their_holes.items()
    }
    return status


def _restraint(known: KnownPeer, session: Session) -> str | None:
    if session.pipe is None:
        flags = ", ".join(known.terms.flags())
        return f"its release cannot honour {flags}. Upgrade tidelog there" if flags else None
    if budget := known.meter.spent():
        refill = f"More comes in {format_duration(known.meter.refill_s())}"
        return f"its budget of {budget} is spent, so only high priority passes. {refill}"
    return None


def _most(counts: list[int | None]) -> int | None:
    return None if None in counts else max(filter(None, counts), default=0)
