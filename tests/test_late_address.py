"""A node starts before the address that it is to listen on, in a network of its own."""

import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support import TIDELOG, json_lines, tidelog, wait_for
from tidelog.client import connect

ADDRESS = "192.0.2.1"
MUTE_NAME_SERVER = """
import socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
print("up", flush=True)
sys.stdin.read()
"""
SET_UP = """
ip link set lo up && mount --bind hosts /etc/hosts && mount --bind resolv.conf /etc/resolv.conf &&
exec "$0" -c "$1"
"""


@pytest.fixture
def machine(tmp_path):
    """It has only loopback, and its name server never answers."""
    (tmp_path / "hosts").touch()
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:3 attempts:1\n")
    command = "unshare", "-rnm", "sh", "-c", SET_UP, sys.executable, MUTE_NAME_SERVER
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with ExitStack() as stack:
        try:
            holder = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, **pipes))
        except FileNotFoundError:
            pytest.skip("network namespaces need Linux's unshare")
        if not holder.stdout.readline():
            pytest.skip(f"no network namespace can be made: {holder.stderr.read().decode()}")

        def run(*command):
            inside = "nsenter", "-t", holder.pid, "-U", "-n", "-m", "--preserve-credentials"
            done = subprocess.run([*map(str, inside + command)], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout + done.stderr

        def start(name, listen):
            here = "--dir", tmp_path / name
            said = run(TIDELOG, "start", "--name", name, "--listen", listen, *here)
            stack.callback(tidelog, "stop", *here)
            key, bus = tidelog("key", *here).stdout.strip(), stack.enter_context(connect(here[1]))
            return SimpleNamespace(said=said, key=key, bus=bus, here=here)

        yield SimpleNamespace(run=run, start=start)


@pytest.mark.soak
@pytest.mark.parametrize("host", [ADDRESS, "late.invalid"])
def test_node_works_and_dials_until_its_address_comes_up_and_then_listens(machine, tmp_path, host):
    node, hub = machine.start("late", f"{host}:0"), machine.start("hub", "127.0.0.1:7400")
    assert f"not listening on {host}:0 yet" in node.said
    assert ", listening on 127.0.0.1:7400" in hub.said
    status = node.bus.status()
    (problem,) = status["problems"]
    assert status["address"] is None and problem.startswith(f"not listening on {host}:0 yet")

    node.bus.publish("c", 1)
    tidelog("peer", "add", "late", "--key", node.key, *hub.here)
    tidelog("peer", "add", "hub", "--address", "127.0.0.1:7400", "--key", hub.key, *node.here)
    node.bus.sync()
    assert [event.data for event in hub.bus.read("c")] == [1]

    (tmp_path / "hosts").write_text(f"{ADDRESS} late.invalid\n")
    machine.run("ip", "address", "add", ADDRESS, "dev", "lo")
    address = wait_for(lambda: node.bus.status()["address"])
    assert address.startswith(f"{ADDRESS}:") and node.bus.status()["healthy"]
    tidelog("client", "add", "app", "--key", hub.key, "--read", "c", *node.here)
    url = f"tidelog://{address}/{node.key}"
    assert machine.run(TIDELOG, "read", "c", "--data", "--url", url, *hub.here) == "1\n"
    kinds = [record["kind"] for record in json_lines(tidelog("audit", *node.here).stdout)]
    assert {"listen_delayed", "listening"} <= set(kinds) and "actor_restarted" not in kinds
