"""The broker's decisions, as scripts of messages with all that comes out."""

import itertools
import tracemalloc

import pytest
from msgspec import msgpack

from support.broker_script import END, EPOCH, BrokerScript, at, entry, payload, publish
from tidelog.model.audit import AuditRecord
from tidelog.model.batch import Batch, Control, Holes
from tidelog.model.catalog import EventType
from tidelog.model.consumers import CONSUMERS, Consumer
from tidelog.model.event import Event
from tidelog.model.filter import Filter
from tidelog.model.grants import RemoteClient
from tidelog.model.id_digests import fingerprints, make_digest
from tidelog.model.paging import NO_ITEMS, Slice, decode_slices
from tidelog.model.payload import decode_payload
from tidelog.model.ranges import Inventory
from tidelog.model.state import JournalState
from tidelog.model.status import WaitStatus
from tidelog.model.steps import finish
from tidelog.transport.messages.catalog import SetType
from tidelog.transport.messages.client import (
    Done,
    Events,
    Failure,
    GetStatus,
    Located,
    Poll,
    Publish,
    Stored,
    Sync,
)
from tidelog.transport.messages.consumers import OpenConsumer, ResetConsumer
from tidelog.transport.messages.internal.broker import Cancel, Join
from tidelog.transport.messages.internal.link import Follow, PageTaken, Store
from tidelog.transport.messages.internal.reader import (
    FindLast,
    FindPublish,
    Found,
    IdDigests,
    LoadIds,
    Read,
)
from tidelog.transport.messages.internal.writer import (
    Append,
    Appended,
    Fence,
    Fenced,
    NextPage,
    OpenTerm,
    RemovedPage,
    TermOpened,
)

APP, WEB = (RemoteClient(key.lower(), key, ("*",), ("*",)) for key in ("APP", "WEB"))
ZERO = "1000000000000000-0000000000000000"
FIRST, SECOND = publish("first"), publish("second")


def group(number, *changes, term=1):
    return "writer", 0, Append(term, EPOCH + number, list(changes))


def poll(channel="c", after=ZERO, wait_s=10.0, **filter):
    return Poll(Filter(channel, **filter), after, 100, wait_s)


def page(seq, request):
    slices = msgpack.encode([Slice(request.channel, "a", seq, EPOCH, request.payload)])
    return Events(slices, str(at(seq + request.count - 1)), False)


def refusal(sends):
    ((_, _, failure),) = [send for send in sends if send[0] != "audit"]
    return f"{failure.code}: {failure.message}"


def state_of(*changes):
    state = JournalState()
    for change in changes:
        state.apply(change)
    return state


# The write path


def test_publish_is_answered_once_its_group_is_synced_and_the_next_group_waits_for_that():
    script = BrokerScript()
    assert script.hear("p", 1, FIRST) == [group(1, entry(1, FIRST))]
    assert script.hear("q", 1, SECOND) == []
    assert script.hear("writer", 0, Appended(1, EPOCH + 1, END)) == [
        ("p", 1, Stored(at(1), at(1))),
        group(2, entry(2, SECOND)),
    ]


def test_late_group_is_rejected_only_once_it_is_fenced_and_status_says_so_until_a_probe_is_quick():
    script, too_slow = BrokerScript(), "the journal could not be written within write_timeout (2s)"
    script.hear("p", 1, FIRST)
    assert script.tick(2.1) == [("fence", 0, Fence(EPOCH + 1)), ("writer", 0, OpenTerm(2, END))]
    assert script.hear("fence", 0, Fenced(EPOCH + 1, True)) == [
        (
            "p",
            1,
            Failure("journal_write_timeout", f"{too_slow}, so nothing was stored. Try again."),
        ),
        ("audit", 0, AuditRecord("journal_write_timeout", too_slow, {"writes": 1})),
    ]
    assert script.hear("writer", 0, TermOpened(2, END)) == script.tick(0.1) == []
    assert script.status().problems == [too_slow]
    assert (probe := script.tick(0.5)) == [group(2, Control("probe", "", None), term=2)]
    assert script.commit(probe) == [] and script.status().healthy


def test_second_try_joins_the_first_and_outlives_its_connection():
    script = BrokerScript()
    sends = script.hear("p", 1, FIRST)
    assert script.gone("p") == script.hear("again", 2, publish("first", retry=True)) == []
    stored = Stored(at(1), at(1))
    assert script.commit(sends) == [("p", 1, stored), ("again", 2, stored)]


