"""Ways to break policies, each with the complaint that the simulation must then make.

Each also has the seed that is tried first, which only saves time.
"""

from math import inf
from unittest import mock

from msgspec.structs import replace

from simulation.sabotage import misfiltering, misreading
from tidelog.actors.broker.expiry import Expiry
from tidelog.actors.broker.space import Space
from tidelog.actors.link.backfill import Backfill
from tidelog.actors.link.lane import Lane
from tidelog.actors.link.recorder import Recorder
from tidelog.actors.reader import latest
from tidelog.journal.retention.sweep import _Search
from tidelog.journal.retention.sweeper import Sweeper
from tidelog.journal.state_log import StateLog
from tidelog.model.dropped import Dropped
from tidelog.model.errors import ChannelFullError
from tidelog.model.filter import Filter
from tidelog.model.limits import MAX_NUMBER
from tidelog.model.peer_record import Taken
from tidelog.model.ranges import Inventory
from tidelog.model.revisions import Revisions
from tidelog.model.taken import Takers
from tidelog.transport.messages.client import Failure, PollLatest, Publish, Stored


def returning(owner, name, value):
    return mock.patch.object(owner, name, lambda *_: value)


def around(owner, name, change):
    """`change` is given the real method, and the arguments."""
    method = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *given, **named: change(method, *given, **named))


def offering_the_head(find_loss, expiry, *arguments):
    expired = yield from find_loss(expiry, *arguments)
    if expired:
        expired.cursor = str(expiry._committed.head())
    return expired


def finding_no_loss(find_loss, expiry, *arguments):
    yield from find_loss(expiry, *arguments)


def hiding_all_before_the_last_drop(rest_of, dropped, block):
    def is_past(entry):
        gone = dropped.channels.get(entry.batch.channel)
        return not gone or entry.seq > gone.reach

    rest = rest_of(dropped, block)
    return list(filter(is_past, rest)) if isinstance(rest, list) else rest


def hiding_after_every_second_drop(rest_of, dropped, block):
    return block if dropped.serial % 2 == 0 else rest_of(dropped, block)


def never_late(revisions_in, *arguments):
    return ((revision, False) for revision, _ in revisions_in(*arguments))


def following_one_subject(poll):
    is_live = poll.until is None
    return replace(poll, filter=replace(poll.filter, subject="door")) if is_live else poll


IN_A_NODE = {
    "consumers not awaited": (
        returning(Takers, "awaited", []),
        "an event was removed before its consumer had it",
        1,
    ),
    "no revision is needed": (
        returning(Revisions, "is_needed", False),
        "an event was superseded by nothing",
        2,
    ),
    "retention ignores latest": (
        around(_Search, "_expire", lambda real, own, entry, is_spared: real(own, entry, False)),
        "retention removed a subject's latest",
        9,
    ),
    "all is too old": (
        returning(_Search, "_due_s", 0.0),
        "an event was removed within its limits",
        4,
    ),
    "drops not kept": (
        around(StateLog, "dropped", lambda real, *own: replace(real(*own), held=Inventory())),
        "a dropped event came back",
        0,
    ),
    "drops not hidden": (
        mock.patch.object(Dropped, "rest_of", lambda dropped, block: block),
        "a dropped event was read",
        0,
    ),
    "too much hidden": (
        around(Dropped, "rest_of", hiding_all_before_the_last_drop),
        "an event that is kept was hidden",
        2,
    ),
    "drops hidden now and then": (
        around(Dropped, "rest_of", hiding_after_every_second_drop),
        "a reader saw an event come back",
        6,
    ),
    "second type ignored": (
        misfiltering(lambda filter: replace(filter, types=filter.types[:1]), live=False),
        "a reader missed an event that was there",
        0,
    ),
    "age ignored": (returning(_Search, "_due_s", inf), "an event outlived its age", 2),
    "size ignored": (returning(Sweeper, "_excess", 0), "a channel is too large", 4),
    "every revision is needed": (
        returning(Revisions, "is_needed", True),
        "a superseded event stayed",
        2,
    ),
    "refused once stored": (
        misreading(Stored, lambda stored: Failure.of(ChannelFullError("it is full."))),
        "an event was stored after channel_full",
        0,
    ),
    "what is taken makes no room": (
        returning(Space, "_released_bytes", 0),
        "a channel stayed full, though it had room",
        7,
    ),
    "any channel expires a cursor": (
        around(Expiry, "_find_loss", lambda real, own, _, *rest: real(own, Filter("*"), *rest)),
        "a cursor expired, though none of its events is gone",
        31,
    ),
    "the head is offered": (
        around(Expiry, "_find_loss", offering_the_head),
        "an offered cursor passed a kept event",
        11,
    ),
    "no cursor expires": (
        around(Expiry, "_find_loss", finding_no_loss),
        "live delivery missed an event",
        11,
    ),
    "what is gone still counts": (
        mock.patch("tidelog.model.channels.kept", lambda tally, lost: (tally.events, tally.bytes)),
        "a channel's count is wrong",
        0,
    ),
    "expect ignored": (
        misreading(Publish, lambda publish: replace(publish, expect=None)),
        "an event does not follow the one that it expected",
        0,
    ),
    "latest of one type": (
        misreading(
            PollLatest, lambda poll: replace(poll, filter=replace(poll.filter, types=("note",)))
        ),
        "latest is not the last that is kept",
        0,
    ),
}

IN_A_MESH = {
    "peers have taken all": (
        returning(Taken, "of", MAX_NUMBER),
        "an event was removed before its peer had it",
        0,
    ),
    "room goes unnoticed": (
        returning(Backfill, "on_room", None),
        "a node lacks what its peer keeps",
        2,
    ),
    "no stamps": (
        mock.patch("tidelog.model.batch.stamp_in", lambda extras: 0),
        "latest differs between nodes",
        0,
    ),
    "stamps by the wall clock": (
        mock.patch("tidelog.actors.broker.draft.next_stamp", lambda highest, wall_ms: wall_ms),
        "a write lost to what it had seen",
        6,
    ),
    "one subject by arrival": (
        around(latest, "_revisions_in", never_late),
        "latest differs for one subject",
        0,
    ),
    "latest followed for one subject": (
        misreading(PollLatest, following_one_subject),
        "a follower of the latest ended elsewhere",
        0,
    ),
    "superseded named as gone": (
        mock.patch.object(Lane, "_name_superseded", lambda lane, spans: lane._gone.update(spans)),
        "a superseded event left a hole",
        1,
    ),
    "holes not recorded": (
        returning(Recorder, "found_holes", None),
        "an event is missing, and not named",
        0,
    ),
}
