"""P8: a remote client has only the rights that it was given."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support import only_error, tidelog, wait_for
from tidelog.client import Event, ForbiddenError, InvalidConfigError, connect


@pytest.fixture
def remote(start, tmp_path):
    node, home = start(listen=True), tmp_path / "client"
    key = tidelog("key", "--dir", home).stdout.strip()
    url = f"tidelog://{node.address}/{node.key}"

    def grant(**rights):
        node.process.add_client("app", key, **rights)
        node.bus.status()  # The peer link reads its roster again before it answers this.

    with connect(url, dir=home) as bus:
        flags = "--url", url, "--dir", home
        yield SimpleNamespace(node=node, key=key, bus=bus, grant=grant, flags=flags)


def test_commands_reach_a_node_once_the_key_is_listed(remote):
    refused = only_error(tidelog("publish", "c", "1", *remote.flags, status=1))
    assert refused.startswith("forbidden") and f"client add NAME --key {remote.key}" in refused
    here = "--dir", remote.node.dir
    tidelog("client", "add", "app", "--key", remote.key, "--read", "c", "--write", "c", *here)
    assert remote.key in tidelog("client", "list", *here).stdout
    tidelog("publish", "c", "1", *remote.flags)
    assert tidelog("read", "c", "--data", *remote.flags).stdout == "1\n"
    assert json.loads(tidelog("status", "--json", *remote.flags).stdout)["name"] == "a"
    assert "is healthy" in tidelog("status", *remote.flags).stdout
    tidelog("client", "remove", "app", *here)
    tidelog("read", "c", *remote.flags, status=1)


def test_client_has_no_rights_by_default(remote):
    remote.grant()
    remote.node.bus.publish("c", 1)
    for attempt in (
        lambda: remote.bus.publish("c", 2),
        lambda: remote.bus.subscribe("c"),
        lambda: list(remote.bus.read("*")),
        remote.bus.sync,
    ):
        with pytest.raises(ForbiddenError):
            attempt()
    assert remote.bus.status()["channels"] == []


def test_pattern_reads_no_further_than_the_grants_live_or_replayed(remote):
    remote.grant(read=["open.*", "news"], subject="alice")
    live = remote.bus.subscribe("*")
    for channel in ("open.a", "opened", "secret", "news"):
        subjects = "alice", "bob", None
        remote.node.bus.publish_many(channel, [Event([channel, s], subject=s) for s in subjects])
    allowed = [["open.a", "alice"], ["news", "alice"]]
    assert [event.data for event in live.poll().events] == allowed
    remote.node.restart()
    assert [event.data for event in remote.bus.read("*")] == allowed
    assert [event.data for event in remote.bus.read("open*", last=9)] == allowed[:1]
    for selection in ({"channel": "secret"}, {"channel": "news", "subject": "bob"}):
        with pytest.raises(ForbiddenError):
            list(remote.bus.read(**selection))


def test_client_writes_only_its_channels_and_subject(remote):
    remote.grant(write="in.*", subject="alice")
    remote.bus.publish("in.a", bytes(500_000), subject="alice")
    for channel, subjects in (("out", ["alice"]), ("in.a", ["alice", "bob"]), ("in.a", [None])):
        with pytest.raises(ForbiddenError):
            remote.bus.publish_many(channel, [Event(subject=subject) for subject in subjects])
    assert remote.node.data() == [bytes(500_000)]


def test_status_shows_nothing_beyond_the_grants(remote):
    remote.grant(read="open")
    remote.node.process.add_peer("hidden-peer", remote.key)
    for channel in ("open", "hidden"):
        remote.node.bus.publish(channel, 1)
    status = remote.bus.status()
    assert status["channels"] == [{"name": "open", "events": 1}]
    assert "hidden" not in str(status) and (status["pid"], status["actors"]) == (None, {})


def test_clients_consumers_are_its_own(remote):
    remote.grant(read="c")
    remote.node.fill("c", 3)
    remote.node.bus.subscribe("c", consumer="x")
    with remote.bus.subscribe("c", consumer="x") as subscription:
        subscription.commit(subscription.poll().cursor)
    assert [(c["name"], c["lag"]) for c in remote.node.bus.consumers()] == [("app/x", 0), ("x", 3)]
    with pytest.raises(ForbiddenError):
        remote.bus.consumers()


def test_removal_reaches_a_poll_that_is_already_waiting(remote):
    remote.grant(read="c")
    subscription = remote.bus.subscribe("c")
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(subscription.poll, timeout=60)
        wait_for(poll.running)
        remote.grant(read="other")
        remote.node.bus.publish("c", "too late")
        with pytest.raises(ForbiddenError):
            poll.result()


@pytest.mark.parametrize("role", ["peer-link", "broker"])
def test_remote_publish_is_stored_once_when_an_actor_dies_under_it(start, tmp_path, role):
    node = start(listen=True, faults=True, write_timeout="60s")
    node.process.add_client(
        "app", tidelog("key", "--dir", tmp_path / "k").stdout.strip(), write="c"
    )
    url = f"tidelog://{node.address}/{node.key}"
    node.faults.set("after-sync.seg")
    with ThreadPoolExecutor(1) as pool, connect(url, 60, dir=tmp_path / "k") as bus:
        publish = pool.submit(bus.publish, "c", 1)
        node.faults.wait_until_reached("after-sync.seg")
        node.kill_actor(role)
        node.faults.clear()
        assert [publish.result().id] == node.ids()


@pytest.mark.parametrize("url", ["tidelog://host", "tidelog://host:1/short", "http://host:1/"])
def test_malformed_url_is_refused(tmp_path, url):
    tidelog("key", "--dir", tmp_path)
    with pytest.raises(InvalidConfigError, match=r"^url"):
        connect(url, dir=tmp_path)


def test_node_object_removes_a_client_and_a_peer(remote, start):
    node = remote.node
    node.process.add_peer("b", start("b").key)
    remote.grant(write="c")
    remote.bus.publish("c", 1)
    node.process.remove_client("app")
    assert [peer["name"] for peer in node.bus.status()["peers"]] == ["b"]
    with pytest.raises(ForbiddenError):
        remote.bus.publish("c", 2)
    node.process.remove_peer("b")
    assert node.bus.status()["peers"] == []


def test_latest_is_within_the_grants(remote):
    remote.grant(read=["open"], subject="alice")
    for channel in ("open", "secret"):
        events = [Event(n, subject=name) for n, name in enumerate(["alice", "alice", "bob"])]
        remote.node.bus.publish_many(channel, events)
    assert {name: event.data for name, event in remote.bus.latest("open").items()} == {"alice": 1}
    assert tidelog("read", "*", "--latest", "--data", *remote.flags).stdout == "1\n"
    for channel, subject in (("secret", None), ("open", "bob")):
        with pytest.raises(ForbiddenError):
            remote.bus.latest(channel, subject=subject)
