"""What the link knows about each listed peer, whether or not it is connected."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from ...model.batch import Control
from ...model.dropped import Dropped, Gone
from ...model.exchange import Exchange
from ...model.filter import matches_any, may_overlap
from ...model.grants import Peer, Roster
from ...model.peer_record import (
    MOST_EXCEPTIONS,
    PEERS,
    Condition,
    MeterState,
    PeerRecord,
    Route,
    Taken,
    decode_peer_records,
)
from ...model.routes import Routes
from ...model.state import JournalState
from ...model.status import PeerStatus
from ...model.terms import Agreement, Terms
from ...transport.messages.internal.link import Past
from ...transport.messages.peer import Greet, Opening
from .holdings import Holdings
from .lane import Lane
from .outbox import Outbox
from .pipe.meter import HANDSHAKE_BYTES, SAVE_CLOCK_S, Meter
from .session import Session, opening_of
from .totals import Grants

_LAST_SEEN_PRECISION_S = 600.0
_CHANNELS_NAMED = 50
_RECORDS_PER_WRITE = 1000
_BUDGET_AUDIT_S = 3600.0


@dataclass(slots=True, eq=False)
class KnownPeer:
    peer: Peer
    terms: Terms
    """Ours."""
    status: PeerStatus
    record: PeerRecord
    meter: Meter
    sessions: list[Session] = field(default_factory=list)
    """Oldest first."""
    audit_budget_at: float = 0.0
    is_only_source: bool | None = None
    """Worked out when it is first needed, since that looks at every other peer."""
    is_fragile: bool = False
    """Its last connection ended before the first offers had been made and asked for."""

    @property
    def grants(self) -> Grants:
        return self.peer.send, self.record.taken.route.receive

    @property
    def agreement(self) -> Agreement:
        """As of the last greeting, so that it also binds a side that cannot reach the other."""
        return Agreement(self.terms, self.record.their_terms)


class PeerBook:
    def __init__(self, outbox: Outbox, holdings: Holdings) -> None:
        self._outbox, self._holdings = outbox, holdings
        self.peers: dict[str, KnownPeer] = {}
        self.has_urgent_channels = False
        """Whether a commit can be a reason to dial."""
        self.has_limits = self.is_awaited = False
        """Whether a policy drops events, and whether one waits for a peer."""
        self._stored: dict[str, PeerRecord] = {}
        self._changed: dict[str, None] = {}
        """The names whose records may differ from the journal's."""
        self._look_at = 0.0
        """At all budgets, whose clocks run while a peer is away."""
        self._dialled = Routes[KnownPeer]()

    def configure(self, roster: Roster) -> None:
        before, self.peers, self._dialled = self.peers, {}, Routes()
        for peer in roster.peers:
            known, terms = before.get(peer.name), Terms.of(peer, roster.policies)
            if known is None or known.peer.key != peer.key:
                record = PeerRecord(peer.key, 0, self._holdings.removed.head)
                meter = Meter(self._outbox.uptime)
                known = KnownPeer(peer, terms, PeerStatus(peer.name), record, meter)
            known.peer, known.terms, self.peers[peer.name] = peer, terms, known
            known.is_only_source = None
            self._agree(known)
            if peer.address:
                self._dialled.add(known, peer.send)
        self._changed |= dict.fromkeys([*before, *self.peers])
        self.has_limits = any(own.age or own.size or own.latest for own in roster.policies)
        self.is_awaited = any(own.until_peer for own in roster.policies)
        self._track_totals()

    def _track_totals(self) -> None:
        if (holdings := self._holdings).is_known:
            wanted = (known.grants for known in self.peers.values())
            holdings.totals.track(wanted, holdings.held, holdings.removed.held)

    def _agree(self, known: KnownPeer) -> None:
        agreement = known.agreement
        known.meter.set_budgets(agreement.budgets)
        self.has_urgent_channels |= bool(known.peer.address) and "high" in agreement.priorities

    def load(self, past: Past) -> None:
        self._stored = decode_peer_records(past.peers)
        self._changed |= dict.fromkeys([*self._stored, *self.peers])
        for name, known in self.peers.items():
            record = self._stored.get(name)
            if record is None or record.key != known.peer.key:
                known.record = replace(known.record, audited=self._holdings.removed.head)
                continue
            known.record = record
            self._agree(known)
            known.meter.restore(record.meter)
        self._track_totals()

    # Sessions

    def opening(self, peer: Peer, condition: Condition) -> Opening:
        known = self.peers[peer.name]
        if known.is_only_source is None:
            known.is_only_source = not any(
                may_overlap(ours, theirs)
                for other in self.peers.values()
                if other is not known
                for ours in peer.receive
                for theirs in other.peer.receive
            )
        return Opening(
            known.terms,
            known.meter.spending(),
            known.record.bookmark,
            known.is_only_source,
            known.is_fragile,
            condition,
            known.record.high_bookmark,
        )

    def opened(self, session: Session, greet: Greet) -> None:
        known, opening = self.peers[session.peer.name], opening_of(greet) or Opening()
        for other in known.sessions:
            other.is_outdated |= (other.instance, other.route) != (session.instance, session.route)
        known.sessions.append(session)
        session.is_fragile = bool(session.pipe) and (known.is_fragile or opening.is_fragile)
        known.status.problem = None
        self.introduce(known, session.route, opening.terms, opening.condition)
        self.set_exchange(known, known.record.exchange.met(session.instance))
        known.meter.meet(opening.spending)
        known.meter.count(HANDSHAKE_BYTES, HANDSHAKE_BYTES)

    def introduce(self, known: KnownPeer, route: Route, terms: Terms, condition: Condition) -> None:
        """What the peer says of itself, in a greeting or on a parcel's cover."""
        if route != known.record.taken.route:
            taken = known.record.taken.rerouted(route, self._holdings.held.channels)
            known.record = replace(known.record, taken=taken)
            self._track_totals()
        known.record = replace(known.record, their_terms=terms)
        self.set_condition(known, condition)
        self._agree(known)

    def closed(self, session: Session, has_all_holes: bool) -> None:
        known = self.peers[session.peer.name]
        self.note(known, has_all_holes)
        known.sessions.remove(session)
        known.is_fragile = not all(lane.has_opened for lane in session.lanes.values())

    def is_standby(self, session: Session) -> bool:
        """Two nodes that dial each other have two sessions, and only the newer is used."""
        newest = self.peers[session.peer.name].sessions[-1]
        return newest is not session and newest.instance == session.instance and bool(newest.pipe)

    def on_traffic(self, session: Session) -> bool:
        """Returns whether the peer's record should be journalled soon."""
        known, now = self.peers[name := session.peer.name], self._outbox.clock()
        self._changed[name] = None
        if session.pipe and now >= known.audit_budget_at and (budget := known.meter.spent()):
            known.audit_budget_at = now + max(_BUDGET_AUDIT_S, budget.period_s / 30)
            message = f"the link to {name} has spent its budget of {budget}"
            self._outbox.audit("budget_spent", f"{message}. Only high priority passes", peer=name)
        stored = self._stored.get(name)
        return known.meter.has_much_since(stored.meter if stored else MeterState())

    def dial_for_urgent(self, channels: Iterable[str]) -> None:
        for channel in channels if self.has_urgent_channels else ():
            for known in self.away(channel):
                if known.agreement.priority(channel) == "high":
                    self._outbox.redial(known.peer.name)

    def away(self, channel: str) -> list[KnownPeer]:
        """Those that this node dials and sends the channel to, and that are not connected."""
        near = self._dialled.near(channel)
        return [own for own in near if not own.sessions and matches_any(own.peer.send, channel)]

    # Records

    def note(self, known: KnownPeer, has_all_holes: bool = False) -> None:
        """Brings the record up to date. A session that has not got anywhere changes nothing."""
        if not (sessions := [own for own in known.sessions if own.has_reported()]):
            return
        latest, record = max(sessions, key=lambda session: session.heard_at), known.record
        seen = self._outbox.wall() - (self._outbox.clock() - latest.heard_at)
        taken, head = record.taken, self._holdings.head
        for session in (own for own in sessions if not own.is_outdated):
            for lane in (own for own in session.lanes.values() if own.has_reported):
                taken = _raised(taken, lane, head)
            if (unsent := session.unsent()) is not None:
                held = self._holdings.totals[known.grants].held
                taken = replace(taken, events=max(0, held - unsent))
        known.record = replace(record, last_seen=seen)
        self.set_taken(known, taken.placed({}))
        if has_all_holes:
            of_all = sessions[-1].bookmark() or record.bookmark
            of_high = sessions[-1].high_bookmark(of_all)
            known.record = replace(known.record, bookmark=of_all, high_bookmark=of_high)

    def set_taken(self, known: KnownPeer, taken: Taken) -> None:
        known.record = replace(known.record, taken=taken, position=taken.lowest())
        self._changed[known.peer.name] = None

    def set_condition(self, known: KnownPeer, condition: Condition) -> None:
        known.record = replace(known.record, condition=condition)
        self._changed[known.peer.name] = None

    def set_exchange(self, known: KnownPeer, exchange: Exchange) -> None:
        known.record = replace(known.record, exchange=exchange)
        self._changed[known.peer.name] = None

    def note_all(self) -> None:
        self._changed |= {name: None for name, known in self.peers.items() if known.sessions}

    def untaken(self, known: KnownPeer) -> int:
        total = self._holdings.totals[known.grants]
        return max(0, total.held - max(total.gone, known.record.taken.events))

    def audit_drops(self, dropped: Dropped) -> None:
        lasts = {channel: gone.last for channel, gone in dropped.channels.items()}
        shares = self._holdings.totals.shares(sorted(lasts, key=lambda own: -lasts[own]))
        for name, known in self.peers.items():
            if not (shared := shares.get(known.grants)):
                continue
            self.note(known)
            unsafe = bisect_left(shared, -known.record.position, key=lambda own: -lasts[own])
            untaken = (c for c in islice(shared, unsafe) if known.record.taken.of(c) < lasts[c])
            if lost := list(islice(untaken, _CHANNELS_NAMED)):
                self._outbox.audit_rarely("expired_unsent", _expired_unsent(name, lost), peer=name)

    def audit_retention(self, removed: JournalState) -> None:
        """`removed` is what retention has removed since the last call."""
        dropped, nothing = self._holdings.dropped, Gone()
        lost = (
            own
            for own in removed.channels.items()
            if own[1].last > dropped.get(own[0], nothing).reach
        )
        newest_first = sorted(lost, key=lambda item: -item[1].last)
        ages = [-tally.last for _, tally in newest_first]
        for name, known in self.peers.items():
            self.note(known)
            safe, taken = max(known.record.position, known.record.audited), known.record.taken
            shared = (
                channel
                for channel, tally in islice(newest_first, bisect_left(ages, -safe))
                if matches_any(known.peer.send, channel) and taken.of(channel) < tally.last
            )
            if channels := list(islice(shared, _CHANNELS_NAMED)):
                self._outbox.audit("expired_unsent", _expired_unsent(name, channels), peer=name)
                known.record, self._changed[name] = (
                    replace(known.record, audited=removed.head),
                    None,
                )

    def changes(self, has_all_holes: bool) -> list[Control]:
        """The records that differ enough from the journal's to be worth a write."""
        if (now := self._outbox.clock()) >= self._look_at:
            self._look_at = now + SAVE_CLOCK_S
            self._changed |= {name: None for name, own in self.peers.items() if own.meter.budgets}
        changes = []
        for name in list(islice(self._changed, _RECORDS_PER_WRITE)):
            known, stored = self.peers.get(name), self._stored.get(name)
            if known:
                self.note(known, has_all_holes)
                if stored is None or _differs(known, stored):
                    record = replace(known.record, meter=known.meter.state())
                    changes.append(Control(PEERS, name, record.encode()))
            elif stored:
                changes.append(Control(PEERS, name, None))
            del self._changed[name]
        return changes

    def stored(self, changes: list[Control], has_committed: bool) -> None:
        for change in changes:
            if not has_committed:
                self._changed[change.key] = None
            elif change.value is None:
                self._stored.pop(change.key, None)
            else:
                self._stored |= decode_peer_records({change.key: change.value})


def _raised(taken: Taken, lane: Lane, head: int) -> Taken:
    declined = list(filter(lane.sends, islice(lane.declined, MOST_EXCEPTIONS)))
    passed = lane.passed(head) if len(lane.declined) <= MOST_EXCEPTIONS else lane.taken(head)
    return taken.raised(lane.priority, min(passed, head), declined, min(lane.taken(head), head))


def _expired_unsent(name: str, channels: list[str]) -> str:
    return f"retention removed events that {name} had not taken: {', '.join(sorted(channels)):.500}"


def _differs(known: KnownPeer, stored: PeerRecord) -> bool:
    record = known.record
    return (
        replace(stored, last_seen=record.last_seen, meter=record.meter) != record
        or abs((record.last_seen or 0) - (stored.last_seen or 0)) > _LAST_SEEN_PRECISION_S
        or known.meter.has_much_since(stored.meter)
    )
