"""The real release 1, installed from this repository's history and kept under build/.

With the `release1` fixture:

    node = start("a", release=release1)           # Its processes are old; `node.bus` is ours.
    release1.call(fill, node.dir)                 # A function runs with the old Python API.
    release1.tidelog("status", "--dir", node.dir)
    node.upgrade()                                # Our release takes the directory over.
"""

import fcntl
import hashlib
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from support import ROOT
from support.releases import Release

COMMIT = "6f966ced9733b07c31f26e887516bf0d36676e5c"

_DEPENDENCIES = sysconfig.get_path("purelib")
_INPUTS = f"{ROOT} {sys.version} {_DEPENDENCIES} {Path(__file__).read_text()}"
_HOME = ROOT / "build" / "release1" / hashlib.sha256(_INPUTS.encode()).hexdigest()[:12]
"""An environment cannot be moved, so whatever it was made from is part of its name."""
SOURCE = _HOME / "source"
"""The files of the commit, once it is installed."""


def why_absent():
    """None if this checkout has the commit."""
    if not shutil.which("git"):
        return "release 1 is installed from git's history, and git is not installed"
    found = subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True)
    if found.returncode:
        return f"this checkout lacks release 1, commit {COMMIT:.7}. Fetch the whole history."
    return None


def install():
    """Any number of processes may call this at once. One that is killed spoils nothing."""
    _HOME.parent.mkdir(parents=True, exist_ok=True)
    with open(_HOME.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (_HOME / "installed").exists():
            shutil.rmtree(_HOME, ignore_errors=True)
            _export()
            _make_environment()
            (_HOME / "installed").touch()
    return Release(_HOME / "environment" / "bin")


def _export():
    SOURCE.mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", SOURCE], input=archive, check=True)


def _make_environment():
    """It borrows the dependencies from this one, so it needs no network."""
    environment = _HOME / "environment"
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", environment])
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(_DEPENDENCIES)
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    subprocess.check_call([environment / "bin/python", "-m", "pip", "install", *offline, SOURCE])