@pytest.mark.parametrize("is_committed", [True, False])
@pytest.mark.parametrize(("client", "channel"), [(APP, "c"), (APP, "d"), (None, "d")])
def test_token_counts_only_for_its_own_key_and_channel(client, channel, is_committed):
    script = BrokerScript()
    theirs = script.hear("peer-link", 1, publish("first", channel=channel), client)
    if is_committed:
        script.commit(theirs)
        ours = script.hear("p", 1, FIRST)
    else:
        assert script.hear("p", 1, FIRST) == []
        ours = script.commit(theirs)[1:]
    assert ours == [group(2, entry(2, FIRST, first=2 if channel == "c" else 1))]


def test_retry_from_before_a_restart_is_sought_under_its_own_key():
    script = BrokerScript(state_of(entry(1, FIRST)))
    retry = publish("first", retry=True)
    assert script.hear("peer-link", 1, retry, APP) == [
        ("reader", 2, Read(0, END, FindPublish("c", "first", "APP", 0), "writes"))
    ]
    assert script.hear("reader", 2, Found(None)) == [group(1, entry(2, retry, publisher="APP"))]


def test_small_publish_overtakes_a_large_one_that_is_being_checked():
    script, large = BrokerScript(), publish("large", *[Event(["x" * 500, [[]] * 201])] * 2000)
    script.is_working = False
    assert script.hear("bulk", 1, large) == []
    assert (sends := script.hear("p", 1, FIRST)) == [group(1, entry(1, FIRST))]
    script.is_working = True
    assert script.commit(sends) == [("p", 1, Stored(at(1), at(1))), group(2, entry(2, large))]


def test_group_never_holds_two_of_the_largest_writes():
    script, large = BrokerScript(max_event_size=1 << 23), publish("large", Event(bytes(5 << 20)))
    batch = Batch("c", 7, "b", 1, 1, large.payload)
    sends = script.hear("p", 1, FIRST)
    assert script.hear("peer-link", 1, Store([batch])) == script.hear("q", 1, large) == []
    script.hear("r", 1, SECOND)
    sizes = []
    for _ in range(2):
        sends = script.commit(sends)
        (append,) = [body for to, _, body in sends if to == "writer"]
        sizes.append([len(change.batch.payload) >> 20 for change in append.changes])
    assert sizes == [[5, 0], [5]]


def test_one_key_fills_half_of_the_queue_and_large_writes_leave_room_for_small():
    script = BrokerScript(queue_size=1 << 20)
    script.hear("p", 1, FIRST)

    def admitted(client, size):
        request = publish(str(id := next(ids)), Event(bytes(size)))
        return script.hear("peer-link" if client else "q", id, request, client) == []

    ids = itertools.count()
    assert [admitted(APP, 200_000) for _ in range(3)] == [True, True, False]
    assert [admitted(None, 200_000) for _ in range(3)] == [True, True, False]
    assert [admitted(WEB, 60_000) for _ in range(5)] == [True] * 4 + [False]


# Timeouts name their cause


def with_one_id():
    given = publish("given", Event(id="x"))
    ((_, print),) = finish(fingerprints("c", "a", decode_payload(given.payload)))
    stored = entry(1, given)
    stored.id_digests = make_digest(print, 1)
    return BrokerScript(state_of(stored)), stored.id_digests


def test_publish_with_an_id_waits_for_the_ids_to_load_and_others_do_not():
    script, digests = with_one_id()
    assert script.opening == [("reader", 1, Read(0, END, LoadIds(1, 1), "writes"))]
    assert script.hear("p", 1, publish("again", Event(id="x"), since=at(1))) == []
    plain = publish("plain", since=at(1))
    assert script.hear("q", 1, plain) == [group(1, entry(2, plain))]
    assert script.hear("reader", 1, IdDigests(digests)) == []
    assert script.commit([group(1)]) == [
        ("q", 1, Stored(at(2), at(2))),
        ("p", 1, Stored(at(2), None, {0: at(1)})),
    ]


