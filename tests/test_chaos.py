import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import astuple, replace

from support import TIDELOG, noise, tidelog, wait_for
from tidelog.client import Node, NodeUnavailableError
from tidelog.journal.disk import LocalDisk
from tidelog.model.files import FileName
from tidelog.model.settings import split_address
from tidelog.tools.chaos import run_chaos
from tidelog.tools.chaos.checker import check
from tidelog.tools.chaos.history import (
    Delivery,
    Feed,
    NodeHistory,
    Outcome,
    PolicyHistory,
    Publish,
    Sent,
)
from tidelog.tools.chaos.injector import Injector, Survived
from tidelog.tools.chaos.policy_checker import check_policies
from tidelog.tools.chaos.report import count_policies, make_report, print_report
from tidelog.tools.chaos.rewrites import Rewrite, rewrites_under_way
from tidelog.tools.chaos.schedule import KILLS, Actor, Fault, FaultKind, Flap, Link, make_schedule
from tidelog.tools.chaos.workload import Workload


def publish(serial, outcome="acknowledged", *, by="p", attempt=1, count=1, **fields):
    """A publish on node a, whose events have the same cursor wherever they are delivered."""
    names = [f"{by}/{serial}/{n}" for n in range(count)]
    events = tuple(Sent(f"{name}/try{attempt}", 7, name, f"at-{name}") for name in names)
    return replace(Publish("a", by, serial, "orders", events, Outcome(outcome)), **fields)


def delivered(*publishes):
    return [
        Delivery(sent.label, sent.checksum, sent.id, sent.cursor, publish.channel)
        for publish in publishes
        for sent in publish.events
    ]


def verdict(ledger, *replays, feeds=()):
    histories = [NodeHistory(node, replay, list(feeds)) for node, replay in zip("ab", replays)]
    return [(violation.kind, violation.node) for violation in check(ledger, histories)]


FIRST, SECOND, BATCH = publish(1), publish(2), publish(3, count=3)


def test_clean_history_passes():
    other = publish(1, by="q", channel="readings")
    reply = publish(2, by="q", answers=FIRST.events[0].label)
    ledger = [FIRST, publish(2, "rejected"), BATCH, publish(4, "unknown"), other, reply]
    on_a, on_b = delivered(FIRST, BATCH, other, reply), delivered(other, FIRST, reply, BATCH)
    assert verdict(ledger, on_a, on_b) == []
    feeds = Feed(None, on_a), Feed("readings", delivered(other))
    assert verdict(ledger, on_a, feeds=feeds) == []


def test_unknown_publish_may_be_absent_present_or_late():
    unknown = publish(1, "unknown")
    for stored in ([SECOND], [unknown, SECOND], [SECOND, unknown]):
        assert verdict([unknown, SECOND], delivered(*stored)) == []


def test_either_try_may_be_the_one_stored_after_an_unknown_outcome():
    tries = [publish(1, "unknown"), publish(1, attempt=2)]
    for stored in tries:
        assert verdict(tries, delivered(stored)) == []


def test_lost_event_is_caught():
    assert verdict([FIRST, SECOND], delivered(FIRST)) == [("lost", "a")]


def test_loss_that_a_peer_made_good_is_caught():
    refilled = [replace(*delivered(FIRST), cursor="later")]
    assert verdict([FIRST], refilled, refilled) == [("cursor_moved", "a")]


def test_rejected_event_is_caught():
    rejected = publish(2, "rejected")
    assert verdict([FIRST, rejected], delivered(FIRST, rejected)) == [("rejected_seen", "a")]


def test_rejected_event_is_caught_even_if_its_id_was_acknowledged_later():
    tries = [publish(1, "rejected"), publish(1, attempt=2)]
    assert verdict(tries, delivered(tries[0])) == [("rejected_seen", "a")]


def test_event_delivered_twice_is_caught():
    assert verdict([FIRST], delivered(FIRST, FIRST)) == [("duplicated", "a")]


def test_two_tries_that_were_both_stored_are_caught():
    tries = [publish(1, "unknown"), publish(1, attempt=2)]
    assert verdict(tries, delivered(*tries)) == [("duplicated", "a")]


def test_event_that_nobody_published_is_caught():
    assert verdict([FIRST], delivered(FIRST, SECOND)) == [("never_published", "a")]


@pytest.mark.parametrize("change", [{"checksum": 8}, {"id": "other"}, {"channel": "other"}])
def test_altered_event_is_caught(change):
    assert verdict([FIRST], [replace(*delivered(FIRST), **change)]) == [("altered", "a")]


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 3), (0, 1, 3, 2), (1, 0, 2, 3)])
def test_batch_that_is_cut_shuffled_or_split_is_caught(order):
    ledger = [publish(1, by="q"), publish(1, "unknown", count=3)]
    events = delivered(*ledger)
    assert verdict(ledger, [events[at] for at in order]) == [("batch_broken", "a")]


