"""Ways to break the fleet, each with the complaint that must follow, and the run that shows it."""

from contextlib import ExitStack, contextmanager
from itertools import count, islice
from unittest import mock

from msgspec.structs import replace

from simulation.fleet import layout
from simulation.policy_sabotage import around, returning
from simulation.sabotage import misreading
from tidelog.actors.broker.core import Broker
from tidelog.actors.link.core import Link
from tidelog.actors.link.pipe.crossings import Arrivals
from tidelog.actors.link.pipe.meter import Meter
from tidelog.journal.disk import write_whole
from tidelog.journal.journal import Journal
from tidelog.model.grants import Peer
from tidelog.model.ranges import Inventory
from tidelog.model.terms import Agreement
from tidelog.transport.messages.carrying import PageRead


def with_peers(change):
    def configure(real, link, roster):
        real(link, replace(roster, peers=tuple(change(roster.peers))))

    return around(Link, "configure", configure)


def with_patience(real, broker, settings, *rest):
    real(broker, replace(settings, write_timeout=60), *rest)


IN_A_FLEET = {
    "writes never time out": (
        around(Broker, "__init__", with_patience),
        "a publish was answered late",
        {"weather": "stall"},
    ),
    "everything is sent to all": (
        with_peers(lambda peers: (replace(peer, send=("*",)) for peer in peers)),
        "an event crossed without a grant",
        {},
    ),
    "any key is admitted": (
        with_peers(lambda peers: (*peers, Peer("stranger", "stranger", receive=("*",)))),
        "an event crossed without a grant",
        {},
    ),
    "one lane for all": (
        returning(Agreement, "priority", "normal"),
        "an alarm had to wait",
        {},
    ),
    "a cut page begins again": (
        returning(Arrivals, "begun", None),
        "a flapping link got nowhere",
        {"weather": "flapping"},
    ),
    "budgets ignored": (
        returning(Meter, "set_budgets", None),
        "a budget was overrun",
        {"gateways": 2, "shifts": 3},
    ),
    "idle links chatter": (
        mock.patch("tidelog.model.terms._seconds", lambda name, value, least_s: None),
        "the fleet never came to rest",
        {},
    ),
    "parcels have only covers": (
        misreading(PageRead, lambda read: replace(read, events=0)),
        "a node lacks what its peer keeps",
        {},
    ),
}


def leaking():
    """Each message costs the broker 250 bytes, until it restarts."""

    def handle(real, broker, address, envelope):
        vars(broker).setdefault("heard", bytearray()).extend(bytes(250))
        return real(broker, address, envelope)

    return around(Broker, "handle", handle)


@contextmanager
def hoarding():
    """Each roll leaves files, and each message costs the broker memory. A start, a publish and a
    read then go through what has piled up."""
    numbers = count()

    def roll(real, journal):
        for number in islice(numbers, 5):
            write_whole(journal._disk, f"hoard/{number}", bytes(4000))
        real(journal)

    def rummage(disk):
        for name in disk.list("hoard"):
            disk.open(f"hoard/{name}").read(0, 4000)
            Inventory.of(("c", origin, 1, 2) for origin in range(100))

    def open_journal(real, journal, disk, *rest):
        rummage(disk)
        real(journal, disk, *rest)

    def append(real, journal, *given):
        if given[1] and getattr(getattr(given[1][-1], "batch", None), "channel", "") == "probe":
            rummage(journal._disk)
        return real(journal, *given)

    def handle(real, broker, address, envelope):
        heard = vars(broker).setdefault("heard", [])
        heard.append(bytes(1000))
        if type(envelope.body).__name__ == "Locate":
            Inventory.of(("c", origin, 1, 2) for origin in range(len(heard)))
        return real(broker, address, envelope)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(layout, "DISK_BYTES", 1 << 30))
        stack.enter_context(around(Journal, "roll", roll))
        stack.enter_context(around(Journal, "__init__", open_journal))
        stack.enter_context(around(Journal, "append", append))
        stack.enter_context(around(Broker, "handle", handle))
        yield
