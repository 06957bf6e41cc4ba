"""The nodes of one test. Each link passes through a relay in the test's process, to be cut."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import combinations
from pathlib import Path

from ...client import Bus, InvalidConfigError, connect
from ...client.flows import Duration
from ...model.filter import NAME_RULE, is_name
from ...transport.directory.edits import editing, make_peer
from ...transport.directory.keys import ensure_keys, format_key
from ...transport.directory.layout import NodeDirectory
from ..common.proxy import Proxy
from .launcher import Launcher

_MOST_NODES = 12
"""Each pair takes three threads and three descriptors of the test's process."""

Link = tuple[str, str]
"""The node that dials, and the one that listens."""


class Fleet:
    """Nodes that share every channel, each linked to every other. `fleet[name]` is a client."""

    def __init__(self, launcher: Launcher, folder: Path, names: Sequence[str]) -> None:
        """`folder` is the fleet's own, and goes when it is closed."""
        _check_names(names)
        self._launcher, self._folder = launcher, folder
        # Numbered, since a name may be "..", or differ from another only in case.
        self._dirs = {name: folder / f"{at}-{name}" for at, name in enumerate(names)}
        self._buses = {name: connect(dir) for name, dir in self._dirs.items()}
        self._addresses: dict[str, str | None] = {}
        """Of the nodes that run."""
        self._cut: set[str] = set()
        self._relays: dict[Link, Proxy] = {}
        self._closures: dict[Link, ExitStack] = {}
        try:
            self._link()
            self.start(*names)
        except BaseException:
            self.close()
            raise

    def __getitem__(self, name: str) -> Bus:
        """A client of that node. It goes on working after `kill` and `start`."""
        self._check(name)
        return self._buses[name]

    def dir(self, name: str) -> Path:
        """The node's directory, for `connect`, `connect_async` and `--dir`."""
        self._check(name)
        return self._dirs[name]

    def cut(self, name: str, *others: str) -> None:
        """Cuts each off from every other node. Its own clients still reach it."""
        self._check(name, *others)
        self._cut |= {name, *others}
        self._set_relays()

    def heal(self, *names: str) -> None:
        """Undoes `cut` for these nodes, or with no names for all."""
        self._check(*names)
        self._cut -= set(names or self._dirs)
        self._set_relays()

    def kill(self, name: str, *others: str) -> None:
        """Ends every process of each with SIGKILL. Its directory stays."""
        self._check(*(names := (name, *others)))
        for own in names:
            self._addresses.pop(own, None)
        self._launcher.kill(self._dirs[own] for own in names)

    def start(self, *names: str) -> None:
        """Undoes `kill` for these nodes, or with no names for all. Returns when they are ready."""
        self._check(*names)
        down = [name for name in self._dirs if name not in self._addresses]
        wanted = [name for name in down if name in names or not names]
        listeners = {listener for _, listener in self._relays}
        settings = {
            self._dirs[name]: {"name": name, "listen": "127.0.0.1:0" if name in listeners else None}
            for name in wanted
        }
        self._addresses.update(zip(wanted, self._launcher.start(settings)))

    def sync(self, timeout: Duration = 60.0) -> None:
        """Returns once the nodes that are neither cut nor killed hold what each other had."""
        reachable = self._addresses.keys() - self._cut
        for dialler, listener in self._relays:
            if {dialler, listener} <= reachable:
                with connect(self._dirs[dialler]) as bus:  # The test may have closed its own.
                    bus.sync(listener, timeout)

    def close(self) -> None:
        for bus in self._buses.values():
            bus.close()
        try:
            self.kill(*self._dirs)
        finally:
            for relay in self._relays.values():
                relay.stop()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _link(self) -> None:
        for dialler, listener in combinations(self._dirs, 2):
            self._relays[dialler, listener] = Proxy(partial(self._addresses.get, listener))
        directories = {name: NodeDirectory(dir) for name, dir in self._dirs.items()}
        keys = {}
        for name, directory in directories.items() if self._relays else ():
            directory.create()
            keys[name] = format_key(ensure_keys(directory).public)
        for name in keys:
            with editing(directories[name]) as edit:
                edit.document["name"] = name
                for peer in filter(name.__ne__, keys):
                    relay = self._relays.get((name, peer))
                    address = relay.address if relay else None
                    edit.add_party(make_peer(peer, keys[peer], address, (), (), ()))

    def _set_relays(self) -> None:
        for link, relay in self._relays.items():
            is_open = self._cut.isdisjoint(link)
            if is_open and link in self._closures:
                self._closures.pop(link).close()
            elif not is_open and link not in self._closures:
                self._closures.setdefault(link, ExitStack()).enter_context(relay.closed())

    def _check(self, *names: str) -> None:
        for name in names:
            if not (isinstance(name, str) and name in self._dirs):
                known = ", ".join(self._dirs)
                raise InvalidConfigError(f"no node is named {name!r:.220}. This fleet has {known}.")


def _check_names(names: Sequence[str]) -> None:
    example = 'as in tidelog_fleet("a", "b")'
    for name in names:
        if not is_name(name):
            raise InvalidConfigError(
                f"{name!r:.220} cannot name a node. Use {NAME_RULE}, {example}."
            )
    if not 0 < len(set(names)) == len(names) <= _MOST_NODES:
        raise InvalidConfigError(f"a fleet takes 1 to {_MOST_NODES} different names, {example}.")
