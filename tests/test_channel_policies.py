"""`tidelog channel`, the flags of a link, and what a change of priority does to order."""

import json

import pytest

from support import noise, only_error, tidelog, wait_for
from support.nodes import link
from tidelog.client import InvalidConfigError
from tidelog.transport.directory.keys import KeyPair, format_key

KEY = format_key(KeyPair.generate().public)


def priorities(dir):
    rows = json.loads(tidelog("channel", "list", "--json", "--dir", dir).stdout)
    return {row["name"]: row["policy"]["priority"] for row in rows}


def test_most_literal_pattern_sets_the_priority_and_none_or_unset_clears_it(start):
    node = start()
    here = "--dir", node.dir
    for channel in ("alarms.fire", "alarms.test", "logs", "other"):
        node.fill(channel, 2)
    for pattern, priority in (("alarms.*", "high"), ("alarms.test", "low"), ("l*", "low")):
        tidelog("channel", "set", pattern, "--priority", priority, *here)
    expected = {"alarms.fire": "high", "alarms.test": "low", "logs": "low", "other": "normal"}
    assert priorities(node.dir) == expected

    node.process.set_channel("*s", priority="high")  # A tie with `l*`.
    node.process.unset_channel("alarms.test")
    assert priorities(node.dir) == expected | {"alarms.test": "high", "logs": "high"}

    tidelog("channel", "set", "*s", "--priority", "none", *here)
    tidelog("channel", "unset", "alarms.*", *here)
    running = tidelog("channel", "list", *here).stdout
    node.stop()
    assert running == tidelog("channel", "list", *here).stdout
    rows = [line.split() for line in running.splitlines()]
    policies = {row[0]: row[4] for row in rows[2:6]}
    assert (policies["logs"], policies["alarms.fire"]) == ("priority=low", "-")
    assert rows[-1] == ["l*", "priority=low"] and ["*s", "priority=high"] not in rows


def test_each_field_is_from_the_most_literal_pattern_a_tie_keeps_more_and_names_add_up(start):
    node = start()
    node.fill("a.b", 1)
    for arguments in (
        "* --age 1s --size 1GB --until-peer one",
        "a.* --age 1h --latest --until-peer two --until-consumer c",
        "*.b --age 2h --size 5MB",
        "a.* --size 7MB --until-consumer none",
    ):
        tidelog("channel", "set", *arguments.split(), "--dir", node.dir)
    policy = {"priority": "normal", "age": 7200, "size": 7_000_000, "latest": True}
    policy |= {"until_peer": ["one", "two"], "until_consumer": []}
    assert node.channel("a.b")["policy"] == policy
    tidelog("channel", "set", "a.*", "--no-latest", "--size", "none", "--dir", node.dir)
    assert node.channel("a.b")["policy"] == policy | {"latest": False, "size": 5_000_000}


def test_policy_that_waits_for_nobody_known_is_set_with_a_warning(start):
    node = start()
    node.process.add_peer("hub", KEY, send=["alarms"])
    node.bus.subscribe("orders", consumer="billing").close()
    for arguments, warning in (
        ("alarms --until-peer hub", None),
        ("orders --until-consumer billing", None),
        ("a --until-peer hbu", "no peer named hbu is listed"),
        ("b --until-peer hub", "peer hub is not sent b"),
        ("c --until-peer *", "no listed peer is sent c"),
        ("d --until-consumer biling", "no consumer named biling"),
        ("e --until-consumer billing", "billing reads only orders"),
    ):
        said = tidelog("channel", "set", *arguments.split(), "--dir", node.dir).stderr
        assert warning in said if warning else "warning" not in said


def test_policy_can_be_set_before_a_node_has_ever_run(tmp_path):
    tidelog("channel", "set", "a.b", "--priority", "high", "--dir", tmp_path / "new")
    assert priorities(tmp_path / "new") == {}
    assert "a.b" in tidelog("channel", "list", "--dir", tmp_path / "new").stdout


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        ("channel set c", 1, "say what to set"),
        ("channel set c --priority urgent", 2, "'urgent' is not one of"),
        ("channel set _c --priority low", 1, "a pattern is"),
        ("channel set c --age soon", 1, "its age cannot be read"),
        ("channel set c --age 0s", 1, "To have no limit, give none"),
        ("channel set c --size -1", 1, "its size cannot be read"),
        ("channel set c --until-peer a/b", 1, "its until_peer has 'a/b'"),
        ("channel set c --until-peer hub --until-peer none", 1, "either none, or names"),
        ("channel unset c", 1, "no policy is set for c"),
        (f"peer add p --key {KEY} --ping soon", 1, "not a duration"),
        (f"peer add p --key {KEY} --linger 2d", 1, "linger is from 0s to 1d"),
        (f"peer add p --key {KEY} --budget {'9' * 400}MB/1d", 1, "not a budget"),
        (f"peer add p --key {KEY} --budget 50MB", 1, "not a budget such as 50MB/30d"),
        ("publish c 1 --copies 0", 2, "--copies"),
    ],
    ids=lambda value: str(value).replace(KEY, "KEY"),
)
def test_bad_command_says_why_and_changes_nothing(shared, command, status, complaint):
    before = (settings := shared.dir / "tidelog.toml").read_text()
    assert complaint in only_error(tidelog(*command.split(), "--dir", shared.dir, status=status))
    assert settings.read_text() == before