def test_ids_that_are_slow_to_load_are_named_and_the_disk_is_not_blamed():
    script, _ = with_one_id()
    script.hear("p", 1, publish("again", Event(id="x"), since=at(1)))
    cause = "the ids that it remembers to be loaded"
    assert script.tick(1.1) == []
    assert script.status().problems == [f"writes are waiting for {cause}"]
    assert script.status().waits == [WaitStatus("publish", cause, 1, 1.1)]
    assert script.tick(1.0) == [
        ("p", 1, Failure("node_unavailable", f"the node is waiting for {cause}. Try again."))
    ]
    assert script.status().problems == [
        "1 given id must still be loaded, and publishes that give ids wait for that"
    ]


def test_expectation_that_the_reader_does_not_answer_names_the_reader_and_is_withdrawn():
    script = BrokerScript()
    assert script.hear("p", 1, publish("t", expect="0")) == [
        ("reader", 2, Read(0, END, FindLast(Filter("c"), 1, 0), "writes"))
    ]
    assert script.tick(1.6) == [
        ("reader", 0, Cancel(2)),
        ("p", 1, Failure("node_unavailable", "the node is waiting for the reader. Try again.")),
    ]


def test_request_before_the_journal_is_open_waits_and_then_names_the_writer():
    script = BrokerScript(is_open=False)
    assert script.hear("p", 1, FIRST) == []
    assert refusal(script.tick(1.0)) == (
        "node_unavailable: the node is starting: the writer is still opening the journal."
    )
    assert script.hear("p", 2, FIRST) == []
    assert script.open(JournalState()) == [group(1, entry(1, FIRST))]


def test_strict_catalog_that_refuses_everything_is_not_healthy():
    script = BrokerScript(catalog="strict")
    assert refusal(script.hear("p", 1, FIRST)).startswith("unregistered_event_type")
    assert not script.status().healthy
    script.change(SetType("event", EventType("shop", "1")))
    assert script.status().healthy


# Waits


def test_publisher_is_answered_before_any_subscriber_is_woken():
    script = BrokerScript()
    for name, request in (("s", poll()), ("all", poll("*")), ("other", poll(subject="x"))):
        assert script.hear(name, 1, request) == []
    sends = script.hear("p", 1, FIRST)
    script.is_working = False
    assert script.commit(sends) == [("p", 1, Stored(at(1), at(1)))]
    script.is_working = True
    assert sorted(script.tick(0)) == [("all", 1, page(1, FIRST)), ("s", 1, page(1, FIRST))]
    assert script.status().waits == [WaitStatus("poll", "events", 1, 0.0)]
    assert script.tick(10)[-1] == ("other", 1, Events(NO_ITEMS, str(at(1)), False))


def test_poll_that_times_out_before_it_is_woken_skips_nothing():
    script = BrokerScript()
    script.hear("s", 1, poll(wait_s=1.0))
    sends = script.hear("p", 1, FIRST)
    script.is_working = False
    script.commit(sends)
    script.is_working = True
    ((_, _, reply),) = [send for send in script.tick(1.0) if send[0] == "s"]
    assert reply in (page(1, FIRST), Events(NO_ITEMS, ZERO, False))


@pytest.mark.parametrize("cache_size", [0, 1 << 20])
def test_commit_during_a_round_of_waking_is_not_missed(cache_size):
    script, other = BrokerScript(cache_size=cache_size), publish("second", channel="d")
    script.hear("s", 1, poll("d"))
    script.is_working = False
    script.commit(script.hear("p", 1, FIRST))
    script.commit(script.hear("p", 2, other))
    script.is_working = True
    ask_again = Events(NO_ITEMS, str(at(1)), True)
    assert script.tick(0) == [("s", 1, page(2, other) if cache_size else ask_again)]


def test_waits_end_when_their_caller_has_gone():
    script = BrokerScript(state_of(entry(1, FIRST)))
    script.hear("s", 1, poll(after=str(at(1))))
    assert script.hear("s", 2, Sync(None, 1e9)) == [("peer-link", 2, Sync(None, 1e9))]
    assert [to for to, _, _ in script.hear("s", 3, poll())] == ["reader"]
    script.hear("peer-link", 5, poll(after=str(at(1))), APP)
    assert [(wait.request, wait.waiting_for, wait.count) for wait in script.status().waits] == [
        ("poll", "events", 2),
        ("poll", "the reader", 1),
        ("sync", "the peer-link", 1),
    ]
    assert script.gone("s") == [("peer-link", 0, Cancel(2)), ("reader", 0, Cancel(3))]
    assert script.hear("peer-link", 0, Cancel(5)) == script.status().waits == []


