"""The examples run, and so do release 1's, unchanged."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from http.client import HTTPConnection

import pytest

from support import ROOT
from support.release1 import SOURCE
from support.releases import OURS
from support.servers import Mosquitto, program


@pytest.fixture(params=["ours", "release 1"])
def examples(request):
    if request.param == "ours":
        return ROOT / "examples"
    request.getfixturevalue("release1")
    return SOURCE / "examples"


def run(folder, *command):
    return subprocess.run(
        command, cwd=folder, env=OURS.environment(), capture_output=True, text=True
    )


@pytest.mark.sampled
def test_webhooks(examples, tmp_path):
    command = sys.executable, examples / "webhooks.py", "0"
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


@pytest.mark.sampled
def test_event_sourcing(examples, tmp_path):
    def move(*arguments):
        return run(tmp_path, sys.executable, examples / "event_sourcing.py", *arguments)

    assert move("alice", "30").stdout == "{'alice': 30}\n"
    assert "cannot afford" in move("alice", "-31").stderr
    assert move("alice", "-10").stdout == "{'alice': 20}\n"
    (tmp_path / "balances.db").unlink()
    assert move("bob", "1").stdout == "{'alice': 20, 'bob': 1}\n"


@pytest.mark.sampled
def test_agents(examples, tmp_path):
    assert run(tmp_path, sys.executable, examples / "agents.py").stdout == "[3, 60]\n"


@pytest.mark.soak
def test_analyst(tmp_path):
    for duplicates in (0, 3):
        summary, *table = run(tmp_path, "sh", ROOT / "examples/analyst.sh").stdout.splitlines()
        assert json.loads(summary)["duplicates"] == duplicates
        assert [row["total"] for row in csv.DictReader(table)] == ["12.50", "30.00"]


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_analyst_of_release_1(release1, tmp_path):
    for duplicates in (0, 3):
        summary, total = run(tmp_path, "sh", SOURCE / "examples/analyst.sh").stdout.splitlines()
        assert (json.loads(summary)["duplicates"], total) == (duplicates, "42.5")


def test_gateway(server, tmp_path):
    program("mosquitto_sub")
    port = server(Mosquitto).start().port
    alarm, command = run(
        tmp_path, "sh", ROOT / "examples/gateway.sh", str(port)
    ).stdout.splitlines()
    expected = {
        "channel": "alarms.boiler",
        "subject": "site/boiler/alarm",
        "data": {"celsius": 104},
    }
    assert expected.items() <= json.loads(alarm).items()
    assert command == "site/commands/valve CLOSE"
