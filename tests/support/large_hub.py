"""A real hub with 300 peers and 1,000 channels.

Only the peer with a problem is a whole node. The others are connections that greet and ping.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

from support import wait_for
from support.nodes import Node
from tidelog.client import Event, TidelogError
from tidelog.model.grants import Peer
from tidelog.transport.directory.edits import editing
from tidelog.transport.directory.keys import KeyPair, format_key, parse_key
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.messages.envelope import encode
from tidelog.transport.messages.peer import NO_ITEMS, Ask, Batches, Bye, Greet, Notice
from tidelog.transport.sockets.connection import Connection
from tidelog.transport.sockets.targets import ConnectionLostError, Remote

SITES = [f"site-{number:03}" for number in range(1, 301)]
TROUBLED, GONE, NEVER_SEEN = "site-288", ["site-117", "site-240"], "site-300"
LONG_NAME = "plant.rotterdam.hall-2.line-14.compressor.bearing-temperature.sensor-{:03}"
CHANNELS = [
    *(f"{kind}.{site}" for kind in ("alarms", "commands", "readings") for site in SITES),
    *map(LONG_NAME.format, range(100)),
]
_PING_S = 3.0


@contextmanager
def large_hub(folder):
    with ExitStack() as stack:
        hub = _started(stack, Node(folder / "hub", listen="127.0.0.1:0"))
        hub.process.set_channel("alarms.*", age="90d", size="50MB")
        hub.process.set_channel("plant.*", priority="low")
        hub.process.set_channel("commands.*", until_peer="*")
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda channel: hub.bus.publish(channel, "first"), CHANNELS))
        _add_troubled(hub, _started(stack, Node(folder / TROUBLED)))
        keys = _list_peers(hub, [site for site in SITES if site != TROUBLED])
        del keys[NEVER_SEEN]
        for site in GONE:
            with closing(_StandIn(hub, keys.pop(site))) as peer:
                peer.keep_in_touch()
                wait_for(lambda site=site: hub.peer(site)["last_seen"])
        peers = [stack.enter_context(closing(_StandIn(hub, own))) for own in keys.values()]
        stack.enter_context(_in_touch(peers))
        wait_for(lambda: sum(peer["connected"] for peer in hub.bus.status()["peers"]) == 297, 60)
        wait_for(lambda: hub.peer(TROUBLED)["their_problems"])
        yield hub


def _started(stack, node):
    node.start()
    stack.callback(node.kill)
    stack.callback(node.bus.close)
    return node


def _add_troubled(hub, site):
    channel = f"readings.{site.name}"
    site.set_channel(channel, size="10kB", until_consumer="archive")
    with suppress(TidelogError):
        for _ in range(20):
            site.bus.publish_many(channel, [Event("x" * 100)] * 10)
    hub.process.add_peer(site.name, site.key, receive=channel)
    site.process.add_peer(hub.name, hub.key, hub.address)


def _list_peers(hub, sites):
    """In one edit, since each takes as long as the file is."""
    keys = {site: KeyPair.generate() for site in sites}
    with editing(NodeDirectory(hub.dir)) as edit:
        for site, own in keys.items():
            grants = (f"commands.{site}",), (f"alarms.{site}", f"readings.{site}")
            edit.add_party(Peer(site, format_key(own.public), None, *grants))
    wait_for(lambda: len(hub.bus.status()["peers"]) == len(SITES))
    return keys


class _StandIn:
    """A peer that has no events, and takes none."""

    def __init__(self, hub, keys):
        self._remote = Remote(hub.address, parse_key(hub.key), keys)
        self._dial()

    def _dial(self):
        self._connection, self._has_greeted = Connection(self._remote).dial(), False

    def keep_in_touch(self):
        if not self._answer():  # A busy machine has kept it quiet for too long.
            self.close()
            self._dial()
        if not self._has_greeted:
            self._has_greeted = self._connection.send(encode(0, Greet("9.0", 1, ("*",), ("*",))))
        self._connection.send(encode(0, Notice(0, 0, 0, 0)))

    def _answer(self):
        """Returns whether the hub is still listening."""
        try:
            arrivals = list(self._connection.arrivals())
        except ConnectionLostError:
            return False
        for ask in (own for own in arrivals if isinstance(own.body, Ask)):
            self._connection.send(encode(ask.id, Batches(NO_ITEMS, ask.body.until, False)))
        return not any(isinstance(own.body, Bye) for own in arrivals)

    def close(self):
        self._connection.close()


@contextmanager
def _in_touch(peers):
    stop = threading.Event()

    def ping():
        while not stop.is_set():
            for peer in peers:
                peer.keep_in_touch()
            stop.wait(_PING_S)

    with ThreadPoolExecutor(1) as pool:
        pinging = pool.submit(ping)
        try:
            yield
        finally:
            stop.set()
            pinging.result()
