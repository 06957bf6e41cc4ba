"""Whatever root runs in a service user's directory, it does as that user."""

import os
import pwd
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support import ROOT, only_error, tidelog, wait_for
from tidelog.client import ForbiddenError, connect, start_node
from tidelog.client.node import stop_node
from tidelog.model.grants import RemoteClient
from tidelog.transport.directory.edits import add_party
from tidelog.transport.directory.keys import KeyPair, ensure_keys, format_key, load_keys
from tidelog.transport.directory.layout import NodeDirectory

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="acting as a second user needs root")

USER = pwd.getpwnam("nobody")
AS_USER = {"user": USER.pw_uid, "group": USER.pw_gid, "extra_groups": []}
KEY = format_key(KeyPair.generate().public)


@pytest.fixture(autouse=True)
def new_interpreters(monkeypatch):
    """A fork has imported everything, and would hide an import that comes too late for the user."""
    monkeypatch.setattr("support.forks.can_fork", lambda: False)


@pytest.fixture
def place():
    """Unlike `tmp_path`, anyone can pass through it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def home(place):
    (home := place / "node").mkdir()
    give_away(home)
    yield home
    stop_node(NodeDirectory(home))


@pytest.fixture
def public(place):
    """Runs `tidelog` from where the user can read it. This interpreter may be in root's home."""
    (place / "tidelog").symlink_to(ROOT)
    environment = os.environ | {"PYTHONPATH": f"{place}:{sysconfig.get_path('purelib')}"}
    for python in (sys.executable, f"/usr/bin/python{sysconfig.get_python_version()}"):
        command = [python, "-P", "-c", "from tidelog.cli import main; main()"]

        def run(*arguments, command=command, **who):
            words = [*command, *map(str, arguments)]
            subprocess.run(words, env=environment, cwd="/", check=True, **who)

        with suppress(OSError, subprocess.CalledProcessError):
            run("--version", **AS_USER)
            return run
    pytest.skip(f"{USER.pw_name} cannot read this checkout, or any Python of this version")


def give_away(folder):
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, USER.pw_uid, USER.pw_gid)


def strangers(folder):
    """The files that are not the user's."""
    found = {path: path.lstat() for path in (folder, *folder.rglob("*"))}
    return [p for p, at in found.items() if (at.st_uid, at.st_gid) != (USER.pw_uid, USER.pw_gid)]


def copy_of_a_node(home):
    shutil.copytree(ROOT / "tests/format1/node", home, dirs_exist_ok=True)
    keys = KeyPair.generate()
    (home / "node.key").write_text(f"{format_key(keys.public)}\n{format_key(keys.secret)}\n")
    give_away(home)


def test_first_commands_in_an_empty_directory_leave_it_all_to_its_owner(home):
    for command in (
        ["key"],
        ["key", "--new"],
        ["client", "add", "app", "--key", KEY],
        ["client", "remove", "app"],
        ["peer", "add", "hub", "--key", KEY],
        ["peer", "remove", "hub"],
        ["catalog", "add", "t", "--owner", "o", "--version", "1"],
        ["catalog", "list"],
        ["catalog", "remove", "t"],
    ):
        tidelog(*command, "--dir", home)
        assert strangers(home) == [], command


def test_upkeep_leaves_it_all_to_its_owner(home, place):
    copy_of_a_node(home)
    segment = sorted(home.glob("journal/*.seg"))[2]
    segment.write_bytes(segment.read_bytes()[:-20] + bytes(20))
    (theirs := place / "theirs").mkdir()
    give_away(theirs)
    for command in (
        ["repair"],
        ["verify"],
        ["audit"],
        ["backup", theirs / "monday"],
        ["backup", place / "roots"],
        ["trim", "--before", "0s"],
    ):
        tidelog(*command, "--dir", home)
        assert strangers(home) == [], command
    assert "repaired" in (home / "audit.jsonl").read_text() and not segment.exists()
    (restored := theirs / "restored").mkdir()
    give_away(restored)
    tidelog("backup", restored, "--dir", place / "roots")
    assert strangers(theirs) == [] and (restored / "node.key").exists()


