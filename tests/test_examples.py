import json
import os
import shutil
import signal
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import pytest

from support import ROOT, TIDELOG

EXAMPLES = ROOT / "examples"


def run(folder, *command):
    path = {"PATH": f"{Path(TIDELOG).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        command, cwd=folder, env=os.environ | path, capture_output=True, text=True
    )


def test_webhooks(tmp_path):
    command = sys.executable, EXAMPLES / "webhooks.py", "0"
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as service:
        try:
            port, statuses = int(service.stdout.readline().split()[-1]), []
            for id in "112":
                web = HTTPConnection("127.0.0.1", port)
                web.request("POST", "/", '{"customer": "alice"}', {"Delivery-Id": id})
                statuses.append(web.getresponse().status)
            assert statuses == [201, 200, 201]
            assert [service.stdout.readline() for _ in "12"] == [
                f"handled {id} for alice\n" for id in "12"
            ]
        finally:
            service.send_signal(signal.SIGINT)
        assert service.stdout.read() == ""


def test_event_sourcing(tmp_path):
    def move(*arguments):
        return run(tmp_path, sys.executable, EXAMPLES / "event_sourcing.py", *arguments)

    assert move("alice", "30").stdout == "{'alice': 30}\n"
    assert "cannot afford" in move("alice", "-31").stderr
    assert move("alice", "-10").stdout == "{'alice': 20}\n"
    (tmp_path / "balances.db").unlink()
    assert move("bob", "1").stdout == "{'alice': 20, 'bob': 1}\n"


def test_agents(tmp_path):
    assert run(tmp_path, sys.executable, EXAMPLES / "agents.py").stdout == "[3, 60]\n"


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_analyst(tmp_path):
    for duplicates in (0, 3):
        summary, total = run(tmp_path, "sh", EXAMPLES / "analyst.sh").stdout.splitlines()
        assert (json.loads(summary)["duplicates"], total) == (duplicates, "42.5")
