"""Work on the disk that stopped half way, and what is built on it afterwards."""

import errno
from unittest import mock

import pytest

from simulation.clients import EVERYTHING, Client, Consumer, Follower, history, publish, trim
from simulation.disk import failure
from simulation.node import Node
from simulation.world import World
from tidelog.actors.broker.committed import Retention
from tidelog.actors.broker.delivery import Delivery
from tidelog.journal.disk import read_whole, stage
from tidelog.journal.replay import Replay
from tidelog.journal.state_log import COPIES, StateLog
from tidelog.model.dropped import Dropped
from tidelog.model.event import Event
from tidelog.model.filter import Filter
from tidelog.model.policies import Policy
from tidelog.model.settings import Settings
from tidelog.transport.directory import layout


@pytest.fixture
def node():
    return Node(World(1), Settings("a", cache_size=0, segment_age=1)).start()


def ask(node, flow, *arguments):
    client = Client(node, timeout_s=5)
    return client.finish(flow(client, *arguments))


def put(node, data, channel="c"):
    """Each ends up in a file of its own."""
    (receipt,) = ask(node, publish, [], "p", channel, [Event(data)]).receipts
    node.world.run(3)
    return receipt.cursor


def journal_of(node):
    return node.actors["writer"].core._journal


def follow(node, follower):
    client = Client(node, timeout_s=5)
    client.begin(follower.follow(client))


def test_directory_whose_creator_was_killed_gets_its_whole_path_synced(tmp_path):
    directory = layout.NodeDirectory(tmp_path / "new" / "node")
    with (
        mock.patch.object(layout, "sync_folder", side_effect=SystemExit),
        pytest.raises(SystemExit),
    ):
        directory.create()
    with mock.patch.object(layout, "sync_folder") as sync:
        directory.create()
    sync.assert_has_calls([mock.call(tmp_path / "new"), mock.call(tmp_path)])


def test_state_log_that_a_killed_writer_renamed_is_not_taken_back_with_later_rolls(node):
    put(node, 1)
    disk, node.disk.step = node.disk, lambda *_: None
    for name in ("state", "state.copy"):
        stage(disk, name, read_whole(disk, name))
        disk.rename(f"{name}.tmp", name)
    node.kill_all()
    put(node, 2)
    disk.unsynced.clear()  # This power cut keeps none of them.
    node.cut_power()
    put(node, 3)
    assert [event.data for event in ask(node, history)] == [1, 2, 3]


def test_new_reader_is_not_stopped_by_a_failed_drop_that_both_copies_show(node):
    node.set_policies([Policy("short", age=0.5)])
    put(node, 0, "short")
    put(node, 1)
    assert journal_of(node).history.dropped.serial == 1

    def fail_last_sync(*step):
        if step == ("sync", "state.copy"):
            raise failure(errno.EIO)

    with mock.patch.object(node.disk, "step", fail_last_sync), pytest.raises(OSError):
        journal_of(node).drop(Dropped())
    node.kill("reader")
    assert [event.data for event in ask(node, history)] == [1]


@pytest.mark.parametrize("part", [None, Dropped(3)], ids=["a question", "a last part"])
def test_new_reader_whose_first_question_is_stale_learns_the_drops_that_it_missed(node, part):
    node.set_policies([Policy("c", age=0.5)])
    for number in range(3):
        put(node, number)
    dropped, replay = journal_of(node).history.dropped, Replay(node.disk)
    assert dropped.serial == 3
    replay.learn_drops(1)
    replay.learn_drops(3, part)
    assert replay.dropped == dropped


def test_new_reader_learns_a_drop_that_holds_though_one_copy_lacks_it(node):
    node.set_policies([Policy("c", age=0.5)])
    put(node, 0)
    behind = bytes(node.disk.files["state.copy"].cache)
    put(node, 1)
    node.disk.files["state.copy"].cache[:] = behind  # The writer was killed between the copies.

    def leave_no_room_to_mend(*step):
        if step == ("write", "state.copy.tmp"):
            raise failure(errno.ENOSPC)

    with mock.patch.object(node.disk, "step", leave_no_room_to_mend):
        node.kill("writer")
        node.world.run(3)
    dropped, replay = journal_of(node).history.dropped, Replay(node.disk)
    assert dropped.serial == 2
    replay.learn_drops(1)
    replay.learn_drops(2)
    assert replay.dropped == dropped


def test_reader_that_is_behind_a_burst_of_drops_loads_the_state_log_once(node):
    put(node, 0)
    journal, replay = journal_of(node), Replay(node.disk)
    for _ in range(20):
        journal.drop(Dropped())
    with mock.patch.object(StateLog, "read", wraps=StateLog.read) as read:
        for drop in journal.history.drops:
            for part in drop.pages():
                replay.learn_drops(drop.serial, part)
    assert replay.dropped.serial == 20
    assert read.call_count == len(COPIES)


def test_cursor_expires_while_a_removal_is_known_only_by_its_count_of_untaken_events(node):
    ask(node, Consumer("idle", EVERYTHING).open)
    first = put(node, 1)
    put(node, 2)
    ask(node, trim)
    put(node, 3)
    with mock.patch.object(Retention, "add", lambda *_: []):  # The removal's pages are late.
        ask(node, trim)
        follow(node, follower := Follower(Filter("c"), first))
        node.world.run(1)
    assert follower.expiries


def test_cursor_expires_if_the_floor_passes_it_in_the_middle_of_a_poll(node):
    first, has_news = put(node, 1), Delivery.has_news
    put(node, 2)

    def slowly(delivery, *arguments):
        while delivery._committed.state.head < 3:
            yield
        return (yield from has_news(delivery, *arguments))

    with mock.patch.object(Delivery, "has_news", slowly):
        follow(node, follower := Follower(Filter("c"), first))
        node.world.run(0.01)
        ask(node, trim)
        put(node, 3)
    assert follower.expiries and [event.data for event in follower.events] == [3]
