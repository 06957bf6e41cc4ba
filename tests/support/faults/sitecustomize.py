"""Loaded into a node's processes through PYTHONPATH, to make its disk and clock misbehave.

The product has no fault switches. This wraps the calls that it makes, and obeys files in
$FAULT_RULES that are named POINT.TARGET, such as `before-sync.seg`. SIGUSR1 hangs the main thread.
"""

import errno
import os
import signal
import time

RULES = os.environ.get("FAULT_RULES")


def read_rule(name):
    try:
        with open(f"{RULES}/{name}") as file:
            return file.read()
    except FileNotFoundError:
        return None


def obey(point, fd):
    target = os.readlink(f"/proc/self/fd/{fd}").rpartition("/")[2].rpartition(".")[2]
    name = f"{point}.{target}"
    rule = read_rule(name)
    if rule is None:
        return
    open(f"{RULES}/{name}.reached", "w").close()
    if rule == "stall":
        while read_rule(name) == "stall":
            time.sleep(0.005)
        return
    if rule == "fail-once":
        os.unlink(f"{RULES}/{name}")
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def wrap(function, action):
    def wrapped(fd, *arguments):
        obey(f"before-{action}", fd)
        result = function(fd, *arguments)
        obey(f"after-{action}", fd)
        return result

    return wrapped


def hang_when_told():
    def spin(*_):
        while True:
            time.sleep(1)

    signal.signal(signal.SIGUSR1, spin)


if RULES:
    hang_when_told()
    os.pwrite = wrap(os.pwrite, "write")
    os.fdatasync = wrap(os.fdatasync, "sync")
    real_time = time.time
    time.time = lambda: real_time() + float(read_rule("clock") or 0)
