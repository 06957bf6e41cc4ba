"""The peer link's decisions, as scripts of messages with all that comes out."""

import pytest
from msgspec.structs import replace

from support.link_script import INSTANCE, NO_ROOM, Audited, Closed, LinkScript, Sent, ToBroker
from tidelog.model.errors import NodeUnavailableError, TooLargeError
from tidelog.model.filter import Filter
from tidelog.model.grants import Peer, RemoteClient
from tidelog.model.limits import MIB
from tidelog.model.ranges import Inventory
from tidelog.model.status import NodeStatus
from tidelog.model.version import VERSION
from tidelog.transport.messages.client import (
    Done,
    Events,
    Failure,
    GetPeers,
    Hello,
    Poll,
    Publish,
    Status,
    Trim,
    Welcome,
)
from tidelog.transport.messages.features import FEATURES
from tidelog.transport.messages.internal.broker import Cancel
from tidelog.transport.messages.internal.link import Feed, Follow, PageTaken
from tidelog.transport.messages.internal.reader import ReadBatches
from tidelog.transport.messages.peer import Ask, Batches, Bye, Greet, Notice, Opening

HUB = Peer("hub", "HUB", None, ("up",), ("down",))
APP, WEB, JOB = (RemoteClient(key.lower(), key, ("c",), ("c",)) for key in ("APP", "WEB", "JOB"))
OURS = Greet(VERSION, INSTANCE, ("up",), ("down",), FEATURES, Opening(is_only_source=True))
THEIRS = Greet("9.0", 1, ("*",), ("*",))
NO_NEWS = Feed(0, Inventory(), Inventory())
POLL, PUBLISH = Poll(Filter("c"), "0", 1, 30.0), Publish("c", 1, b"", None)
HELLO, WELCOME = Hello(VERSION), Welcome(VERSION, None)


def with_hub():
    """The hub is on connection 1, and the next request to the broker has id 2."""
    script = LinkScript(HUB)
    script.open(1, HUB)
    script.receive(1, 0, THEIRS)
    script.from_broker(1, NO_NEWS)
    return script


def with_clients():
    script = LinkScript(APP, WEB, JOB)
    for connection, client in enumerate((APP, WEB, JOB), 1):
        script.open(connection, client)
    return script


def hung_up(connection, reason):
    return [Sent(connection, 0, Bye(reason)), Closed(connection)]


def turned_away(connection, client, message):
    return [
        Audited("limit_reached", f"refused {client.key}: {message}"),
        Sent(connection, 9, Failure("node_unavailable", message)),
    ]


# Greeting


def test_side_that_dialled_greets_first_and_once():
    script = LinkScript(HUB)
    assert script.open(1, HUB, dialled=True) == [Sent(1, 0, OURS)]
    assert script.receive(1, 0, THEIRS) == [ToBroker(1, Follow(wait=False))]


def test_side_that_was_dialled_greets_back_and_offers_once_it_has_caught_up():
    script = LinkScript(HUB)
    assert script.open(1, HUB) == []
    assert script.receive(1, 0, THEIRS) == [Sent(1, 0, OURS), ToBroker(1, Follow(wait=False))]
    assert script.tick() == [ToBroker(2, Follow(wait=True))]
    assert script.from_broker(1, NO_NEWS) == []
    assert script.tick()[0] == Sent(1, 0, Notice(0, 0, None, 0))


@pytest.mark.parametrize(("theirs", "shared"), [((), ()), (("later", *FEATURES), FEATURES)])
def test_session_has_the_features_that_both_sides_listed(theirs, shared):
    script = LinkScript(HUB)
    script.open(1, HUB, dialled=True)
    script.receive(1, 0, replace(THEIRS, features=theirs))
    assert script.link.mesh.sessions[1].features == set(shared)


# Refusals


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        (Notice(0, 0, None, 0), "the connection has to start with a greeting"),
        (replace(THEIRS, send=("c",) * 256), "the greeting has too many patterns"),
    ],
)
def test_peer_that_starts_badly_is_hung_up_on_and_heard_no_more(first, reason):
    script = LinkScript(HUB)
    script.open(1, HUB)
    assert script.receive(1, 0, first) == hung_up(1, reason)
    assert script.receive(1, 0, THEIRS) == []


def test_unlisted_key_is_refused_and_audited_once_a_minute():
    script = LinkScript(HUB, APP)
    command = "tidelog peer add NAME --key NEW"
    message = f"refused a key from host. To admit it, run: {command} (or `client add`)"
    assert [script.link.admits(key, "host") for key in ("HUB", "APP")] == [True, True]
    for script.now, audits in ((0, 1), (59, 0), (60, 1)):
        assert not script.link.admits("NEW", "host")
        assert script.effects() == [Audited("key_refused", message)] * audits