def test_waiting_polls_leave_connections_for_publishers():
    script = BrokerScript(local_connections=8)
    assert not any(script.hear(f"s{n}", 1, poll()) for n in range(7))
    assert "7 local subscribers are waiting already" in refusal(script.hear("s", 1, poll()))
    assert script.hear("peer-link", 1, poll(), APP) == []


def test_large_pages_wait_for_room_in_the_sockets_and_small_ones_do_not():
    script, large = BrokerScript(max_event_size=1 << 24), publish("t", Event(bytes(9 << 20)))
    script.commit(script.hear("p", 1, large))
    script.commit(script.hear("p", 2, small := publish("small", channel="d")))
    replies = [script.hear("peer-link", id, poll(), APP)[0][2] for id in range(3)]
    assert [type(reply) for reply in replies] == [Events, Events, Failure]
    script.hear("peer-link", 0, PageTaken(len(replies[0].slices)))
    assert decode_slices(script.hear("peer-link", 4, poll(), APP)[0][2].slices)
    script.room = 0
    assert refusal(script.hear("s", 1, poll())).startswith("node_unavailable: too many pages")
    assert script.hear("s", 2, poll("d")) == [("s", 2, page(2, small))]


# Pages and limits


MANY = [entry(n + 1, publish("t", channel=f"c.{n:05d}"), first=1) for n in range(12_000)]


def test_link_hears_all_that_is_held_in_pages_and_what_commits_meanwhile():
    script, held = BrokerScript(state := state_of(*MANY)), Inventory()
    for id in range(1, 100):
        ((_, _, feed),) = script.hear("peer-link", id, Follow(wait=False))
        assert len(feed.held.channels) <= 1000
        held.update(feed.held)
        if id == 1:
            script.commit(script.hear("p", 1, publish("t", channel="c.00000", since=at(12_000))))
            state.held.add("c.00000", EPOCH, 2, 3)
        if not feed.more:
            break
    assert (feed.head, held) == (12_001, state.held)


def test_channels_are_listed_in_pages_or_for_release_1_whole():
    script, pages = BrokerScript(state_of(*MANY)), []
    while not pages or pages[-1].more:
        after = pages[-1].part.channels[-1].name if pages else ""
        pages += [status for _, _, status in script.hear("o", 1, GetStatus(after))]
    listed = [channel for status in pages for channel in status.part.channels]
    assert len(pages) > 1 and len(listed) == 12_000 and listed == script.status().channels


def test_floor_moves_only_with_the_last_page_of_a_removal():
    script, removed = BrokerScript(state_of(*MANY)), state_of(*MANY[:2500])
    *first, last = removed.after(0).pages()
    for part in first:
        assert script.hear("writer", 0, RemovedPage(part, None)) == [("writer", 0, NextPage())]
    assert script.hear("s", 1, poll("c.*"))[0][0] == "reader"
    script.hear("writer", 0, RemovedPage(last, 2))
    assert f"Resume after {at(2500)}" in refusal(script.hear("s", 2, poll("c.024*")))
    assert script.hear("s", 3, poll("c.025*"))[0][2].query.after == 2500
    assert script.hear("new", 0, Join("writer", 1.0)) == [("new", 0, OpenTerm(2, END, 2, 2500))]


def test_cursor_stays_expired_between_the_pages_of_the_next_removal():
    entries = [entry(n, publish(f"t{n}"), first=n) for n in (1, 2, 3, 4)]
    script = BrokerScript(state_of(*entries))
    for oldest_segment, floor in ((2, 2), (3, 3)):
        *first, last = state_of(*entries[:floor]).pages()
        for part in first:
            script.hear("writer", 0, RemovedPage(part, None))
            if oldest_segment == 3:
                assert "Resume after" in refusal(script.hear("s", 1, poll(after=str(at(1)))))
        script.hear("writer", 0, RemovedPage(last, oldest_segment))


def test_holes_on_many_channels_are_audited_in_a_few_records():
    script, holes = BrokerScript(), Inventory()
    for n in range(500):
        holes.add(f"c{n}", 7, 1, 3)
    sends = script.hear("peer-link", 1, Store([], holes))
    assert sends == [group(1, Holes(holes))]
    records = [body for to, _, body in script.commit(sends) if to == "audit"]
    assert [record.details["events"] for record in records] == [2] * 10 + [980]


