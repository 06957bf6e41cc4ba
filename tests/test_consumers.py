"""Named consumers, conditional publishes and the catalog."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import TIDELOG, only_error, tidelog, wait_for
from support.nodes import link
from tidelog.client import (
    ConflictError,
    CursorExpiredError,
    Event,
    InvalidCursorError,
    InvalidEventError,
    LifecycleViolationError,
    UnregisteredEventTypeError,
)


def next_data(node, name, channel="c", **selection):
    with node.bus.subscribe(channel, consumer=name, **selection) as subscription:
        return [event.data for event in subscription.poll(timeout=0).events]


def test_position_outlives_restarts_and_retention(start):
    node = start(segment_size="2KiB", retention_size="8KiB")
    node.fill("c", 5)
    with node.bus.subscribe("c", consumer="billing") as billing:
        early, late = billing.poll(2), billing.poll(3)
        billing.commit(late.cursor)
        billing.commit(early.cursor)
    committed_in = node.segment_numbers()[-1]
    node.fill("busy", 10_000, size=100)
    node.bus.publish("c", "new")
    assert committed_in not in node.segment_numbers()
    assert next_data(node.restart(), "billing") == next_data(node, "billing") == ["new"]


def test_consumer_that_retention_overtook_is_told_and_can_be_reset(start):
    node = start(segment_size="2KiB", retention_size="8KiB")
    next_data(node, "slow")
    node.fill("c", 10_000, size=100)
    node.restart(retention_size=None)
    with pytest.raises(CursorExpiredError):
        next_data(node, "slow")
    assert [(c["lag"], c["problem"]) for c in node.bus.consumers()] == [(None, "cursor_expired")]
    tidelog("consumer", "reset", "slow", "--after", "0", "--dir", node.dir)
    assert next_data(node, "slow") == node.data()[:100]


def test_name_with_another_filter_is_a_conflict(shared, channel):
    next_data(shared, channel, type=["a", "b"])
    next_data(shared, channel, type=["b", "a"])
    for other in ({"type": "a"}, {"type": ["a", "b"], "subject": "s"}, {"channel": "*"}):
        with pytest.raises(ConflictError):
            next_data(shared, channel, **other)


def test_read_commits_what_it_printed_and_list_shows_the_lag(start):
    node = start()
    receipts = node.fill("c", 5, type="t")
    node.fill("c", 3, type="other")
    here = "--dir", node.dir
    read = "read", "c", "--type", "t", "--consumer", "x", "--data", *here
    assert tidelog(*read, "--limit", 2).stdout == "0\n1\n"
    (listed,) = json.loads(tidelog("consumer", "list", "--json", *here).stdout)
    assert (listed["name"], listed["lag"], listed["cursor"]) == ("x", 3, receipts[1].cursor)
    assert tidelog("consumer", "list", *here).stdout.splitlines()[2].split()[:5] == [*"xct-3"]

    with open("/dev/full", "w") as full:
        assert subprocess.run([TIDELOG, *read], stdout=full, stderr=subprocess.DEVNULL).returncode
    assert (tidelog(*read).stdout, tidelog(*read).stdout) == ("2\n3\n4\n", "")

    tidelog("consumer", "reset", "x", "--after", receipts[3].cursor, *here)
    assert tidelog(*read).stdout == "4\n"
    tidelog("consumer", "remove", "x", *here)
    assert "no consumer named x" in only_error(tidelog("consumer", "remove", "x", *here, status=1))


def test_read_since_last_and_timeout(start):
    node = start(faults=True, segment_size="1KiB", cache_size=0)
    node.faults.set("clock", -7200)
    node.fill("c", 600, size=100)
    node.faults.clear()
    node.bus.publish_many("c", [Event(name, subject=name[0]) for name in ("a1", "b1", "a2")])

    def read(*flags):
        return tidelog("read", "c", "--data", *flags, "--dir", node.dir).stdout.split()

    assert read("--since", "1h") == read("--last", 3) == ['"a1"', '"b1"', '"a2"']
    assert len(read("--since", "2001-01-01")) == len(read("--last", 10**6)) == 603
    assert read("--last", 205)[0] == "398"
    assert read("--last", 1, "--subject", "b", "--follow", "--timeout", "200ms") == ['"b1"']
    assert read("--last", 0) == read("--since", "2999-01-01T00:00:00Z") == []
    assert "since" in only_error(tidelog("read", "c", "--since", "x", "--dir", node.dir, status=1))


def test_of_eight_racing_expect_publishes_one_wins(shared, channel):
    def attempt(expect):
        try:
            return shared.bus.publish(channel, subject="s", expect=expect).cursor
        except ConflictError:
            return None

    last = "0"
    with ThreadPoolExecutor(8) as pool:
        for _ in range(30):
            (last,) = filter(None, pool.map(attempt, [last] * 8))
    assert len(shared.data(channel)) == 30


def test_expect_is_by_channel_and_subject_and_is_judged_after_dedup(start):
    node = start(segment_size="1KiB")
    first = node.bus.publish("c", 1, id="1", subject="alice", expect="0")
    node.fill("c", 1000, size=100, subject="bob")
    node.bus.publish("d", 1, subject="alice", expect="0")
    node.restart()
    assert node.bus.publish("c", 1, id="1", subject="alice", expect="0").duplicate
    with pytest.raises(ConflictError, match=first.cursor):
        node.bus.publish("c", 2, subject="alice", expect="0")
    node.bus.publish_many("c", [Event(n, subject="alice") for n in (2, 3)], expect=first.cursor)
    stale = "publish", "c", "4", "--subject", "alice", "--expect", first.cursor, "--dir", node.dir
    assert only_error(tidelog(*stale, status=1)).startswith("conflict: ")
    with pytest.raises(InvalidCursorError):
        node.bus.publish("c", expect="last")
    with pytest.raises(InvalidEventError):
        node.bus.publish_many("c", [Event(subject="a"), Event(subject="b")], expect="0")
    assert node.data("c", subject="alice") == [1, 2, 3]


@pytest.mark.soak
def test_given_id_is_a_duplicate_after_a_restart_and_two_million_generated_ones(start):
    node = start(write_timeout="30s")
    original = node.bus.publish("c", id="mine")
    batch = [Event(0)] * 50_000
    for _ in range(40):
        node.bus.publish_many("c", batch)
    for _ in ("before the restart", "after"):
        again = node.bus.publish("c", id="mine")
        assert (again.duplicate, again.cursor) == (True, original.cursor)
        node.restart()


def test_catalog_stamps_active_types_and_refuses_the_rest(start, tmp_path):
    def catalog(*arguments):
        return tidelog("catalog", *arguments, "--dir", tmp_path / "a").stdout

    catalog("add", "order.placed", "--owner", "shop", "--version", "2")
    node = start()
    node.bus.publish("earlier", id="1", type="order.old")
    for status in ("draft", "deprecated"):
        catalog("add", "order.old", "--owner", "shop", "--version", "1", "--status", status)
        with pytest.raises(LifecycleViolationError):
            node.bus.publish_many("c", [Event(type="order.placed"), Event(type="order.old")])
        assert node.bus.publish("earlier", id="1", type="order.old").duplicate
    node.bus.publish_many("c", [Event(type="order.placed", extensions={"k": 1}), Event(type="x")])
    stamped = {"k": 1, "owner": "shop", "version": "2"}
    assert [event.extensions for event in node.bus.read("c")] == [stamped, {}]

    node.restart(catalog="strict")
    for unknown in (
        lambda: node.bus.publish("c", type="x"),
        lambda: node.bus.subscribe("c", type=["order.placed", "x"]),
        lambda: node.bus.subscribe("c", type="refund.*"),
    ):
        with pytest.raises(UnregisteredEventTypeError):
            unknown()
    next_data(node, "billing", type="*.placed")
    next_data(node, "archive")
    listed = {row["type"]: row["consumers"] for row in json.loads(catalog("list", "--json"))}
    assert listed == {"order.old": ["archive"], "order.placed": ["archive", "billing"]}
    catalog("remove", "order.old")
    node.stop()
    assert "billing" in catalog("list") and "order.old" not in catalog("list")


def test_peers_events_are_not_held_to_the_catalog_and_positions_stay_local(start):
    strict, other = start("strict", catalog="strict"), start("other", listen=True)
    link(strict, other)
    other.bus.publish("c", 1, type="unlisted")
    next_data(other, "theirs")
    wait_for(lambda: strict.data() == [1])
    assert strict.bus.consumers() == []
