"""Any actor may be killed at any instant, and none outlives the supervisor."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from support import wait_for
from support.nodes import ROLES, group_members, link, steady_load, stored, wait_for_progress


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
