"""What a seed decides: which nodes are linked, and which faults strike them when.

One seed gives one schedule, and a longer run begins with the faults of a shorter one. The seed does
not decide what a node is doing at the instant that a fault lands.
"""

from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations
from random import Random
from typing import get_args

from ...transport.messages.internal.broker import Role

ROLES: tuple[Role, ...] = get_args(Role)


class FaultKind(StrEnum):
    KILL_ACTOR = "kill_actor"
    KILL_NODE = "kill_node"
    PAUSE_ACTOR = "pause_actor"
    CLOSE_LINK = "close_link"
    SILENCE_LINK = "silence_link"
    SLOW_LINK = "slow_link"
    FLAP_LINK = "flap_link"


KILLS = FaultKind.KILL_ACTOR, FaultKind.KILL_NODE


@dataclass(frozen=True, slots=True)
class Actor:
    node: str
    role: Role


@dataclass(frozen=True, slots=True)
class Link:
    dialler: str
    listener: str


Target = Actor | Link | str
"""A string is the name of a whole node."""


@dataclass(frozen=True, slots=True)
class Flap:
    up_s: float
    down_s: float


@dataclass(frozen=True, slots=True)
class Fault:
    at_s: float
    kind: FaultKind
    target: Target
    length_s: float
    bytes_per_s: float | None = None
    """Of a link that is slow. One that flaps is slow too, so that it drops in mid-message."""
    flaps: tuple[Flap, ...] = ()


@dataclass(frozen=True, slots=True)
class Schedule:
    nodes: list[str]
    links: list[Link]
    faults: list[Fault]


_FAULTS_PER_NODE_S = 1.4
_MOST_FAULTS_PER_S = 4.2
"""Every kill starts an interpreter, and a small machine can start only so many."""
_RESTART_S = 1.2
"""What was killed is left alone for this long, or there would often be nothing to strike."""
_DRAWS = 10
_SLOW_BYTES_PER_S = 1_200, 4_000, 16_000, 64_000
_FLAP_UP_S, _FLAP_DOWN_S = (0.1, 1.5), (0.0, 0.4)

_MENU = {
    # (kind, shortest_s, longest_s): weight
    (FaultKind.KILL_ACTOR, 0.0, 0.0): 66.0,
    (FaultKind.KILL_NODE, 0.0, 1.0): 4.0,
    (FaultKind.PAUSE_ACTOR, 0.02, 0.4): 8.0,
    (FaultKind.PAUSE_ACTOR, 0.4, 2.5): 10.0,  # Outlasts the write timeout.
    (FaultKind.PAUSE_ACTOR, 7.0, 9.0): 0.5,  # Outlasts the supervisor's patience.
    (FaultKind.CLOSE_LINK, 0.0, 3.0): 4.0,
    (FaultKind.SILENCE_LINK, 0.2, 3.0): 3.0,
    (FaultKind.SILENCE_LINK, 11.0, 13.0): 0.5,  # Outlasts the peers' patience.
    (FaultKind.SLOW_LINK, 2.0, 8.0): 2.5,
    (FaultKind.FLAP_LINK, 2.0, 6.0): 2.5,
}


def make_schedule(seed: int, node_count: int, duration_s: float) -> Schedule:
    random = Random(seed)
    nodes = [f"n{number}" for number in range(1, node_count + 1)]
    links = _mesh(random, nodes)
    return Schedule(nodes, links, _faults(random, nodes, links, duration_s))


def _mesh(random: Random, nodes: list[str]) -> list[Link]:
    """A ring and a few chords: an event has several ways round, and a cut forces a relay."""
    ring = random.sample(nodes, len(nodes))
    neighbours = [{a, b} for a, b in zip(ring, ring[1:] + ring[:1])]
    chord_chance = 0.5 / len(nodes)
    return [
        Link(*random.sample(pair, 2))
        for pair in combinations(nodes, 2)
        if set(pair) in neighbours or random.random() < chord_chance
    ]


def _faults(random: Random, nodes: list[str], links: list[Link], duration_s: float) -> list[Fault]:
    actors = [Actor(node, role) for node in nodes for role in ROLES]
    targets: dict[FaultKind, list[Target]] = {
        FaultKind.KILL_ACTOR: [*actors],
        FaultKind.KILL_NODE: [*nodes],
        FaultKind.PAUSE_ACTOR: [*actors],
        FaultKind.CLOSE_LINK: [*links],
        FaultKind.SILENCE_LINK: [*links],
        FaultKind.SLOW_LINK: [*links],
        FaultKind.FLAP_LINK: [*links],
    }
    menu = [choice for choice in _MENU if targets[choice[0]]]
    weights = [_MENU[choice] for choice in menu]
    per_s = min(_FAULTS_PER_NODE_S * len(nodes), _MOST_FAULTS_PER_S)

    faults: list[Fault] = []
    latest: dict[Target, Fault] = {}
    at_s = 0.0
    while (at_s := at_s + random.expovariate(per_s)) < duration_s:
        for kind, shortest_s, longest_s in random.choices(menu, weights, k=_DRAWS):
            target = random.choice(targets[kind])
            fault = _fault(random, at_s, kind, target, random.uniform(shortest_s, longest_s))
            around = (target, target.node) if isinstance(target, Actor) else (target,)
            if not any(_excludes(latest[it], fault) for it in around if it in latest):
                faults.append(fault)
                latest[target] = fault
                break
    return faults


def _fault(random: Random, at_s: float, kind: FaultKind, target: Target, length_s: float) -> Fault:
    if kind not in (FaultKind.SLOW_LINK, FaultKind.FLAP_LINK):
        return Fault(at_s, kind, target, length_s)
    flaps, flapped_s = [], 0.0
    while kind is FaultKind.FLAP_LINK and flapped_s < length_s:
        flaps.append(flap := Flap(random.uniform(*_FLAP_UP_S), random.uniform(*_FLAP_DOWN_S)))
        flapped_s += flap.up_s + flap.down_s
    bytes_per_s = random.choice(_SLOW_BYTES_PER_S)
    return Fault(at_s, kind, target, flapped_s or length_s, bytes_per_s, tuple(flaps))


def _excludes(earlier: Fault, later: Fault) -> bool:
    if earlier.kind is FaultKind.PAUSE_ACTOR and later.kind is FaultKind.KILL_ACTOR:
        return False  # To die in the middle of a stall is the hardest case.
    restart_s = _RESTART_S if earlier.kind in KILLS else 0.0
    return later.at_s < earlier.at_s + earlier.length_s + restart_s
