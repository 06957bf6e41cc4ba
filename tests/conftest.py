import gc
import os
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

from support import reserved_port
from support.bridges import Bridge, Device
from support.nodes import Faults, Node
from support.relay import Relay
from support.release1 import install, why_absent
from tidelog.tools.common.proxy import Proxy

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    help = "fail, instead of skipping, where release 1 cannot be installed"
    parser.addoption("--require-release1", action="store_true", help=help)
    help = "how many times its disk the offline gateway takes"
    parser.addoption("--flood", type=int, default=5, help=help)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("sampled") and item.function in seen:
            item.add_marker("soak")
        seen.add(item.function)
    gc.freeze()  # Or each simulation's collections would go through all that is imported.


@pytest.fixture(scope="session")
def release1(pytestconfig):
    """The real release 1. support/release1.py shows how to use it."""
    if reason := why_absent():
        (pytest.fail if pytestconfig.getoption("require_release1") else pytest.skip)(reason)
    return install()


@pytest.fixture(autouse=True)
def no_settings_from_the_environment(monkeypatch):
    for name in os.environ:
        if name.startswith("TIDELOG_"):
            monkeypatch.delenv(name)


@pytest.fixture
def port():
    """Gives a port that is kept for this test."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(reserved_port())


@pytest.fixture
def start(tmp_path, port):
    """Starts a node, of our release unless given `release`, and kills it when the test ends."""
    nodes = []

    def start(name="a", faults=False, listen=False, dir=None, **settings):
        rules = Faults(tmp_path / f"{name}-faults") if faults else None
        address = f"127.0.0.1:{port()}" if listen is True else listen or None
        nodes.append(Node(dir or tmp_path / name, rules, name=name, listen=address, **settings))
        return nodes[-1].start()

    yield start
    for node in nodes:
        node.bus.close()
        if node.process:
            node.kill()


@pytest.fixture
def server(tmp_path, port):
    """Makes a `Mosquitto` or a `Nats`, which the test starts."""
    with ExitStack() as stack:

        def server(kind, name="server"):
            made = kind(tmp_path / name, port())
            stack.callback(made.kill)
            return made

        yield server


@pytest.fixture
def bridge():
    """Makes a `Bridge`, which the test starts."""
    with ExitStack() as stack:

        def bridge(*arguments, **options):
            made = Bridge(*arguments, **options)
            stack.callback(made.kill)
            return made

        yield bridge


@pytest.fixture
def device():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(closing(Device(*arguments)))


@pytest.fixture
def stick(tmp_path):
    (tmp_path / "stick").mkdir()
    return tmp_path / "stick"


@pytest.fixture
def proxy():
    """Puts a relay in front of a node, which can watch, slow or silence what passes."""
    with ExitStack() as stack:

        def proxy(node, tap=len):
            relay = Proxy(lambda: node.address, tap)
            stack.callback(relay.stop)
            return relay

        yield proxy


@pytest.fixture
def relay():
    """Like `proxy`, for a link with a rate and a delay, which can be cut or forgotten."""
    with ExitStack() as stack:

        def relay(node, **line):
            made = Relay(node, **line)
            stack.callback(made.stop)
            return made

        yield relay


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One node for a module's tests that each keep to a channel of their own."""
    node = Node(tmp_path_factory.mktemp("shared") / "a").start()
    yield node
    node.bus.close()
    node.stop()


@pytest.fixture
def channel(request):
    return "".join(c if c.isascii() and c.isalnum() else "-" for c in request.node.name)[:150]