@pytest.mark.parametrize(
    "flags",
    [
        *({"ping": bad} for bad in (0, "0s", "50ms", "2d", -1, float("nan"), True, "", [1])),
        *({"linger": bad} for bad in ("-1s", "1x", float("inf"), 10**400, "9" * 400)),
        *({"budget": bad} for bad in ("", "/", "1MB/", "/1s", "1MB/0s", "999B/s", "1MB/2y")),
        *({"budget": bad} for bad in ("1MB/367d", "1MB/s/s", "9" * 99 + "/s", "1MB/" + "9" * 400)),
        *({"budget": bad} for bad in (5, [5], None, [f"{n}MB/s" for n in range(1, 10)])),
    ],
    ids=lambda flags: f"{flags!s:.30}",
)
def test_bad_flag_of_a_link_is_refused(shared, flags):
    with pytest.raises(InvalidConfigError, match=r"peer p|budget"):
        shared.process.add_peer("p", KEY, **flags)
    assert shared.bus.status()["peers"] == []


@pytest.mark.parametrize(
    ("pattern", "priority"), [("c", "HIGH"), ("c", 1), ("c", ["high"]), ("", "low"), (5, "low")]
)
def test_bad_policy_is_refused(shared, pattern, priority):
    with pytest.raises(InvalidConfigError, match="channel"):
        shared.process.set_channel(pattern, priority=priority)


def test_bad_edits_by_hand_are_problems_and_leave_the_link_as_it_was(start):
    edge, hub = start("edge"), start("hub", listen=True)
    link(edge, hub)
    edge.bus.sync()
    good = (settings := edge.dir / "tidelog.toml").read_text()
    for addition, complaint in (
        ('[channels.a.b]\npriority = "high"', 'as in [channels."a.b"]'),
        ('[channels.a]\npriorty = "high"', "priorty"),
        ("[channels.a]\npriority = 1", "must be high, normal or low"),
        ('[channels]\na = "high"', "must be tables"),
        (f'[peers.p]\nkey = "{KEY}"\nbudget = "1MB"', "budget"),
    ):
        settings.write_text(f"{good}\n{addition}\n")
        assert complaint in " ".join(edge.bus.status()["problems"])
        edge.bus.publish("c", complaint, copies=2)
    assert not edge.bus.status()["actors"]["peer-link"]["restarts"]


def test_peer_list_shows_the_flags_and_a_budget_that_pings_would_eat_is_warned_of(tmp_path):
    add = "peer", "add", "hub", "--key", KEY, "--budget", "50MB/30d", "--dir", tmp_path
    assert "warning: pings alone would take" in tidelog(*add).stderr
    assert (
        "warning" not in tidelog(*add, "--ping", "5m", "--linger", "1m", "--budget", "2kB/s").stderr
    )
    listed = tidelog("peer", "list", "--dir", tmp_path).stdout
    assert "ping=5m linger=1m budget=50MB/30d budget=2kB/s" in listed


@pytest.mark.soak
def test_channel_keeps_its_order_while_either_side_changes_its_priority(start, relay):
    edge, hub = start("edge"), start("hub", listen=True)
    sent = []

    def publish(count):
        for _ in range(count):
            sent.append(edge.bus.publish("c", noise(2000, len(sent))).id)
            edge.bus.publish("other", noise(2000, -len(sent)))

    publish(150)
    line = relay(hub, rate=150_000, delay_s=0.01)
    link(edge, hub, line.address)
    wait_for(lambda: hub.count("c"))
    for node, priority in ((edge, "high"), (edge, "low"), (hub, "high"), (hub, "none")):
        node.process.set_channel("c", priority=priority)
        node.bus.status()  # The peer link reads its roster again before it answers this.
        arrived = hub.count("c")
        publish(20)
        wait_for(lambda arrived=arrived: hub.count("c") >= arrived + 20)
    line.rate = float("inf")
    edge.bus.sync()
    assert hub.ids("c") == sent and hub.ids("other") == edge.ids("other")
    assert line.connections >= 3


def test_raised_priority_frees_what_a_budget_holds_and_a_low_one_on_the_other_side_yields(start):
    edge, hub = start("edge"), start("hub", listen=True)
    hub.process.set_channel("c", priority="low")
    sent = [edge.bus.publish("c", noise(1000, n)).id for n in range(50)]
    link(edge, hub, budget="20kB/1h")
    wait_for(lambda: edge.peer("hub")["held_by_budget"])
    edge.process.set_channel("c", priority="high")
    wait_for(lambda: hub.ids() == sent)