@pytest.mark.soak
def test_running_node_sees_that_root_removed_a_client_and_starts_again(home, place, public):
    (client := NodeDirectory(place / "client")).create()
    key = format_key(ensure_keys(client).public)
    public("start", "--listen", "127.0.0.1:0", "--dir", home, **AS_USER)
    tidelog("client", "add", "app", "--key", key, "--write", "c", "--dir", home)
    with connect(home) as local:
        url = f"tidelog://{local.status()['address']}/"
        url += format_key(load_keys(NodeDirectory(home)).public)
        with connect(url, dir=client.path) as remote:
            remote.publish("c")
            tidelog("client", "remove", "app", "--dir", home)
            assert local.status()["healthy"]
            with pytest.raises(ForbiddenError):
                remote.publish("c")
    tidelog("stop", "--dir", home)
    public("start", "--dir", home, **AS_USER)


def test_node_that_root_starts_runs_as_the_owner(home, public):
    public("start", "--dir", home)
    with connect(home) as bus:
        bus.publish("c")
        supervisor = psutil.Process(bus.status()["pid"])
    for process in (supervisor, *supervisor.children()):
        assert (set(process.uids()), set(process.gids())) == ({USER.pw_uid}, {USER.pw_gid})
    wait_for((home / "tidelog.log").exists)
    assert strangers(home) == []


def test_node_whose_owner_cannot_read_the_installation_is_refused(home, place):
    (private := place / "private").mkdir(0o700)
    (private / "tidelog").symlink_to(ROOT)
    environment = os.environ | {"PYTHONPATH": str(private)}
    refused = tidelog("run", "--dir", home, status=78, env=environment)
    assert f"{USER.pw_name}, who cannot read" in only_error(refused)
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("link", "target", "command"),
    [
        ("tidelog.toml.tmp", "file", ["client", "add", "app", "--key", KEY]),
        ("node.key.tmp", "file", ["key", "--new"]),
        ("run", ".", ["key"]),
        ("run/writer.lock", "new", ["verify"]),
        ("mark", "file", ["trim", "--before", "0s"]),
        ("tidelog.toml", "file", ["backup", "node/copy"]),
    ],
)
def test_link_that_the_owner_could_not_follow_is_refused(home, place, link, target, command):
    copy_of_a_node(home)
    (private := place / "private").mkdir(0o750)
    (private / "file").write_text("# root's own")
    (home / link).parent.mkdir(exist_ok=True)
    (home / link).unlink(missing_ok=True)
    (home / link).symlink_to(private / target)
    give_away(home)
    refused = only_error(tidelog(*command, "--dir", home, status=1, cwd=place))
    assert f"as its owner, {USER.pw_name}" in refused
    assert [(path.name, path.read_text()) for path in private.iterdir()] == [
        ("file", "# root's own")
    ]
    assert private.stat().st_mode & 0o777 == 0o750 and len(strangers(private)) == 2
    assert not (home / "copy/tidelog.toml").exists()


def test_program_of_root_is_itself_again_after_an_edit(home):
    identity = os.geteuid(), os.getegid(), os.getgroups()
    add_party(NodeDirectory(home), RemoteClient("app", KEY))
    assert strangers(home) == []
    assert (os.geteuid(), os.getegid(), os.getgroups()) == identity


def test_node_that_root_already_keeps_in_a_users_folder_stays_roots(home):
    os.chown(home, 0, 0)
    with start_node(home), connect(home) as bus:
        bus.publish("c", 1)
    os.chown(home, USER.pw_uid, USER.pw_gid)
    with start_node(home), connect(home) as bus:
        assert [event.data for event in bus.read("c")] == [1]
