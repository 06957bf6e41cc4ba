"""Any actor may be killed at any instant, and none outlives the supervisor."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import tidelog, wait_for
from support.nodes import ROLES, group_members, link, steady_load, stored, wait_for_progress
from tidelog.actors.supervisor.supervision import Supervision


@pytest.mark.alone
def test_each_actor_killed_under_load_is_back_in_two_seconds_and_nothing_is_lost(start):
    node, peer = start("a"), start("b", listen=True)
    link(node, peer)
    with steady_load(node) as ledgers:
        for role in ROLES:
            wait_for_progress(ledgers[0])
            node.wait_until_replaced(role, node.kill_actor(role), timeout=2)
    node.bus.sync()

    for number, ledger in enumerate(ledgers):
        assert {outcome for _, outcome in ledger} <= {"stored", "journal_write_timeout"}
        assert node.ids(subject=str(number)) == peer.ids(subject=str(number)) == stored(ledger)
    assert [actor["restarts"] for actor in node.bus.status()["actors"].values()] == [1, 1, 1, 1]
    assert [record["actor"] for record in node.audit("actor_restarted")] == list(ROLES)


def test_actors_are_the_supervisors_children_in_its_process_group(start):
    node = start()
    status = node.bus.status()
    for role in ROLES:
        pid = status["actors"][role]["pid"]
        assert psutil.Process(pid).ppid() == os.getpgid(pid) == status["pid"]
        assert status["actors"][role]["rss_bytes"] > 0


def test_no_actor_outlives_the_supervisor_even_if_it_is_stopped(start):
    node = start()
    node.kill_actor("reader", signal.SIGSTOP)
    os.kill(node.process.pid, signal.SIGKILL)
    wait_for(lambda: not group_members(node.process.pid))


def test_node_listens_on_no_port_until_told_to(start):
    node = start()
    for pid in group_members(node.process.pid):
        assert psutil.Process(pid).net_connections("inet") == []


def test_port_that_the_system_chose_outlasts_the_peer_link(start):
    a, b = start("a", listen=True), start("b")
    link(b, a)
    a.wait_until_replaced("peer-link", a.kill_actor("peer-link"))
    a.bus.publish("c", 1)
    b.bus.sync()
    assert b.data() == [1]


def test_program_whose_standard_streams_are_closed_can_start_a_node(tmp_path):
    script = (
        "import os, sys; from tidelog.client import start_node\n"
        "os.closerange(0, 3); start_node(sys.argv[1]).stop()"
    )
    subprocess.run([sys.executable, "-P", "-c", script, tmp_path], check=True, timeout=60)


def test_actors_import_from_where_the_supervisor_does(tmp_path):
    """From a relative entry, in a folder whose name would not survive being joined with colons."""
    (folder := tmp_path / os.fsdecode(b"12:00 \xff") / "lib").mkdir(parents=True)
    (folder / "setproctitle.py").write_text(
        "import os\n"
        "def setproctitle(title):\n"
        "    open(f'{os.path.dirname(__file__)}/{title.split()[0]}.titled', 'w').close()\n"
    )
    script = "import sys; from tidelog.client import start_node; start_node(sys.argv[1]).stop()"
    command = [sys.executable, "-P", "-c", script, tmp_path / "a"]
    subprocess.run(command, cwd=folder.parent, env=os.environ | {"PYTHONPATH": "lib"}, check=True)
    titled = {file.stem for file in folder.glob("*.titled")}
    assert titled == {f"tidelog-{role}" for role in ("supervisor", *ROLES)}


def test_node_started_by_a_plain_script_ends_with_it(tmp_path):
    script = f"""
import os
from tidelog.client import connect, start_node
node = start_node({str(tmp_path / "d")!r})
connect(node.dir).publish("c", 1)
print(node.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    result = subprocess.run([sys.executable, "-"], input=script, capture_output=True, text=True)
    wait_for(lambda: not group_members(int(result.stdout)))


@pytest.mark.alone
def test_actors_that_stop_answering_are_named_and_replaced_within_ten_seconds(start):
    node = start()
    pids = {role: node.pid(role) for role in ROLES}
    for pid in pids.values():
        os.kill(pid, signal.SIGSTOP)
    stopped = time.monotonic()
    wait_for(lambda: "the writer is unresponsive" in node.bus.status()["problems"])
    for role, pid in pids.items():
        node.wait_until_replaced(role, pid)
    assert time.monotonic() - stopped < 10
    assert len(node.audit("actor_hung")) == 4
    node.bus.publish("c", 1)


@pytest.mark.soak
def test_actor_whose_loop_hangs_is_replaced(start):
    node = start(faults=True)
    node.wait_until_replaced("reader", node.kill_actor("reader", signal.SIGUSR1))


def test_actor_that_keeps_dying_is_named_and_waits_longer_each_time():
    supervision, delays = Supervision(0), []
    for now in range(12):
        supervision.started("reader", 1, now)
        delays.append(supervision.exited("reader", "exited with status 1", now + 0.5))
    assert delays == [0, 0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 5, 5]
    assert "reader" not in supervision.due(16) and "reader" in supervision.due(16.5)
    problem = "the reader keeps dying; last time it exited with status 1"
    assert problem in supervision.report(12).problems
    supervision.started("reader", 1, 20)
    assert supervision.exited("reader", "was killed by signal 9", 30) == 0


def test_supervisor_that_was_itself_paused_blames_no_actor():
    supervision = Supervision(0)
    supervision.started("reader", 1, 0)
    assert supervision.hung(1) == supervision.hung(600) == supervision.hung(601) == []


def test_stop_drains_what_was_accepted(start):
    node = start(faults=True, write_timeout="60s")
    node.faults.set("before-sync.seg")
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(node.bus.publish, "c", "x" * 1000) for _ in range(3)]
        wait_for(lambda: node.bus.status()["queue_bytes"] > 3000)
        link = node.pid("peer-link")
        stop = pool.submit(tidelog, "stop", "--dir", node.dir)
        wait_for(lambda: link not in group_members(node.process.pid))
        node.faults.clear()
        stop.result()
    assert not group_members(node.process.pid)
    assert sorted(node.restart().ids()) == sorted(publish.result().id for publish in waiting)


def test_stop_ends_a_node_whose_processes_are_all_paused(start):
    node = start()
    os.killpg(node.process.pid, signal.SIGSTOP)
    tidelog("stop", "--dir", node.dir)
    assert not group_members(node.process.pid)
