"""Who gets the HTTP service's memory, and who must give way."""

from tidelog.tools.http.limits import Limits
from tidelog.tools.http.room import Room, Stalls


def test_room_is_given_in_order_even_if_a_later_client_would_fit():
    room = Room(10, "pages")
    assert [room.ask("a", 6), room.ask("b", 6), room.ask("c", 1)] == [["a"], [], []]
    assert room.release("a") == ["b", "c"]


def test_client_that_leaves_the_queue_lets_in_those_behind_it():
    room = Room(10, "pages")
    assert [room.ask("a", 6), room.ask("b", 6), room.ask("c", 1)] == [["a"], [], []]
    assert room.release("b") == ["c"]


def test_more_than_the_whole_room_is_let_in_alone():
    room = Room(10, "pages")
    assert [room.ask("a", 1), room.ask("huge", 99), room.ask("b", 1)] == [["a"], [], []]
    assert (room.release("a"), room.holds("huge", 99)) == (["huge"], True)
    assert room.release("huge") == ["b"]


def test_two_holders_that_both_want_more_do_not_wait_for_each_other():
    room = Room(10, "pages")
    assert [room.ask("a", 5), room.ask("b", 5)] == [["a"], ["b"]]
    assert [room.ask("a", 8), room.ask("b", 8), room.release("a")] == [[], ["a"], ["b"]]


def test_only_as_many_stalled_holders_give_way_as_the_queue_needs():
    room = Room(9, "pages")
    for client in "abc":
        room.ask(client, 3)
    assert room.in_the_way("abc") == []
    room.ask("d", 4)
    assert (room.in_the_way("xcab"), room.in_the_way("")) == (["c", "a"], [])


def test_stall_counts_from_the_last_progress():
    stalls = Stalls(longest_step_s=5)
    for now, client in enumerate("abca"):
        stalls.begin(client, now)
    assert stalls.longer_than(1.5, now=4) == ["b", "c"]
    stalls.end("b")
    assert stalls.longer_than(0.5, now=4) == ["c", "a"]


def test_time_in_which_the_service_was_busy_is_no_stall_of_a_client():
    stalls = Stalls(longest_step_s=0.25)
    stalls.longer_than(1, now=0)
    stalls.begin("a", now=0)
    found = [stalls.longer_than(1, now) for now in (3, 6, 9, 12, 15)]
    assert found == [[], [], [], [], ["a"]]


def test_limits_follow_the_descriptors_up_to_a_most():
    limits = map(Limits.for_descriptors, (256, 1024, 1 << 20))
    assert [(each.connections, each.followers) for each in limits] == [
        (128, 102),
        (896, 716),
        (5000, 4000),
    ]
