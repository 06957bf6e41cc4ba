"""The fixtures `tidelog_bus` and `tidelog_fleet`, as a user's tests meet them."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from support import ROOT, blocks, tidelog, wait_for
from support.nodes import group_members
from tidelog.client import InvalidConfigError, NodeUnavailableError

PYTEST = str(Path(sys.executable).with_name("pytest")), "-q", "--basetemp=nodes"
EXAMPLES = blocks(ROOT / "docs/testing.md", "python")

MANY = """
import pytest

@pytest.mark.parametrize("number", range(12))
def test_alone(tidelog_bus, number):
    assert tidelog_bus.consumers() == []
    assert not tidelog_bus.publish("orders", number, id="same").duplicate
    tidelog_bus.work("*", (seen := []).append, consumer="same", processes=0, drain=True)
    assert [event.data for event in seen] == [number]
"""

WAITING = """
import os, pathlib, time

def test_waits(tidelog_bus, tidelog_fleet):
    tidelog_fleet("a", "b").sync()
    bystander = ""
    if os.environ["FORKS"] and not (bystander := os.fork()):
        time.sleep(200)
        os._exit(0)
    pathlib.Path("draft").write_text(f"{os.getpid()} {bystander}")
    os.rename("draft", "pids")
    while not os.path.exists("go on"):
        time.sleep(0.02)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, with none of our own pytest's settings."""
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        monkeypatch.delenv(name)
    (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    return tmp_path


def run(project, code, *flags):
    (project / "test_it.py").write_text(code)
    result = subprocess.run([*PYTEST, *flags], cwd=project, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


def data(bus):
    return sorted(event.data for event in bus.read("*"))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_examples_of_the_manual_pass_and_are_short(project):
    assert f"{len(EXAMPLES)} passed" in run(project, "\n".join(EXAMPLES))
    assert len(EXAMPLES[0].splitlines()) < 5
    assert len(EXAMPLES[-1].splitlines()) < 10


@pytest.mark.soak
@pytest.mark.parametrize("flags", [(), ("-n", "2")], ids=["in turn", "xdist"])
def test_tests_share_no_events_ids_or_consumers_and_leave_no_files(project, flags):
    assert "12 passed" in run(project, MANY, *flags)
    assert not list(project.rglob("node.key"))


def test_pytest_imports_nothing_of_tidelog_and_rewrites_none_of_the_users_modules(project):
    (project / "model.py").touch()
    code = """
import sys, model

def test_nothing():
    assert "pytest_tidelog" in sys.modules
    assert not {"tidelog", "zmq", "msgspec", "psutil"} & sys.modules.keys()
    assert type(model.__loader__).__name__ == "SourceFileLoader"
"""
    run(project, code)


def test_developers_own_node_and_settings_are_left_alone(project, shared, monkeypatch):
    monkeypatch.setenv("TIDELOG_DIR", str(shared.dir))
    monkeypatch.setenv("TIDELOG_CATALOG", "strict")
    code = f"""
import os
from tidelog.client import connect

def test_publishes(tidelog_bus):
    with connect() as bus:
        bus.publish("orders", 1)
    assert len(list(tidelog_bus.read("orders"))) == 1

def test_afterwards():
    assert os.environ["TIDELOG_DIR"] == {str(shared.dir)!r}
"""
    run(project, code)
    assert shared.data() == []


# No process stays


@contextmanager
def waiting(project, *flags, forks=False):
    """Yields pytest, the process that runs its test, and the fork server with all below it."""
    (project / "test_it.py").write_text(WAITING)
    environment = os.environ | {"FORKS": "yes" if forks else ""}
    options = {"cwd": project, "env": environment, "stdout": subprocess.DEVNULL}
    family = []
    with subprocess.Popen([*PYTEST, *flags], **options) as process:
        try:
            wait_for((project / "pids").exists, timeout=100)
            family = psutil.Process(process.pid).children(recursive=True)
            tester, *bystander = map(
                psutil.Process, map(int, (project / "pids").read_text().split())
            )
            (server,) = set(tester.children()) - set(bystander)
            ours = [server, *server.children(recursive=True)]
            assert len(ours) == 1 + 3 * 5
            yield process, tester, ours
        finally:
            process.kill()
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


@pytest.mark.sampled
@pytest.mark.parametrize("how", ["finishes", "is interrupted"])
def test_every_process_is_gone_by_the_time_that_pytest_ends(project, how):
    with waiting(project, forks=True) as (process, _, ours):
        (project / "go on").touch() if how == "finishes" else process.send_signal(signal.SIGINT)
        assert process.wait(60) == (0 if how == "finishes" else pytest.ExitCode.INTERRUPTED)
        assert not any(own.is_running() for own in ours)


@pytest.mark.parametrize("forks", [False, True], ids=["alone", "with a child that holds its pipes"])
def test_no_process_outlives_kill_9_of_pytest_not_even_one_that_is_paused(project, forks):
    with waiting(project, forks=forks) as (process, _, ours):
        ours[1].suspend()
        process.kill()
        wait_for(lambda: not any(map(is_alive, ours)))


@pytest.mark.soak
@pytest.mark.parametrize("victim", ["controller", "worker"])
def test_no_process_outlives_kill_9_under_xdist(project, victim):
    with waiting(project, "-n1", "--max-worker-restart=0") as (process, worker, ours):
        (worker if victim == "worker" else process).kill()
        wait_for(lambda: not any(map(is_alive, ours)), timeout=60)


@pytest.mark.soak
def test_nodes_end_if_the_fork_server_is_killed_along_with_pytest(project):
    with waiting(project) as (process, _, ours):
        ours[0].kill()
        process.kill()
        wait_for(lambda: not any(map(is_alive, ours)), timeout=60)


def test_loss_of_the_fork_server_is_named_and_the_next_fleet_works(tidelog_fleet):
    fleet = tidelog_fleet("a")
    supervisor = psutil.Process(fleet["a"].status()["pid"])
    server = supervisor.parent()
    assert server.ppid() == os.getpid()
    server.kill()
    wait_for(lambda: not group_members(supervisor.pid))
    with pytest.raises(NodeUnavailableError, match="starts nodes for tests has ended"):
        tidelog_fleet("b")
    assert data(tidelog_fleet("c")["c"]) == []


# Fleets


def test_cut_node_gives_and_gets_nothing_until_it_is_healed(tidelog_fleet):
    fleet = tidelog_fleet(*"abcd")
    fleet.sync()
    fleet.cut("b", "c")
    for name in "abcd":
        fleet[name].publish("news", name)

    def held():
        fleet.sync()
        return ["".join(data(fleet[name])) for name in "abcd"]

    assert held() == ["ad", "b", "c", "ad"]
    fleet.heal("b")
    assert held() == ["abd", "abd", "c", "abd"]
    fleet.heal()
    assert held() == ["abcd"] * 4


@pytest.mark.parametrize("name", "ab")
def test_killed_node_keeps_its_events_and_its_cut_and_catches_up(tidelog_fleet, name):
    fleet, other = tidelog_fleet("a", "b"), "ab".replace(name, "")
    bus = fleet[name]
    fleet.cut(name)
    bus.publish("news", "before")
    group = bus.status()["pid"]
    fleet.kill(name)
    fleet.kill(name)
    assert not group_members(group)
    fleet[other].publish("news", "meanwhile")
    fleet.start(name)
    fleet.start()
    fleet.sync()
    assert data(bus) == ["before"]
    fleet.heal(name)
    wait_for(lambda: data(bus) == data(fleet[other]) == ["before", "meanwhile"])


@pytest.mark.soak
def test_largest_fleet_comes_level(tidelog_fleet):
    fleet = tidelog_fleet(*(names := [f"n{number:02}" for number in range(12)]))
    for name in names:
        fleet[name].publish("news", name)
    fleet.sync()
    assert [data(fleet[name]) for name in names] == [names] * 12


def test_two_fleets_of_one_test_are_strangers_and_their_relays_end(tidelog_fleet, tidelog_bus):
    threads = set(threading.enumerate())
    one, other = tidelog_fleet("a", "b"), tidelog_fleet("a", "b")
    one["a"].publish("news", 1)
    for fleet in (one, other):
        fleet.sync()
    assert (data(one["b"]), data(other["b"]), data(tidelog_bus)) == ([1], [], [])
    for fleet in (one, other):
        fleet.close()
    wait_for(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("names", [(), ("a", "a"), ("a b",), (["a", "b"],), tuple("abcdefghijklm")])
def test_names_that_make_no_fleet_are_refused(tidelog_fleet, names):
    with pytest.raises(InvalidConfigError, match=r'as in tidelog_fleet\("a", "b"\)'):
        tidelog_fleet(*names)


def test_misspelt_node_is_refused_by_every_call(tidelog_fleet):
    fleet = tidelog_fleet("a", "b")
    for call in (fleet.__getitem__, fleet.dir, fleet.cut, fleet.heal, fleet.kill, fleet.start):
        with pytest.raises(InvalidConfigError, match=r"no node is named 'c'\. This fleet has a, b"):
            call("c")


def test_node_that_cannot_start_says_why_and_starts_once_that_is_mended(tidelog_fleet):
    fleet = tidelog_fleet("a", "b")
    fleet.kill("a", "b")
    settings = (file := fleet.dir("b") / "tidelog.toml").read_text()
    file.write_text("not toml")
    with pytest.raises(InvalidConfigError, match="is not valid TOML"):
        fleet.start()
    file.write_text(settings)
    fleet.start()
    fleet.sync()


def test_forked_node_is_an_ordinary_one_that_replaces_its_actors_and_takes_commands(tidelog_bus):
    tidelog("publish", "news", "1")
    for role in ("writer", "broker"):
        os.kill(pid := tidelog_bus.status()["actors"][role]["pid"], signal.SIGKILL)

        def is_replaced(role=role, pid=pid):
            status = tidelog_bus.status()
            return status["healthy"] and status["actors"][role]["pid"] != pid

        wait_for(is_replaced)
    tidelog_bus.publish("news", 2)
    assert data(tidelog_bus) == [1, 2]
    group = tidelog_bus.status()["pid"]
    tidelog("stop")
    assert not group_members(group)


@pytest.mark.soak
def test_nodes_start_in_the_ordinary_way_where_a_fork_is_not_safe(project, monkeypatch):
    (project / "sitecustomize.py").write_text(
        "import os, sys\n"
        "open(f'{os.path.dirname(__file__)}/{os.getpid()}.began', 'w').close()\n"
        "if 'tidelog.tools.testing' in sys.orig_argv:\n"
        "    from tidelog.tools.testing import forking\n"
        "    forking._CAN_FORK = False\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(project))
    code = """
from pathlib import Path

def test_it(tidelog_bus):
    actors = tidelog_bus.status()["actors"].values()
    assert [Path(f"{own['pid']}.began").exists() for own in actors] == [True] * 4
"""
    run(project, code)
