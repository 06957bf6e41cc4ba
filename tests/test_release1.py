"""Our release beside the real release 1: its directories, its nodes and its programs."""

import json
import shutil
import subprocess
import time
from contextlib import closing

import pytest

from support import ROOT, blocks, json_lines, tidelog, wait_for
from support.nodes import ROLES, link
from support.release1 import COMMIT, SOURCE
from support.releases import OURS
from tidelog.client import ConflictError, CursorExpiredError, Event, UnsupportedError, connect
from tidelog.client.driver import Driver
from tidelog.client.flows import find_target
from tidelog.client.protocol import Conversation
from tidelog.transport.directory.keys import KeyPair, format_key, parse_key
from tidelog.transport.messages.client import GetStatus, Hello, Status, Welcome
from tidelog.transport.messages.envelope import encode
from tidelog.transport.messages.features import FEATURES
from tidelog.transport.messages.peer import Greet
from tidelog.transport.sockets.connection import Connection
from tidelog.transport.sockets.targets import Remote

NOTE_WHAT_RUNS = """
import os, sys

def note(event, arguments):
    if event == "exec" and "/" in (file := arguments[0].co_filename):
        with open(f"{os.path.dirname(__file__)}/{os.getpid()}.ran", "a") as ran:
            print(file, file=ran)

sys.addaudithook(note)
"""