def test_client_is_no_peer_and_peer_is_no_client():
    script = LinkScript(HUB, APP)
    script.open(1, APP)
    script.open(2, HUB)
    audited, *rest = script.receive(1, 0, THEIRS)
    assert audited.kind == "key_refused"
    assert rest == hung_up(1, "it refused this key. There, run: tidelog peer add NAME --key APP")
    remedy = "On the node, run: tidelog client add NAME --key HUB"
    refusal = Failure("forbidden", f"this key is not listed as a client. {remedy}")
    assert script.receive(2, 9, POLL) == [Sent(2, 9, refusal)]


@pytest.mark.parametrize("request_", [Trim(0), Follow(False), Cancel(1), PageTaken(1), GetPeers()])
def test_request_that_is_not_for_clients_never_reaches_the_broker(request_):
    refusal = Failure("forbidden", "only the node's owner may do that, on the node's own machine.")
    assert with_clients().receive(1, 9, request_) == [Sent(1, 9, refusal)]


def test_refused_message_is_answered_if_it_can_be_and_else_ends_the_connection():
    script, error = with_hub(), TooLargeError("too large.")
    audited = Audited("message_refused", "refused: too large.")
    assert script.refuse(1, 9, error) == [audited, Sent(1, 9, Failure.of(error))]
    assert script.refuse(1, 0, error) == hung_up(1, "too large.")


def test_only_a_publish_or_a_peers_message_may_be_large():
    limits = [with_clients().link.size_limit(1, is_publish) for is_publish in (False, True)]
    assert [*limits, with_hub().link.size_limit(1, False)] == [2 * MIB, 80 * MIB, 80 * MIB]


def test_peer_has_eight_connections_at_most():
    script, reason = with_hub(), "this key is at its limit of 8 connections as a peer."
    for connection in range(2, 11):
        script.open(connection, HUB)
    for connection in range(2, 9):
        twin = replace(THEIRS, instance=connection)
        assert script.receive(connection, 0, twin)[0] == Sent(connection, 0, OURS)
    audited = Audited("limit_reached", f"refused HUB: {reason}")
    assert script.receive(9, 0, replace(THEIRS, instance=9)) == [audited, *hung_up(9, reason)]
    script.close(1)
    after_a_cut = replace(OURS, opening=replace(OURS.opening, is_fragile=True))
    assert script.receive(10, 0, THEIRS)[0] == Sent(10, 0, after_a_cut)


def test_peer_that_dials_again_replaces_its_connection():
    script, reason = with_hub(), "a newer connection has replaced this one"
    script.open(2, HUB)
    assert script.receive(2, 0, THEIRS)[:3] == [Sent(2, 0, OURS), *hung_up(1, reason)]


def test_silent_peer_is_hung_up_on_and_a_silent_client_is_not():
    script = LinkScript(HUB, APP)
    script.open(1, HUB, dialled=True)
    script.open(2, APP)
    assert script.tick(59) == [ToBroker(1, Follow(wait=True))]
    assert script.tick(1) == hung_up(1, "nothing was heard for 60 seconds")
    assert script.tick(3600) == []


def test_peer_of_release_1_is_hung_up_on_after_ten_silent_seconds():
    script = with_hub()
    assert Closed(1) not in script.tick(9)
    assert script.tick(1) == hung_up(1, "nothing was heard for 10 seconds")


# Changes to the roster


@pytest.mark.parametrize("after", [[], [replace(HUB, send=())]])
def test_peer_is_hung_up_on_only_if_its_own_entry_changes(after):
    script = with_hub()
    assert script.configure(HUB, APP) == []
    assert script.configure(*after) == hung_up(1, "its grants were changed")


def test_changed_grants_end_a_clients_reads_and_leave_its_writes():
    script, narrowed = with_clients(), replace(APP, read=())
    assert script.receive(1, 8, POLL) == [ToBroker(1, POLL, APP)]
    assert script.receive(1, 9, PUBLISH) == [ToBroker(2, PUBLISH, APP)]
    assert script.receive(2, 8, POLL) == [ToBroker(3, POLL, WEB)]
    assert script.configure(narrowed, WEB) == [
        Sent(1, 8, Failure("node_unavailable", "this client's grants have changed.")),
        ToBroker(0, Cancel(1)),
        ToBroker(4, HELLO),
    ]
    assert script.from_broker(1, Events(b"secret", "0", False)) == []
    assert script.from_broker(2, Done()) == [Sent(1, 9, Done())]
    assert script.receive(1, 10, POLL) == [ToBroker(5, POLL, narrowed)]


# The gateway


