"""Where the demo plays: real nodes and commands in a temporary folder, and one link on loopback.

However the demo ends, every process that it started has ended before the folder is removed.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ...client import Bus, Node, connect, start_node
from ..common.proxy import Proxy
from ..common.signals import exit_on_signal, ignore_signals
from .narrator import DemoFailedError

PATIENCE_S = 120.0
"""For any one thing. A busy machine makes the demo slow, and makes no claim false."""

_TIDELOG = sys.executable, "-P", "-c", "from tidelog.cli import main; main()"


def patiently() -> Iterator[None]:
    """Yields once for each try, until patience runs out."""
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        yield
        time.sleep(0.05)


def whole_status(bus: Bus) -> dict[str, Any]:
    """`status` leaves out the part of an actor that is starting, or slow to answer."""
    for _ in patiently():
        status = bus.status()
        is_running = all(actor["state"] == "running" for actor in status["actors"].values())
        if is_running and not any("does not answer" in own for own in status["problems"]):
            return status
    raise DemoFailedError(f"{status['name']} is not well: {'; '.join(status['problems'])}.")


def _end(node: Node) -> None:
    """Nothing is worth draining, and without its writer a node would try for `PATIENCE_S`."""
    family = psutil.Process(node.pid).children()
    os.killpg(node.pid, signal.SIGKILL)
    node.stop()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)


class Stage:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self.traffic: list[bytes] = []
        """All that the link has relayed, both ways. The nodes have no say in this record."""

    def start(self, name: str, **settings: object) -> tuple[Node, Bus]:
        node = start_node(self._folder / name, name=name, write_timeout=PATIENCE_S, **settings)
        self._stack.callback(_end, node)
        return node, self._stack.enter_context(connect(node.dir, timeout=PATIENCE_S))

    def link_to(self, node: Node) -> Proxy:
        link = Proxy(lambda: node.address, self.traffic.append)
        self._stack.callback(link.stop)
        return link

    def run(self, name: str, *arguments: str) -> str:
        """Runs `tidelog` on a node's directory, and returns its output."""
        command = *_TIDELOG, *arguments, "--dir", str(self._folder / name)
        pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
        with subprocess.Popen(command, stdin=nothing, stdout=pipe, stderr=pipe, text=True) as child:
            try:
                output, errors = child.communicate(timeout=2 * PATIENCE_S)
            except subprocess.TimeoutExpired:
                output, errors = "", "it did not end"
            finally:
                child.kill()
                child.wait()
        if child.returncode:
            raise DemoFailedError(f"`tidelog {arguments[0]}` failed: {errors.strip()}")
        return output.strip()


@contextmanager
def open_stage() -> Iterator[Stage]:
    with exit_on_signal(), ExitStack() as stack:
        # The user's own settings, such as an address to listen on, are not for these nodes.
        own = {name: os.environ.pop(name) for name in os.environ if name.startswith("TIDELOG_")}
        stack.callback(os.environ.update, own)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tidelog-demo-"))
        try:
            yield Stage(Path(folder), stack)
        finally:
            ignore_signals()  # Until the clearing up is done.