def test_every_process_of_an_old_node_runs_the_code_of_the_commit(
    release1, start, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(NOTE_WHAT_RUNS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    node = start(release=release1)
    node.wait_until_replaced("broker", node.kill_actor("broker"))

    (package,) = release1.bin.parent.glob("lib/*/site-packages/tidelog")
    modules = set()
    for pid in (node.process.pid, *map(node.pid, ROLES)):
        ran = (tmp_path / f"{pid}.ran").read_text().splitlines()
        assert f"{package}/actors/process.py" in ran
        assert not [file for file in ran if file.startswith(f"{ROOT}/actors/")]
        modules |= {file.removeprefix(f"{package}/") for file in ran if str(package) in file}
    assert {"actors/broker/core.py", "actors/link/core.py", "actors/writer.py"} <= modules
    for module in modules:
        committed = subprocess.check_output(["git", "show", f"{COMMIT}:{module}"], cwd=ROOT)
        assert (package / module).read_bytes() == committed


# Its directory


def write_history(dir):
    with connect(dir) as bus:
        orders = [
            bus.publish("orders", n, id=f"o-{n}", type="order.placed", subject="ab"[n % 2])
            for n in range(6)
        ]
        for _ in range(20):
            bus.publish_many("images", [Event(bytes(4000), extensions={"k": 1}), Event()])
        generated = bus.publish("orders", 6)
        bus.subscribe("orders", type="order.*", consumer="billing").commit(orders[3].cursor)
        return [receipt.cursor for receipt in orders], generated.id


def everything_shown(release, node):
    def output(*command):
        return release.tidelog(*command, "--dir", node.dir).stdout

    def listing(name, *fields):
        rows = json.loads(output(name, "list", "--json"))
        return [[row[field] for field in fields] for row in rows]

    status = json.loads(output("status", "--json"))
    return {
        "events": json_lines(output("read", "*")),
        "head": status["head"],
        "channels": {channel["name"]: channel["events"] for channel in status["channels"]},
        "holes": [[h["channel"], h["origin"], h["first"], h["last"]] for h in status["holes"]],
        "consumers": listing("consumer", "name", "channel", "types", "cursor", "lag"),
        "catalog": listing("catalog", "type", "owner", "version", "status", "consumers"),
        "peers": [peer["name"] for peer in status["peers"]],
    }


@pytest.mark.sampled
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_directory_that_release_1_wrote_opens_whole(release1, start, ending):
    node = start("hub", release=release1, listen=True, segment_size="64KiB")
    here = "--dir", node.dir
    expired = node.fill("trimmed", 2)[0].cursor
    release1.tidelog("trim", "--before", "0s", *here)
    forgetful, archive = start("forgetful", release=release1), start("archive", listen=True)
    link(forgetful, archive, channel="readings")
    forgetful.fill("readings", 3)
    forgetful.bus.sync()
    release1.tidelog("trim", "--before", "0s", "--dir", forgetful.dir)
    link(forgetful, node, channel="readings")
    forgetful.bus.publish("readings", 3)
    forgetful.bus.sync("hub")
    forgetful.stop()
    node.restart()
    release1.tidelog("catalog", "add", "order.placed", "--owner", "shop", "--version", "2", *here)
    cursors, generated = release1.call(write_history, node.dir)
    before = everything_shown(release1, node)
    assert all(before.values()) and len(node.segments()) > 1

    getattr(node, ending)()
    tidelog("verify", *here)
    node.release = OURS
    bus = node.start().bus

    assert everything_shown(OURS, node) == before
    assert node.data("orders", after=cursors[1], subject="a") == [2, 4]
    with pytest.raises(CursorExpiredError):
        node.data("trimmed", after=expired)
    billing = bus.subscribe("orders", type="order.*", consumer="billing")
    assert [event.data for event in billing.poll().events] == [4, 5]
    again = bus.publish_many("orders", [Event(id="o-2"), Event(id=generated)])
    assert [(r.duplicate, r.cursor) for r in again] == [(True, cursors[2]), (True, before["head"])]
    with pytest.raises(ConflictError):
        bus.publish("orders", 7, subject="a", expect=cursors[2])
    bus.publish("orders", 7, type="order.placed", subject="a", expect=cursors[4])
    (event,) = billing.poll().events
    assert (event.data, event.extensions["owner"]) == (7, "shop")

    link(node, archive, channel="readings")
    bus.sync("archive")
    assert (node.restart().data("readings"), bus.status()["holes"]) == ([3, 0, 1, 2], [])


# Its nodes


def publish_a_mixture(node):
    """It takes more than one page."""
    node.fill(f"bulk.{node.name}", 12_000, subject="p" * 100)
    whole = Event(b"\0", f"{node.name}-1", "app", "t", "s", extensions={"k": 1})
    node.bus.publish_many("c", [whole, Event({"from": node.name})])
    node.bus.publish("c", bytes(900_000))


def by_origin(node):
    """All but the cursors, which are each node's own."""
    events = list(node.bus.read("*"))
    for event in events:
        event.cursor = None
    return sorted(events, key=lambda event: (event.origin, event.channel))


def assert_live_events_pass(one, other):
    for source, target in ((one, other), (other, one)):
        subscription = target.bus.subscribe("live")
        receipt = source.bus.publish("live", source.name)
        assert [event.id for event in subscription.poll(timeout=20).events] == [receipt.id]


def assert_nothing_went_wrong(*nodes):
    for node in nodes:
        status = node.bus.status()
        assert status["healthy"] and not status["holes"]
        assert not any(actor["restarts"] for actor in status["actors"].values())
        assert all(peer["connected"] and not peer["problem"] for peer in status["peers"])
        kinds = {r["kind"] for r in json_lines(tidelog("audit", "--dir", node.dir).stdout)}
        assert not kinds & {"message_refused", "page_refused"}


@pytest.mark.parametrize("dialler", ["old", "new"])
def test_old_and_new_nodes_sync_both_ways(release1, start, dialler):
    old, new = start("old", release=release1, listen=True), start("new", listen=True)
    for node in (old, new):
        publish_a_mixture(node)
    link(*((old, new) if dialler == "old" else (new, old)))

    assert (old.bus.sync()["level"], new.bus.sync()["level"]) == (["new"], ["old"])

    events = by_origin(new)
    assert len(events) == 2 * 12_003 and by_origin(old) == events
    assert_live_events_pass(old, new)
    assert_nothing_went_wrong(old, new)


def test_old_node_relays_between_two_new(release1, start):
    a, relay, b = start("a"), start("relay", release=release1, listen=True), start("b", listen=True)
    for node in (a, b):
        publish_a_mixture(node)
    link(a, relay)
    link(relay, b)

    for _ in ("to the relay", "and on"):
        relay.bus.sync()

    events = by_origin(a)
    assert len(events) == 2 * 12_003 and by_origin(b) == events
    assert_live_events_pass(a, b)
    assert_nothing_went_wrong(a, relay, b)


def test_upgraded_node_goes_on_with_its_old_peer_and_takes_nothing_twice(release1, start):
    hub, edge = start("hub", release=release1, listen=True), start("edge", release=release1)
    link(edge, hub)
    edge.bus.publish("c", "before")
    edge.bus.sync()
    hub.upgrade().bus.publish("c", "after")
    hub.bus.sync()
    assert hub.data() == edge.data() == ["before", "after"]
    assert hub.peer("edge")["events_received"] == 0


# Its programs


@pytest.mark.soak
def test_python_programs_of_its_manual_run_on_our_release(release1, tmp_path):
    (program,) = blocks(SOURCE / "README.md", "python")
    assert subprocess.check_output(OURS.python(program), cwd=tmp_path).endswith(b"{'total': 12}\n")
    shutil.rmtree(tmp_path / "data")
    programs = [code for page in SOURCE.glob("docs/*.md") for code in blocks(page, "python")]
    assert len(programs) == 5
    for program in programs:
        subprocess.run(OURS.python(program), cwd=tmp_path, check=True)


def test_commands_of_its_readme_run_on_our_release(release1, tmp_path):
    (script,) = [b for b in blocks(SOURCE / "README.md", "sh") if b.startswith("tidelog start")]
    try:
        output = subprocess.check_output(
            ["sh", "-ec", script], cwd=tmp_path, env=OURS.environment()
        )
    finally:
        tidelog("stop", cwd=tmp_path)
    receipt, event = json_lines(output)
    assert (event["id"], event["subject"], event["data"]) == (receipt["id"], "alice", {"total": 12})


# Features


@pytest.mark.parametrize("is_old", [True, False], ids=["old", "new"])
def test_node_offers_its_features_to_clients_and_peers(release1, start, is_old):
    node = start(release=release1 if is_old else OURS, listen=True)
    keys, offered = KeyPair.generate(), () if is_old else FEATURES
    assert ask(node, Hello("9.0"), Welcome).features == offered

    node.process.add_peer("later", format_key(keys.public))
    node.bus.status()  # The peer link reads its roster again before it answers this.
    with closing(Connection(Remote(node.address, parse_key(node.key), keys)).dial()) as peer:
        peer.send(encode(0, Greet("9.0", 1, ("*",), ("*",), (*FEATURES, "unheard of"))))
        assert wait_for(peer.receive).body.features == offered
        wait_for(lambda: node.peer("later")["connected"])


def ask(node, request, kind, conversation=None):
    conversation = conversation or Conversation(10.0, time.monotonic)
    with closing(Driver(find_target(node.dir, None))) as driver:
        return driver.run(conversation.request(request, kind))


def test_request_that_needs_a_feature_is_unsupported_until_the_node_is_upgraded(release1, start):
    class Needy(GetStatus):
        """Release 1 would answer this if it were sent, so a refusal can only be the client's."""

        feature = FEATURES[0]

    node, conversation = start(release=release1), Conversation(10.0, time.monotonic)
    with pytest.raises(UnsupportedError, match=f"lacks {Needy.feature}"):
        ask(node, Needy(), Status, conversation)
    assert ask(node.upgrade(), Needy(), Status, conversation).part.name == "a"
