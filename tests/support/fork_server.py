"""Has imported all that a node and a command need, and forks one for each request.

A request is a connection, with the three standard streams if it is for a command. A keeper is
forked for it, which reports the pid and then the exit status, and kills the child if the test
process goes first.
"""

import importlib
import os
import select
import signal
import socket
import sys
import time
from multiprocessing.connection import Connection

from tidelog import cli
from tidelog.tools.testing.forking import fork_node, preload
from tidelog.transport.directory.titles import set_title

_PRELOADED = "tidelog.client.node", "psutil", "rich.progress", "rich.table"


def main():
    for name in _PRELOADED:
        importlib.import_module(name)
    preload()
    set_title("tidelog-fork-server")  # Only before the environment changes can a title find room.
    descriptor, *streams = become_a_keeper(socket.socket(fileno=int(sys.argv[1])))
    test = Connection(descriptor)
    folder, environment, arguments = test.recv()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    if "FAULT_RULES" in environment:
        sys.path.insert(0, environment["PYTHONPATH"])
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    if not streams:
        pid, pipe = fork_node(*arguments)
        test.send(pid)
        with open(pipe, "rb") as report:
            test.send(report.readline())
    elif pid := os.fork():
        for stream in streams:
            os.close(stream)
        test.send(pid)
    else:
        test.close()
        become_the_command(arguments, streams)
    keep(pid, test)


def become_a_keeper(requests):
    """Returns only in a keeper, with its request's descriptors."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.set_inheritable(descriptors[0], False)
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    sys.exit()


def become_the_command(arguments, streams):
    for standard, stream in enumerate(streams):
        os.dup2(stream, standard)
        os.close(stream)
    sys.argv = arguments
    sys.exit(cli.main())


def keep(pid, test):
    try:
        if test in select.select([os.pidfd_open(pid), test], [], [])[0]:
            os.kill(pid, signal.SIGKILL)
        test.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
