"""Machines unlike the developer's: two kinds of address, a slow resolver, and macOS."""

import asyncio
import fcntl
import os
import re
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support import ROOT
from tidelog.client import ForbiddenError, NodeUnavailableError, connect, connect_async, start_node
from tidelog.journal.disk import LocalDisk, write_whole
from tidelog.transport.directory.edits import remember_name
from tidelog.transport.directory.keys import ensure_keys, format_key
from tidelog.transport.directory.layout import NodeDirectory


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.fixture
def host(monkeypatch):
    """What the name `hub.test` resolves to, once `answer` is set. No resolver is asked."""
    host = SimpleNamespace(addresses=["::1", "127.0.0.1"], answer=threading.Event())
    real = socket.getaddrinfo

    def getaddrinfo(name, *arguments, **options):
        if name != "hub.test":
            return real(name, *arguments, **options)
        host.answer.wait()
        if not host.addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [found for each in host.addresses for found in real(each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    host.answer.set()
    yield host
    host.answer.set()


@pytest.fixture
def hub(tmp_path):
    """Starts a node, and returns how a client that may write reaches it by name."""

    def hub(listen="127.0.0.1:0", is_listed=True):
        node = stack.enter_context(start_node(tmp_path / "hub", listen=listen))
        (home := NodeDirectory(tmp_path / "client")).create()
        key = format_key(ensure_keys(home).public)
        if is_listed:
            node.add_client("app", key, write="c")
        port = int(node.address.rpartition(":")[2])
        return port, {"dir_or_url": f"tidelog://hub.test:{port}/{node.key}", "dir": home.path}

    with ExitStack() as stack:
        yield hub


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
def test_client_finds_a_node_on_either_of_its_hosts_addresses(host, hub, listen):
    async def publish():
        async with connect_async(**where) as bus:
            return await bus.publish("c", id="x")

    _, where = hub(listen)
    with connect(**where) as bus:
        assert bus.publish("c", id="x").cursor == asyncio.run(publish()).cursor


@pytest.mark.sampled
@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
@pytest.mark.parametrize("drops_packets", [True, False])
def test_silent_address_leaves_time_for_the_next(host, hub, drops_packets):
    port, where = hub("[::1]:0")
    with ExitStack() as stack:
        silent = stack.enter_context(socket.create_server(("127.0.0.1", port), backlog=0))
        if drops_packets:  # As a listener does once its queue is full.
            stack.enter_context(socket.create_connection(silent.getsockname()))
        assert stack.enter_context(connect(**where, timeout=3)).publish("c").cursor


def test_refusal_is_not_hidden_by_an_address_that_cannot_be_reached(host, hub):
    with connect(**hub(is_listed=False)[1]) as bus, pytest.raises(ForbiddenError):
        bus.publish("c")


def test_slow_resolver_holds_up_no_loop_and_a_failing_one_is_named(host, hub):
    async def main():
        async with connect_async(**where, timeout=0.1) as bus:
            with pytest.raises(NodeUnavailableError, match="resolved: no answer came"):
                await bus.publish("c")
            host.addresses = []
            host.answer.set()
            with pytest.raises(NodeUnavailableError, match="resolved: Name or service"):
                await bus.publish("c")

    _, where = hub()
    host.answer.clear()
    asyncio.run(main())


def test_every_sync_on_macos_flushes_the_drive(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, how: flushed.append((os.fstat(fd).st_ino, how)))
    monkeypatch.delattr(os, "fsync")
    monkeypatch.delattr(os, "fdatasync", raising=False)
    (directory := NodeDirectory(tmp_path / "node")).create()
    ensure_keys(directory)
    remember_name(directory, "a")
    write_whole(LocalDisk(directory.path), "journal/1.seg", b"")
    above = [own for own in directory.path.parents if own.stat().st_dev == tmp_path.stat().st_dev]
    names = *above, "node.key", ".", "tidelog.toml", ".", ".", "journal/1.seg", "journal"
    assert flushed == [((directory.path / name).stat().st_ino, 51) for name in names]


def test_nothing_syncs_but_the_functions_that_know_of_macos():
    layers = "tools", "client", "actors", "transport", "journal", "model"
    sources = [path for layer in layers for path in (ROOT / layer).rglob("*.py")]
    calls = {
        str(path.relative_to(ROOT)): found
        for path in sources
        if (found := re.findall(r"\b(f(?:data)?sync)\(", path.read_text()))
    }
    assert calls == {
        "journal/disk.py": ["fsync", "fdatasync"],
        "transport/directory/layout.py": ["fsync"],
    }