def test_open_requests_are_counted_for_each_key_and_in_all():
    script, at_limit = with_clients(), "is at its limit of {} open requests. Try again."
    for id in range(1, 1025):
        assert script.receive(1, id, POLL) == [ToBroker(id, POLL, APP)]
    assert script.receive(1, 9, POLL) == turned_away(1, APP, "this key " + at_limit.format("1,024"))
    for id in range(1025, 2049):
        assert script.receive(2, id, POLL) == [ToBroker(id, POLL, WEB)]
    assert script.receive(3, 9, POLL) == turned_away(3, JOB, "the node " + at_limit.format("2,048"))
    assert script.from_broker(1, Done()) == [Sent(1, 1, Done())]
    assert script.receive(3, 9, POLL) == [ToBroker(2049, POLL, JOB)]


def test_bytes_of_open_requests_are_counted_for_each_key_and_in_all():
    script, at_limit = with_clients(), "is at its limit of {} MiB of open requests. Try again."
    assert script.receive(1, 8, PUBLISH, 96 * MIB) == [ToBroker(1, PUBLISH, APP)]
    assert script.receive(1, 9, POLL, 1) == turned_away(1, APP, "this key " + at_limit.format(96))
    assert script.receive(2, 8, PUBLISH, 96 * MIB) == [ToBroker(2, PUBLISH, WEB)]
    refused = turned_away(3, JOB, "the node " + at_limit.format(256))
    assert script.receive(3, 9, PUBLISH, 65 * MIB) == refused
    assert script.receive(3, 9, PUBLISH, 65 * MIB) == refused[1:]
    assert script.from_broker(1, Done()) == [Sent(1, 8, Done())]
    assert script.receive(3, 9, PUBLISH, 65 * MIB) == [ToBroker(3, PUBLISH, JOB)]


def test_connection_that_ends_has_its_reads_withdrawn_and_no_one_elses():
    script = with_clients()
    for connection, request in ((1, POLL), (1, PUBLISH), (2, POLL), (3, POLL)):
        script.receive(connection, 9, request)
    assert script.close(1) == [ToBroker(0, Cancel(1)), ToBroker(5, HELLO)]
    assert script.from_broker(1, Done()) == script.from_broker(2, Done()) == []
    assert script.close(2) == [ToBroker(0, Cancel(3))]
    assert script.from_broker(5, WELCOME) == [ToBroker(6, HELLO)]
    assert script.from_broker(6, WELCOME) == []
    assert script.from_broker(4, Done()) == [Sent(3, 9, Done())]


@pytest.mark.parametrize(("request_", "last_id"), [(POLL, 2), (PUBLISH, 1)])
def test_request_counts_until_the_broker_is_done_with_it_though_its_client_left(request_, last_id):
    script = with_clients()
    script.receive(1, 9, request_, 96 * MIB)
    script.close(1)
    script.open(4, APP)
    message = "this key is at its limit of 96 MiB of open requests. Try again."
    assert script.receive(4, 9, POLL, 1) == turned_away(4, APP, message)
    assert script.from_broker(last_id, Done()) == []
    assert script.receive(4, 9, POLL, 96 * MIB) == [ToBroker(last_id + 1, POLL, APP)]


def test_page_with_no_room_is_refused_and_a_poll_that_waited_is_told_to_ask_again():
    script, page = with_clients(), Events(bytes(MIB), "later", False)
    script.wires.largest_page = 100
    script.receive(1, 9, POLL)
    script.receive(1, 10, POLL)
    taken = ToBroker(0, PageTaken(MIB))
    assert script.from_broker(1, page) == [taken, *turned_away(1, APP, NO_ROOM)]
    script.now = 9.0
    assert script.from_broker(2, page) == [taken, Sent(1, 10, Events(b"\x90", "0", True))]


def test_peers_page_with_no_room_is_refused():
    script, ask = with_hub(), Ask(Inventory(), 0, 1, MIB)
    script.wires.largest_page = 100
    assert script.receive(1, 9, ask) == [ToBroker(2, ReadBatches(b"\x91\x80", 0, 1, MIB))]
    assert script.from_broker(2, Batches(bytes(101), 1, False)) == turned_away(1, HUB, NO_ROOM)


def test_lost_broker_leaves_writes_unknown_and_reads_refused():
    script, message = with_clients(), "the node's broker stopped before it answered."
    script.receive(1, 8, PUBLISH)
    script.receive(2, 9, POLL)
    assert script.shut_down("it is stopping") == [
        Sent(1, 8, Failure("outcome_unknown", message)),
        Sent(2, 9, Failure.of(NodeUnavailableError(message))),
    ]


def test_status_has_the_shells_problems():
    script = with_clients()
    script.problems = ["the port is crowded"]
    assert script.from_broker(40, GetPeers()) == [ToBroker(1, Follow(wait=False))]
    status = Status(NodeStatus(problems=["the port is crowded"]))
    assert script.from_broker(1, NO_NEWS) == [ToBroker(40, status)]