def test_publisher_out_of_order_is_caught():
    assert verdict([FIRST, SECOND], delivered(SECOND, FIRST)) == [("out_of_order", "a")]


def test_order_across_channels_is_not_promised():
    elsewhere = publish(2, channel="readings")
    assert verdict([FIRST, elsewhere], delivered(elsewhere, FIRST)) == []


def test_reply_before_what_it_answers_is_caught():
    reply = publish(1, by="q", answers=FIRST.events[0].label)
    replays = delivered(FIRST, reply), delivered(reply, FIRST)
    assert verdict([FIRST, reply], *replays) == [("reply_too_early", "b")]


@pytest.mark.parametrize(
    "live", [[FIRST], [SECOND], [SECOND, FIRST], [FIRST, FIRST, SECOND], [FIRST, SECOND, BATCH]]
)
def test_live_delivery_that_differs_from_replay_is_caught(live):
    ledger, feed = [FIRST, SECOND], Feed(None, delivered(*live))
    assert verdict(ledger, delivered(*ledger), feeds=[feed]) == [("live_differs", "a")]


def test_nodes_that_disagree_about_an_unknown_publish_are_caught():
    ledger = [FIRST, publish(2, "unknown")]
    assert verdict(ledger, delivered(*ledger), delivered(FIRST)) == [("diverged", "b")]


def test_run_that_acknowledged_nothing_fails():
    assert verdict([publish(1, "rejected")], []) == [("nothing_acknowledged", None)]


def revision(serial, outcome="acknowledged", by="p"):
    made = publish(serial, outcome, by=by, channel="state")
    return replace(made, events=(replace(*made.events, subject="door"),))


def account(node="a", peers=(), paged=(), left=(), latest=None):
    labels = {"door": latest.events[0].label} if latest else {}
    return PolicyHistory(node, list(peers), delivered(*paged), delivered(*left), labels)


def policy_verdict(ledger, *accounts):
    return [(violation.kind, violation.node) for violation in check_policies(ledger, accounts)]


ALARM = publish(1, channel="alarms.a")


def test_alarm_must_reach_the_consumers_of_its_node_and_of_that_nodes_peers():
    own, peer, far = account("a", "b"), account("b", "ac"), account("c", "b")
    assert policy_verdict([ALARM], own, peer, far) == [
        ("spared_removed", "a"),
        ("spared_removed", "b"),
    ]
    assert policy_verdict([ALARM], account(paged=[ALARM]), account("b", "a", [ALARM]), far) == []


def test_alarm_that_is_delivered_twice_or_after_channel_full_is_caught():
    assert policy_verdict([ALARM], account(paged=[ALARM, ALARM])) == [("duplicated", "a")]
    refused = publish(1, "rejected", channel="alarms.a", error="channel_full")
    assert policy_verdict([refused], account(paged=[refused])) == [("rejected_seen", "a")]


def test_latest_that_is_gone_or_stale_is_caught():
    ledger = unknown, old, new, rival = (
        revision(1, "unknown"),
        revision(2),
        revision(3),
        revision(1, by="q"),
    )
    for latest in (unknown, new, rival):
        assert policy_verdict(ledger, account(latest=latest)) == []
    for latest in (None, old):
        assert policy_verdict([old, new], account(latest=latest)) == [("spared_removed", "a")]


def test_nodes_that_disagree_about_the_latest_are_caught():
    ledger = ours, theirs = revision(1), revision(1, by="q")
    accounts = account(latest=ours), account("b", latest=theirs)
    assert policy_verdict(ledger, *accounts) == [("diverged", "b")]


def test_event_that_outlives_its_limits_is_caught():
    log = publish(1, channel="logs")
    assert policy_verdict([log], account(left=[log])) == [("not_removed", "a")]


def test_report_counts_what_policies_dropped_spared_and_refused():
    old, new = revision(2), revision(3)
    refused = publish(4, "rejected", channel="alarms.a", error="channel_full")
    accounts = account(paged=[ALARM], left=[new]), account("b", paged=[ALARM], left=[new])
    kept = NodeHistory("a", delivered(BATCH), [])
    assert astuple(count_policies([ALARM, old, new, refused], [kept], accounts)) == (3, 5, 2, 1)


def test_report_counts_packs_and_knows_a_merge_by_what_it_covers(capsys):
    seen = [[(1, 1), (2, 3), (1, 3), (1, 4), (5, 5)], [(1, 2)], []]
    packs = [{FileName(*span, is_pack=True) for span in own} for own in seen]
    print_report(make_report(1, 3, 1.0, [], [FIRST], packs, count_policies([], [], []), []))
    assert "7 segments went into 6 packs; 2 of those merged" in capsys.readouterr().out


