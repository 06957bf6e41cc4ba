"""Runs pools of workers, and looks at what they have done."""

import json
import os
import signal
import subprocess
import textwrap
import threading
from contextlib import contextmanager, suppress

from support import TIDELOG, tidelog
from tidelog.client import connect

_PRELUDE = """
import json, os, signal, time
def note(*words):
    with open("log", "a") as log:
        log.write(" ".join(map(str, words)) + "\\n")
def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


@contextmanager
def working(node, channel, handler, **options):
    with connect(node.dir) as bus:
        thread = threading.Thread(target=bus.work, args=(channel, handler), kwargs=options)
        thread.start()
        yield
    thread.join()


@contextmanager
def pool_process(*command, **options):
    with subprocess.Popen(list(map(str, command)), process_group=0, text=True, **options) as pool:
        try:
            yield pool
        finally:
            with suppress(ProcessLookupError):
                os.killpg(pool.pid, signal.SIGKILL)


def lag(node, name):
    return next((c["lag"] for c in node.bus.consumers() if c["name"] == name), None)


def listed(node, name):
    return next((c for c in node.bus.consumers() if c["name"] == name), {})


def dead_list(node, name):
    return json.loads(tidelog("dead", "list", name, "--json", "--dir", node.dir).stdout)


def drain(node, channel, handler, **options):
    """In this process."""
    options = {"consumer": channel, "processes": 0, "backoff": 0} | options
    node.bus.work(channel, handler, drain=True, **options)


def work_command(node, channel, folder, code, *flags):
    """The command for a pool whose handler is the function `handle` in `code`. Run it in `folder`.

    The code can call `note`, which adds a line to the file `log` there.
    """
    (folder / "job.py").write_text(_PRELUDE + textwrap.dedent(code))
    options = "--consumer", channel, "--handler", "job:handle", "--dir", node.dir
    return TIDELOG, "work", channel, *options, *flags
