"""Nodes and commands that start by `fork`, since importing would take half of the tests' time.

They are real processes. A test that changes how an interpreter starts gets a new one.
"""

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe
from pathlib import Path

import msgspec

from tidelog.client.node import Node, orders_for
from tidelog.transport.directory.launch import Report
from tidelog.transport.directory.layout import NodeDirectory

FAULTS = str(Path(__file__).with_name("faults"))

_READ_AT_START = "PYTHON", "LANG", "LC_", "LD_", "HOME"
_INHERITED = "Umask", "Uid", "Gid", "Cpus_allowed"
_one_server = threading.Lock()


def _what_a_fork_would_miss():
    variables = {name: own for name, own in os.environ.items() if name.startswith(_READ_AT_START)}
    if variables.get("PYTHONPATH") == FAULTS:  # The server loads that itself.
        del variables["PYTHONPATH"]
    lines = Path("/proc/thread-self/status").read_text().splitlines()
    inherited = [line for line in lines if line.startswith(_INHERITED)]
    return variables, inherited, Path("/proc/self/limits").read_text()


_ENVIRONMENT, _USUAL = dict(os.environ), _what_a_fork_would_miss()


def can_fork():
    return _what_a_fork_would_miss() == _USUAL


@cache
def _server():
    """It ends when its socket closes, and this process waits for that at its exit."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        script, requests = Path(__file__).with_name("fork_server.py"), theirs.fileno()
        command = [sys.executable, "-P", script, str(requests)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        options = {"env": _ENVIRONMENT, "pass_fds": [requests], "process_group": 0}
        server = subprocess.Popen(command, **options, **pipes)
    atexit.register(server.wait, 60)
    atexit.register(ours.close)
    return ours, server


class Fork:
    """As much of a `Popen` as a `Node` uses."""

    def __init__(self, arguments, streams=(), cwd=None):
        self.keeper, theirs = Pipe()
        with theirs, _one_server:
            socket.send_fds(_server()[0], [b"."], [theirs.fileno(), *streams])
        self.keeper.send((os.path.abspath(cwd or "."), dict(os.environ), arguments))
        self.pid, self.returncode = self.keeper.recv(), None

    def poll(self, timeout=0):
        if self.returncode is None and self.keeper.poll(timeout):
            with self.keeper:
                self.returncode = self.keeper.recv()
        return self.returncode

    def wait(self):
        return self.poll(None)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def start_node(dir, **settings):
    directory = NodeDirectory(dir)
    supervisor = Fork((str(directory.path), orders_for(directory, settings).settings))
    report = msgspec.json.decode(supervisor.keeper.recv(), type=Report)
    if report.failure:
        supervisor.wait()
        raise report.failure.error()
    return Node(directory, supervisor, report.address)


def run(command, timeout, text, input=None, cwd=None):
    """Like `subprocess.run` with `capture_output`, for our own `tidelog`."""
    (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
    child = Fork(command, (stdin, stdout, stderr), cwd)
    for theirs in (stdin, stdout, stderr):
        os.close(theirs)
    mode = "t" if text else "b"
    with ThreadPoolExecutor() as threads:
        fed = threads.submit(_write, feed, mode, input)
        printed = [threads.submit(_read, pipe, mode) for pipe in (out, err)]
        try:
            if child.poll(timeout) is None:
                raise subprocess.TimeoutExpired(command, timeout)
        finally:
            child.send_signal(signal.SIGKILL)
    fed.result()
    return subprocess.CompletedProcess(command, child.wait(), *(own.result() for own in printed))


def _write(pipe, mode, content):
    with suppress(BrokenPipeError), open(pipe, "w" + mode) as file:
        if content:
            file.write(content)


def _read(pipe, mode):
    with open(pipe, "r" + mode) as file:
        return file.read()