def test_report_counts_each_kind_of_fault_and_what_the_kills_interrupted(capsys):
    link = Link("a", "b")
    survived = [
        Survived(Fault(0, FaultKind.KILL_ACTOR, Actor("a", "writer"), 0), 1, {Rewrite.MERGING}),
        Survived(Fault(0, FaultKind.KILL_NODE, "a", 0), 1, {Rewrite.MERGING, Rewrite.PACKING}),
        Survived(Fault(0, FaultKind.SLOW_LINK, link, 0), 1),
        *[Survived(Fault(0, FaultKind.FLAP_LINK, link, 0), 1)] * 2,
    ]
    report = make_report(1, 2, 1.0, survived, [FIRST], [], count_policies([], [], []), [])
    assert [faults.survived for faults in report.faults.values()] == [1, 1, 0, 0, 0, 1, 2]
    print_report(report)
    printed = capsys.readouterr().out
    assert "0 broker, 1 writer, 0 reader" in printed
    assert "1 packing, 2 merging, 0 thinning" in printed


def pack(first, last, edition=0):
    return FileName(first, last, True, edition).path


SEGMENT, TAIL = FileName(3, 3).path, FileName(4, 4).path


@pytest.mark.parametrize(
    ("paths", "rewrites"),
    [
        ([pack(1, 2), SEGMENT, TAIL + ".tmp"], []),
        ([pack(1, 2), SEGMENT, pack(3, 3) + ".tmp"], ["packing"]),
        ([pack(1, 2), SEGMENT, pack(3, 3)], ["packing"]),
        ([pack(1, 1), pack(2, 2), pack(1, 2) + ".tmp"], ["merging"]),
        ([pack(2, 2), pack(1, 2, edition=5)], ["merging"]),
        ([pack(1, 2, edition=3), pack(1, 2) + ".tmp"], ["thinning"]),
        ([pack(1, 2, edition=3), pack(1, 2, edition=5)], ["thinning"]),
    ],
)
def test_rewrite_is_known_by_its_files_until_the_old_ones_are_gone(tmp_path, paths, rewrites):
    (tmp_path / "journal").mkdir()
    for path in [*paths, TAIL]:
        (tmp_path / path).touch()
    assert rewrites_under_way(LocalDisk(tmp_path)) == set(rewrites)


