"""Who gets the peer link's memory and descriptors when they run short."""

from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidelog.actors.link.network.inflow import Inflow, peek
from tidelog.actors.link.network.outflow import Outflow
from tidelog.actors.link.network.seats import Seats
from tidelog.model.errors import NodeUnavailableError
from tidelog.model.limits import MAX_MESSAGE_BYTES, MIB
from tidelog.transport.messages.client import Publish
from tidelog.transport.messages.envelope import encode
from tidelog.transport.sockets import fragments

LARGEST = bytes(MAX_MESSAGE_BYTES)


class Readers:
    """Each connection takes as many fragments as it has been given room for."""

    def __init__(self):
        self.room, self.taken, self.stuck = defaultdict(int), defaultdict(list), []
        self.outflow = Outflow(self._put, self.stuck.append)

    def _put(self, connection, fragment):
        if has_room := len(self.taken[connection]) < self.room[connection]:
            self.taken[connection].append(fragment)
        return has_room


def test_largest_reply_crosses_a_slow_link_whole_and_in_order_and_is_never_stuck():
    readers = Readers()
    readers.outflow.add(1, "slow", LARGEST, True, 0)
    readers.outflow.add(1, "slow", b"ping", False, 0)
    expected = fragments.split(LARGEST)
    for now in range(0, 4 * len(expected), 4):
        with pytest.raises(NodeUnavailableError, match="this key is at its limit of 96 MiB"):
            readers.outflow.add(2, "slow", LARGEST, True, now)
        readers.room[1] += 1
        assert readers.outflow.flush(now) == [1]
    readers.room[1] += 1
    assert readers.outflow.flush(now + 1) == [1]
    assert readers.taken[1] == [*expected, b"\0ping"] and not readers.stuck
    assert readers.outflow.wake_at == float("inf")


def test_stuck_connection_gives_way_only_to_what_needs_its_room():
    readers = Readers()
    for connection, key in enumerate("abc", 1):
        readers.outflow.add(connection, key, LARGEST, True, 0)
    with pytest.raises(NodeUnavailableError, match="the node is at its limit of 256 MiB"):
        readers.outflow.add(4, "d", LARGEST, True, 4.9)
    readers.outflow.add(5, "b", LARGEST, True, 5)
    assert readers.stuck == [2]
    readers.outflow.add(4, "d", LARGEST, True, 5)
    assert readers.stuck == [2, 1]


def test_pages_leave_room_for_what_cannot_be_asked_for_again():
    readers, page = Readers(), bytes(MIB)
    for _ in range(87):
        readers.outflow.add(1, "a", page, True, 0)
    with pytest.raises(NodeUnavailableError):
        readers.outflow.add(1, "a", page, True, 0)
    for _ in range(8):
        readers.outflow.add(1, "a", page, False, 0)
    with pytest.raises(NodeUnavailableError):
        readers.outflow.add(1, "a", page, False, 0)
    readers.room[2] = 1
    readers.outflow.add(2, "a", b"small", True, 0)
    assert readers.taken[2] == [b"\0small"]


@given(st.integers(0, 2**64 - 1))
def test_first_fragment_shows_its_messages_id_and_tag(id):
    assert peek(fragments.split(encode(id, Publish("c", 1, bytes(99_999), None)))[0]) == (id, 4)


def arrive(inflow, connection, key, mebibytes, now):
    if not inflow.is_midway(connection):
        inflow.begin(connection, key, 9, MAX_MESSAGE_BYTES)
    for _ in range(mebibytes):
        assert inflow.add(connection, b"\1" + bytes(MIB), now) is None


def outcome(inflow, connection):
    message = inflow.add(connection, b"\0", 0)
    assert not inflow.is_midway(connection)
    return len(message) // MIB if isinstance(message, bytes) else str(message.error).split(" of")[0]


@pytest.mark.parametrize(
    ("now", "outcomes"),
    [(4.9, [50, "this key is at its limit", 1]), (5, ["this key is at its limit", 50, 1])],
)
def test_older_message_keeps_its_room_unless_it_is_stuck(now, outcomes):
    inflow = Inflow()
    arrive(inflow, 1, "a", 50, 0)
    arrive(inflow, 3, "b", 1, 0)
    arrive(inflow, 2, "a", 50, now)
    assert [outcome(inflow, connection) for connection in (1, 2, 3)] == outcomes


def test_oldest_message_takes_room_from_the_youngest_of_any_key():
    inflow = Inflow()
    for connection, mebibytes in enumerate((16, 80, 80, 80)):
        arrive(inflow, connection, str(connection), mebibytes, 0)
    arrive(inflow, 0, "0", 64, 0)
    outcomes = [outcome(inflow, connection) for connection in range(4)]
    assert outcomes == [80, 80, 80, "the node is at its limit"]


def seat(seats, connections, key, now=0):
    for connection in connections:
        seats.stand(connection, now)
        seats.seat(connection, key, now)


def test_key_at_its_limit_gets_the_seat_of_its_own_quietest_connection_after_a_minute():
    seats = Seats(20_000)
    seat(seats, [0], "other")
    seat(seats, range(1, 1025), "a")
    seats.heard(1, 30)
    with pytest.raises(NodeUnavailableError, match="this key is at its limit of 1,024 connections"):
        seat(seats, [2000], "a", 59)
    seats.seat(2000, "a", 60)
    assert (seats.evict(60), seats.problems(60)) == ([2], [])


@pytest.mark.parametrize(("descriptors", "limit", "remedy"), [(20_000, 4096, 0), (960, 944, 1)])
def test_full_node_says_so_and_names_a_low_descriptor_limit(descriptors, limit, remedy):
    seats, problem = Seats(descriptors), f"the node is at its limit of {limit:,} connections"
    for connection in range(limit):
        seat(seats, [connection], str(connection))
    with pytest.raises(NodeUnavailableError, match=problem):
        seat(seats, [limit], "new")
    assert seats.problems(9) == [problem + ". Raise its `ulimit -n`" * remedy]
    assert seats.problems(10) == []


@pytest.mark.parametrize(("descriptors", "room"), [(20_000, 1024), (960, 959)])
def test_silent_connections_go_oldest_first_and_are_a_problem_while_they_last(descriptors, room):
    seats = Seats(descriptors)
    seat(seats, [0], "a")
    for connection in range(1, room + 1):
        seats.stand(connection, 0)
    assert (seats.evict(0), seats.problems(0)) == ([], [])
    seats.stand(5000, 1)
    assert seats.evict(1) == [1] and "send nothing" in seats.problems(59)[0]
    assert seats.evict(61) == [*range(2, room + 1), 5000] and seats.problems(61) == []
