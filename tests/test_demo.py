"""The demo fails when a claim is false, and leaves nothing. test_packaging.py runs it whole."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress

import psutil
import pytest

from support import TIDELOG
from tidelog.tools.demo import story
from tidelog.tools.demo.narrator import DemoFailedError
from tidelog.tools.demo.stage import PATIENCE_S

ALARMS, READINGS = story.POLICIES


@pytest.mark.parametrize(
    ("policies", "claim"),
    [
        pytest.param((), "their policies spared them", id="no policy"),
        pytest.param(
            (ALARMS.replace("high", "normal"), READINGS),
            "the alarm arrived first",
            id="no priority",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_false_claim_fails_the_demo(monkeypatch, tmp_path, capsys, policies, claim):
    monkeypatch.setattr(story, "POLICIES", policies)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TIDELOG_CATALOG", "strict")  # A user's own, which must not reach its nodes.
    before = set(psutil.Process().children(recursive=True))

    with pytest.raises(DemoFailedError, match=claim):
        story.run_demo()

    assert claim not in capsys.readouterr().out
    assert set(psutil.Process().children(recursive=True)) <= before
    assert list(tmp_path.iterdir()) == [] and os.environ["TIDELOG_CATALOG"] == "strict"


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        ("tidelog join", signal.SIGINT),
        ("tidelog invite", signal.SIGHUP),
        pytest.param("kill -9", signal.SIGINT, marks=pytest.mark.soak),
        pytest.param("arrived first", signal.SIGINT, marks=pytest.mark.soak),
    ],
)
def test_ctrl_c_or_a_hang_up_leaves_no_process_and_no_folder(tmp_path, moment, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under `nohup`.
    demo = subprocess.Popen([TIDELOG, "demo"], env=environment, process_group=0, **pipes)
    signal.signal(signal.SIGHUP, previous)
    with demo:
        assert any(moment in line for line in demo.stdout)
        family = psutil.Process(demo.pid).children(recursive=True)
        os.killpg(demo.pid, number)
        errors = demo.communicate(timeout=PATIENCE_S / 2)[1]

    assert (demo.returncode, errors) == (128 + number, "") and family
    for process in family:
        with suppress(psutil.NoSuchProcess):
            assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    assert list(tmp_path.iterdir()) == []