@pytest.fixture
def line(proxy):
    """A relay, and the two ends of a connection through it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        relay = proxy(SimpleNamespace(address=f"127.0.0.1:{server.getsockname()[1]}"))
        near = socket.create_connection(split_address(relay.address), 60)
        with near, server.accept()[0] as far:
            far.settimeout(60)
            yield relay, near, far


def test_slow_link_holds_bytes_back_and_loses_none_when_it_heals(line):
    relay, near, far = line
    sent, began_at = noise(60_000), time.monotonic()
    with far.makefile("rb") as arriving:
        with relay.slow(10_000):
            near.sendall(sent)
            first = arriving.read(3_000)
            assert time.monotonic() - began_at >= 0.3
        assert first + arriving.read(57_000) == sent


def test_flapping_link_ends_its_connection_and_counts_once(line):
    relay, near, far = line
    near.sendall(b"x")
    assert far.recv(1) == b"x"
    link, member = Link("a", "b"), SimpleNamespace(bus=SimpleNamespace(sync=lambda *_: None))
    injector = Injector(SimpleNamespace(members={"a": member}, proxies={link: relay}), [])
    injector.inject(fault := Fault(0, FaultKind.FLAP_LINK, link, 0, 1_200, (Flap(0, 0),) * 2))
    assert far.recv(1) == b""
    assert [it.fault for it in injector.survived] == [fault]


def test_faults_of_one_link_share_a_sync_and_fail_if_it_never_catches_up(line):
    relay, link, violations = line[0], Link("a", "b"), []
    syncing, overlaps = threading.Lock(), []

    def sync(*_):
        overlaps.append(syncing.locked())
        with syncing:
            time.sleep(0.1)
        raise NodeUnavailableError("b is behind")

    member = SimpleNamespace(name="a", bus=SimpleNamespace(sync=sync))
    injector = Injector(SimpleNamespace(members={"a": member}, proxies={link: relay}), violations)
    injector.heal(0.3)
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(injector.inject, [Fault(0, FaultKind.CLOSE_LINK, link, 0)] * 5))
    assert set(overlaps) == {False}
    assert [it.detail for it in violations] == ["it never caught up with b"] * 5


def test_one_seed_gives_one_schedule():
    assert make_schedule(7, 5, 60) == make_schedule(7, 5, 60) != make_schedule(8, 5, 60)


def test_longer_run_begins_with_the_faults_of_a_shorter_one():
    short, long = make_schedule(7, 3, 30).faults, make_schedule(7, 3, 60).faults
    assert short == long[: len(short)]


def test_three_nodes_meet_every_kind_of_fault_and_two_kills_a_second():
    kinds = [fault.kind for fault in make_schedule(7, 3, 100).faults]
    assert set(kinds) == set(FaultKind)
    assert sum(kind in KILLS for kind in kinds) >= 200


def test_lone_node_has_no_link_to_cut():
    schedule = make_schedule(7, 1, 100)
    assert schedule.links == []
    assert {fault.kind for fault in schedule.faults} == {*KILLS, FaultKind.PAUSE_ACTOR}


@pytest.mark.parametrize("nodes", [3, 4, 9, 32])
def test_mesh_stays_connected_without_any_one_link(nodes):
    schedule = make_schedule(nodes, nodes, 0)
    for cut in schedule.links:
        pairs = [{link.dialler, link.listener} for link in schedule.links if link != cut]
        reached = {schedule.nodes[0]}
        for _ in schedule.nodes:
            reached = reached.union(*(pair for pair in pairs if pair & reached))
        assert reached == set(schedule.nodes)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def chaos(temporary):
    """A long run on one node, whose first fault is a pause of some seconds."""

    def begins_with_a_pause(seed):
        first, *others = make_schedule(seed, 1, 30).faults
        is_long = first.kind is FaultKind.PAUSE_ACTOR and first.length_s > 2
        return is_long and others[0].at_s > first.at_s + 2

    seed = next(filter(begins_with_a_pause, range(100_000)))
    command = [TIDELOG, "chaos", "--nodes=1", "--duration=60s", f"--seed={seed}", "--json"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        yield process
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def with_status(processes, *statuses):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() in statuses:
                found.append(process)
    return found


def wait_for_a_paused_actor(chaos):
    return wait_for(lambda: with_status(chaos.children(recursive=True), psutil.STATUS_STOPPED))[0]


@pytest.mark.alone
def test_real_nodes_keep_every_promise(temporary):
    report = json.loads(tidelog("chaos", "--duration", "6s", "--seed", 1, "--json").stdout)
    assert (report["ok"], report["seed"], report["violations"]) == (True, 1, [])
    assert report["kills"]["survived"] > 0
    assert report["publishes"]["acknowledged"] > 0
    assert report["packing"]["packs"] > report["packing"]["merges"] > 0
    assert all(report["policies"].values()), report["policies"]
    assert list(temporary.glob("tidelog-chaos-*")) == []


@pytest.mark.soak
@pytest.mark.alone
def test_real_node_that_spares_nothing_fails_the_run(temporary, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    set_channel = Node.set_channel

    def only_limits(node, pattern, size=None, **_):
        if size:
            set_channel(node, pattern, size=1)

    monkeypatch.setattr(Node, "set_channel", only_limits)
    assert not run_chaos(nodes=1, duration_s=4, seed=1, as_json=True)
    counts = json.loads(capsys.readouterr().out)["violation_counts"]
    assert counts.keys() >= {"spared_removed", "lost"}


@pytest.mark.soak
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_no_process_behind_even_a_paused_one(chaos, temporary, number):
    wait_for_a_paused_actor(chaos)
    family = chaos.children(recursive=True)
    chaos.send_signal(number)
    assert chaos.wait(30) == 128 + number
    alive = psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING, psutil.STATUS_STOPPED
    assert with_status(family, *alive) == []
    assert list(temporary.glob("tidelog-chaos-*")) == []


@pytest.mark.soak
def test_node_that_stops_during_the_last_checks_fails_the_run(monkeypatch, temporary):
    histories = Workload.histories

    def after_a_stop(workload):
        member = workload._members[-1]
        os.kill(member.node.pid, signal.SIGTERM)
        wait_for(member.has_quit)
        return histories(workload)

    monkeypatch.setattr(Workload, "histories", after_a_stop)
    assert not run_chaos(2, 1, 1, as_json=True)


@pytest.mark.soak
def test_node_that_stops_by_itself_fails_the_run_and_the_folder_is_kept(chaos, temporary):
    wait_for_a_paused_actor(chaos).parent().kill()
    report = json.loads(chaos.communicate(timeout=100)[0])
    assert chaos.returncode == 1
    assert "not_recovered" in report["violation_counts"]
    assert os.path.dirname(report["folder"]) == str(temporary)
    assert {"n1", "ledger.json"} <= set(os.listdir(report["folder"]))
