"""What readers and publishers must have met on a node whose policies remove events."""

from fnmatch import fnmatchcase

from simulation.fates import size_of
from simulation.promises import compare, selects


def check_refusals(ledger, *all_fates):
    labels = {e.data[0] for fates in all_fates for fate in fates.all for e in fate.events}
    for attempt in (attempt for attempt in ledger if attempt.error == "channel_full"):
        assert attempt.events[0].data[0] not in labels, "an event was stored after channel_full"


def check_follower(follower, fates):
    """It is told of all that expired before it came there, and of nothing else."""
    on_channels = [f for f in fates.all if fnmatchcase(f.channel, follower.filter.channel)]
    matching = [(e, f) for f in on_channels for e in f.events if selects(follower.filter, e)]
    for expiry in follower.expiries:
        lost = (f for f in on_channels if f.expired_at <= expiry.at)
        is_true = any(fate.events[-1].cursor > expiry.after for fate in lost)
        assert is_true, "a cursor expired, though none of its events is gone"
        passed = (fate for event, fate in matching if expiry.passes(event))
        assert all(f.gone_at <= expiry.at for f in passed), "an offered cursor passed a kept event"

    def is_excused(event, fate):
        return fate.is_superseded or any(
            expiry.after < event.cursor and fate.gone_at <= expiry.at
            for expiry in follower.expiries
        )

    due = [event for event, fate in matching if not is_excused(event, fate)]
    compare("live delivery", follower.events, [event for event, _ in matching], due)


def check_glances(glances, fates):
    """Each has all that was there throughout, and nothing that an earlier one was without."""
    stored = [(event, fate) for fate in fates.all for event in fate.events]
    missed = set()
    for glance in glances:
        cursors = {event.cursor for event in glance.events}
        assert not cursors & missed, "a reader saw an event come back"
        newest = max(cursors, default="")
        for event, fate in (pair for pair in stored if selects(glance.filter, pair[0])):
            if event.cursor < newest and event.cursor not in cursors:
                assert fate.gone_at <= glance.ended_at, "a reader missed an event that was there"
                missed.add(event.cursor)


def check_kept(filter, events, fates):
    """`events` were read at rest."""
    kept = [event for fate in fates.kept() for event in fate.events if selects(filter, event)]
    assert all(event in kept for event in events), "a dropped event was read"
    assert events == kept, "an event that is kept was hidden"


def check_rows(rows, fates):
    """Of `channel list`, at rest."""
    for row in rows:
        kept = fates.kept(row.name)
        counts = sum(len(fate.events) for fate in kept), size_of(kept)
        assert (row.events, row.bytes) == counts, f"a channel's count is wrong: {row}, not {counts}"


def check_expectations(ledger, fates):
    """An event follows the one that it expected, unless all between them was gone."""
    stored = {event.data[0]: (event, fate) for fate in fates.all for event in fate.events}
    for attempt in (own for own in ledger if own.expect and own.events[0].data[0] in stored):
        own, own_fate = stored[attempt.events[0].data[0]]
        for event, fate in stored.values():
            if selects(attempt.stream, event) and attempt.expect < event.cursor < own.cursor:
                is_gone = fate.gone_at <= own_fate.written_at
                assert is_gone, "an event does not follow the one that it expected"


def latest_of(fates):
    """By subject, among some fates of one channel."""
    ranked = sorted(fates, key=lambda fate: fate.rank)
    return {e.subject: e for fate in ranked for e in fate.events if e.subject is not None}
