"""A few of the real power cuts that `make soak` makes by the hundred."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from soak.drive import CannotMountError, Drive
from support import ROOT, wait_for


@pytest.fixture
def drive(tmp_path):
    try:
        with Drive(tmp_path) as drive:
            yield drive
    except CannotMountError as error:
        if os.environ.get("CI") and not os.geteuid():
            raise
        pytest.skip(f"cannot mount here: {error}")


@pytest.fixture
def soak(drive, release1, tmp_path):
    """The command, which must leave no mount, loop device or file however it ends."""
    (folder := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-m", "soak", "5", "--seed", "1"]
    options = {"cwd": ROOT / "tests", "env": os.environ | {"TMPDIR": str(folder)}, "text": True}
    with psutil.Popen(command, stdout=subprocess.PIPE, **options) as process:
        yield process
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    assert str(folder) not in Path("/proc/mounts").read_text()
    wait_for(lambda: not any(str(folder) in image for image in images_on_loop_devices()))
    assert list(folder.iterdir()) == []


def images_on_loop_devices():
    for file in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            yield file.read_text()


def test_cut_keeps_what_was_synced(drive):
    (drive.path / "file").write_text("synced")
    drive.sync()
    drive.cut()
    assert (drive.path / "file").read_text() == "synced"


@pytest.mark.soak
def test_cuts_in_every_kind_of_upkeep_lose_nothing_and_the_control_does(soak):
    report = soak.communicate()[0]
    assert soak.returncode == 0, report
    assert re.search(r"^control .* lost [1-9]", report, re.MULTILINE)
    assert "cuts        5\n" in report
    assert "violations  none\n" in report
    for activity in ("release 1", "upgrade", "packing", "merging", "thinning"):
        assert re.search(rf" [1-9] {activity}\b", report), report


def test_signal_leaves_no_process_behind(soak):
    def node_and_its_actors():
        family = soak.children(recursive=True)
        return len(family) >= 5 and family

    family = wait_for(node_and_its_actors, 60)
    soak.terminate()
    assert soak.wait(100) == 128 + signal.SIGTERM
    for process in family:
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE, process
