"""A node as a container's first process, which is handed every orphan there."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from support import TIDELOG, wait_for
from tidelog.client import connect

AFTER_AN_ENTRYPOINT = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # A subreaper.
os.system("sleep 600 & echo $!")
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
def test_node_collects_orphans_and_still_learns_how_its_actors_ended(tmp_path):
    command = [sys.executable, "-c", AFTER_AN_ENTRYPOINT, TIDELOG, "run", "--dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as node, connect(tmp_path, 30) as bus:
        try:
            os.kill(orphan := int(node.stdout.readline()), signal.SIGKILL)
            bus.publish("c")
            os.kill(bus.status()["actors"]["writer"]["pid"], signal.SIGKILL)
            wait_for(lambda: not psutil.pid_exists(orphan))
            wait_for((audit := tmp_path / "audit.jsonl").exists)
            wait_for(lambda: "killed by signal 9" in audit.read_text())
        finally:
            node.terminate()
