"""Ways to break a node, each with the complaint that the simulation must then make."""

from collections import Counter
from unittest import mock

from msgspec.structs import replace

from simulation import one_node
from simulation.disk import SimulatedFile
from simulation.world import End
from tidelog.journal.history import indexing
from tidelog.journal.history.history import History
from tidelog.journal.history.pack import PackWriter
from tidelog.journal.journal import Journal
from tidelog.journal.state_log import StateLog
from tidelog.model.cursor import OLDEST
from tidelog.transport.messages.client import Poll, Publish
from tidelog.transport.messages.consumers import Commit, ResetConsumer


def expect_complaint(complaint, run, seeds):
    others = Counter()
    for seed in seeds:
        try:
            run(seed)
        except Exception as error:
            if isinstance(error, AssertionError) and str(error).partition(":")[0] == complaint:
                return
            others[repr(error)] += 1  # One break can show in several ways.
    raise AssertionError(f"no run said that {complaint}. Others said: {others}")


def misreading(kind, change):
    """The node takes each message of this kind for another."""
    send = End.send

    def send_changed(end, id, body, client=None):
        send(end, id, change(body) if isinstance(body, kind) else body, client)

    return mock.patch.object(End, "send", send_changed)


def misfiltering(change, live):
    def changed(poll):
        is_live = poll.until is None
        return replace(poll, filter=change(poll.filter)) if is_live == live else poll

    return misreading(Poll, changed)


def without_sync(owner, name):
    method = getattr(owner, name)

    def unsynced(*arguments):
        with mock.patch.object(SimulatedFile, "sync", lambda file: None):
            return method(*arguments)

    return mock.patch.object(owner, name, unsynced)


def summaries_without_controls():
    record = History.record

    def record_less(history, summary, state):
        return record(history, replace(summary, controls={}), state)

    return mock.patch.object(History, "record", record_less)


def index_with_half_the_keys():
    keys_of = indexing.keys_of
    return mock.patch.object(indexing, "keys_of", lambda run: sorted(keys_of(run))[::2])


SABOTAGE = {
    "no sync": (
        without_sync(Journal, "append"),
        "an acknowledged event was lost",
    ),
    "pack not synced": (
        without_sync(PackWriter, "finish"),
        "the journal was damaged",
    ),
    "state log not synced": (
        without_sync(StateLog, "save"),
        "the journal was damaged",
    ),
    "keys left out of the index": (
        index_with_half_the_keys(),
        "replay missed an event",
    ),
    "fence ignored": (
        mock.patch("tidelog.journal.journal.read_fence", lambda disk: {0}),
        "a rejected event was stored",
    ),
    "ids forgotten": (
        mock.patch("tidelog.actors.broker.dedup.IdWindow.find", lambda *_: None),
        "an id was stored twice",
    ),
    "retries forgotten": (
        mock.patch("tidelog.actors.broker.dedup.RecentPublishes.find", lambda *_: None),
        "a receipt is wrong",
    ),
    "expect ignored": (
        misreading(Publish, lambda publish: replace(publish, expect=None)),
        "an event does not follow the one that it expected",
    ),
    "nothing is ever expected": (
        misreading(Publish, lambda publish: replace(publish, expect=publish.expect and OLDEST)),
        "a conflict was false",
    ),
    "consumers left out of summaries": (
        summaries_without_controls(),
        "a consumer's position was lost",
    ),
    "a late commit counts": (
        misreading(Commit, lambda commit: ResetConsumer(commit.name, commit.cursor)),
        "a consumer's position went back",
    ),
    "subject ignored live": (
        misfiltering(lambda filter: replace(filter, subject=None), live=True),
        "live delivery had an event too many",
    ),
    "channel ignored in replay": (
        misfiltering(lambda filter: replace(filter, channel="*"), live=False),
        "replay had an event too many",
    ),
    "second type ignored live": (
        misfiltering(lambda filter: replace(filter, types=filter.types[:1]), live=True),
        "live delivery missed an event",
    ),
    "second type ignored in replay": (
        misfiltering(lambda filter: replace(filter, types=filter.types[:1]), live=False),
        "replay missed an event",
    ),
    "pages without a bound": (
        mock.patch.object(one_node, "PAGE_BYTES", 1 << 30),
        "a message was over the limit",
    ),
}

FIRST_SEEDS = {"retries forgotten": 107, "pages without a bound": 7}
"""Where few seeds show a break, the one to try first. It only saves time."""