def test_consumers_are_limited_for_each_client_and_in_all_and_removing_one_makes_room():
    wide = Filter("c", tuple(f"{n:03d}" * 40 for n in range(256)))
    script = BrokerScript()

    def opened(client, most):
        replies = [script.change(OpenConsumer(f"n{n}", wide, ZERO, 0), client) for n in range(most)]
        assert replies[-1].code == "too_large"
        return replies.count(Located(ZERO, 0, 0)), replies[-1].message.partition(" has")[0]

    assert opened(APP, 70) == opened(WEB, 70) == (67, "a remote client")
    assert opened(None, 410) == (402, "a node")
    assert script.change(OpenConsumer("n0", wide, ZERO, 0), APP) == Located(ZERO, 0, 0)
    assert script.change(ResetConsumer("app/n0", None)) == Done()
    assert script.change(OpenConsumer("new", wide, ZERO, 0)) == Located(ZERO, 0, 0)


def test_consumers_that_open_in_one_group_count_against_the_limit():
    records = [
        Control.of(CONSUMERS, f"app/{n}", Consumer(Filter("c"), ZERO, 0)) for n in range(1999)
    ]
    script = BrokerScript(state_of(*records))
    sends = script.hear("p", 1, FIRST)
    for id in (1, 2):
        script.hear("peer-link", id, OpenConsumer(f"new{id}", Filter("c"), ZERO, 0), APP)
    replies = [body for _, _, body in script.commit(script.commit(sends))]
    assert [type(reply) for reply in replies] == [Located, Failure]


def test_catalog_and_filters_are_refused_past_their_limits():
    types = [Control.of("catalog", f"t{n}", EventType("shop", "1")) for n in range(10_000)]
    script = BrokerScript(state_of(*types))
    assert script.change(SetType("one more", EventType("shop", "1"))).code == "too_large"
    assert script.change(SetType("t0", EventType("shop", "2"))) == Done()
    for patterns in (("*" * 1025,), ("x" * 4096,) * 9):
        assert refusal(script.hear("s", 1, poll(types=patterns))).startswith("too_large")


def test_extensions_that_every_reader_would_copy_without_end_are_refused():
    shared = decode_payload(payload("t", *[Event()] * 100_000))
    shared.extensions = ({f"e{n}": 1 for n in range(251)},)
    request = publish("t")
    request.count, request.payload = 100_000, shared.encode()
    assert refusal(BrokerScript().hear("p", 1, request)).startswith("too_large")


def test_event_with_too_many_extensions_is_refused_before_they_are_decoded():
    script = BrokerScript()
    many = {f"e{n}": n for n in range(10_001)}
    assert refusal(script.hear("p", 1, publish("t", Event(extensions=many)))) == (
        "too_large: an event has at most 10,000 extensions."
    )
    del many["e0"]
    assert script.hear("p", 2, publish("t", Event(extensions=many)))[0][0] == "writer"


def test_key_that_may_not_write_is_refused_before_its_payload_is_looked_at():
    request, reader = Publish("c", 1, b"not a payload", None), RemoteClient("r", "R", ("*",))
    assert refusal(BrokerScript().hear("peer-link", 1, request, reader)).startswith("forbidden")


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_batch_with_far_more_data_than_it_announces_is_refused_in_little_memory():
    script, lying = BrokerScript(), decode_payload(FIRST.payload)
    lying.data = b"[%b1]" % (b"1," * 2_000_000)
    request, sends = Publish("c", 1, lying.encode(), None), []
    assert peak_bytes(lambda: sends.extend(script.hear("p", 1, request))) < 10 * len(lying.data)
    assert refusal(sends).startswith("invalid_event")


def test_pages_for_many_different_filters_are_not_all_held_at_once():
    script, size = BrokerScript(), 1_000_000
    for n in range(100):
        script.hear(f"s{n}", 1, poll(types=("event", f"x{n}")))
    sends, script.room = script.hear("p", 1, publish("t", Event(bytes(size)))), 0
    script.pace_s = 0.001  # As a real clock moves while a large page is made.
    assert peak_bytes(lambda: script.commit(sends)) < 10 * size
