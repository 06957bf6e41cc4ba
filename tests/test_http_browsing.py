"""The stretches of the journal that the console pages through."""

import pytest

from support import tidelog, wait_for
from support.services import serving
from tidelog.client import Event


@pytest.fixture(scope="module")
def web(shared):
    with serving(shared) as service:
        yield service


def walk(web, query, is_forwards):
    """The subjects of all matches, oldest first, as the console would reach them."""
    subjects, place = [], "&after=0" if is_forwards else ""
    while True:
        status, stretch = web.get(f"/console-events.json?{query}{place}")
        assert status == 200 and len(stretch["events"]) <= 50
        found = [event["subject"] for event in stretch["events"]]
        subjects = subjects + found if is_forwards else found + subjects
        if stretch["more"] is False:
            return subjects
        place = f"&after={stretch['until']}" if is_forwards else f"&until={stretch['after']}"


def assert_walks_match_a_read(web, node, channel):
    subjects = [event.subject for event in node.bus.read(channel)]
    assert walk(web, f"channel={channel}", True) == subjects
    assert walk(web, f"channel={channel}", False) == subjects
    return subjects


def numbered(numbers, data=None):
    return [Event(data, subject=str(number)) for number in numbers]


def test_stretches_join_across_sparse_matches_and_large_batches(shared, web, channel):
    first = 0
    for matches, others in [(1, 5000), (700, 0), (3, 20_000), (50, 1), (1, 300)]:
        shared.bus.publish_many(channel, numbered(range(first, first := first + matches)))
        shared.fill("others", others)
    assert len(assert_walks_match_a_read(web, shared, channel)) == 755


def test_large_events_are_all_reached_and_only_their_beginnings_are_sent(shared, web, channel):
    for event in numbered(range(20), "é" * 400_000):
        shared.bus.publish_many(channel, [event])
    assert len(assert_walks_match_a_read(web, shared, channel)) == 20
    _, stretch = web.get(f"/console-events.json?channel={channel}&rows=1")
    assert [event["data"] for event in stretch["events"]] == ['"' + "é" * 120 + "…"]


def test_paging_passes_over_what_policies_and_retention_have_removed(start):
    node = start()
    node.set_channel("short", size="3kB")
    gone = node.bus.publish("short", subject="gone")
    for first in range(0, 300, 10):
        for channel in ("short", "long"):
            node.bus.publish_many(channel, numbered(range(first, first + 10)))
    wait_for(lambda: node.channel("short")["bytes"] <= 3000)
    with serving(node) as web:
        assert 300 < len(assert_walks_match_a_read(web, node, "*")) < 600
        status, error = web.get(f"/console-event.json?cursor={gone.cursor}")
        assert (status, error["code"]) == (400, "invalid_cursor")

        tidelog("trim", "--before", "0s", "--dir", node.dir)
        node.bus.publish("long", subject="new")
        assert assert_walks_match_a_read(web, node, "*") == ["new"]
        _, stretch = web.get("/console-events.json?until=5")
        assert (stretch["events"], stretch["more"]) == ([], False)
