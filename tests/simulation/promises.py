"""What must be true of one node's run. Each check has its own words, which a sabotage must draw.

`stored` is every event that the journal ever committed, and `replay` is what it still serves.
"""

from collections import Counter
from fnmatch import fnmatchcase

from tidelog.model.cursor import OLDEST


def selects(filter, event):
    """Written apart from the node's own matching, so that the two cannot be wrong together."""
    return (
        fnmatchcase(event.channel, filter.channel)
        and any(fnmatchcase(event.type, pattern) for pattern in filter.types or ["*"])
        and filter.subject in (None, event.subject)
    )


def check_publishes(ledger, stored, retains, excused):
    """P1, P3 and P4. `excused` are the tokens that a power cut put beyond P3."""
    by_cursor = {event.cursor: event for event in stored}
    labels = Counter(event.data[0] for event in stored)
    ids = Counter((event.channel, event.id) for event in stored)
    assert all(count == 1 for count in labels.values()), "an event was stored twice"
    assert retains or all(count == 1 for count in ids.values()), "an id was stored twice"
    for attempt in ledger:
        found = [event.data[0] in labels for event in attempt.events]
        if attempt.outcome in ("rejected", "conflict") and attempt.token not in excused:
            assert not any(found), "a rejected event was stored"
        assert len(set(found)) == 1, "a batch was stored in part"
        for event, receipt in zip(attempt.events, attempt.receipts or ()):
            assert receipt.cursor in by_cursor, "an acknowledged event was lost"
            original = by_cursor[receipt.cursor]
            assert original.id == receipt.id, "a receipt has another event's cursor"
            assert (original.data != event.data) == receipt.duplicate, "a receipt is wrong"


def check_expectations(ledger, stored, replay):
    began_at = {event.data[0]: a.began_at for a in ledger for event in a.events}
    kept = {event.cursor for event in replay}
    for attempt in (attempt for attempt in ledger if attempt.expect):
        stream = [event for event in stored if selects(attempt.stream, event)]
        labels, label = [event.data[0] for event in stream], attempt.events[0].data[0]
        if label in labels:
            before = [OLDEST, *(event.cursor for event in stream)][labels.index(label)]
            follows = before == attempt.expect or (attempt.expect == OLDEST and before not in kept)
            assert follows, "an event does not follow the one that it expected"
        elif attempt.outcome == "conflict":
            later = [event.data[0] for event in stream if event.cursor > attempt.expect]
            is_overtaken = any(began_at[rival] < attempt.ended_at for rival in later)
            has_expired = attempt.expect != OLDEST and attempt.expect not in kept
            assert is_overtaken or has_expired, "a conflict was false"


def check_live(follower, stored, retains):
    """P5 and P6."""
    assert retains or not follower.expiries, "a cursor expired, though nothing is ever removed"
    due = [
        event
        for event in stored
        if selects(follower.filter, event)
        and not any(expiry.passes(event) for expiry in follower.expiries)
    ]
    compare("live delivery", follower.events, due, due)


def check_replay(filter, events, stored, replay, retains):
    """`events` were read before `replay`, so retention may have taken more since."""
    matching = [event for event in stored if selects(filter, event)]
    oldest = min(e.cursor for e in (*events[:1], *replay[:1])) if events or replay else "9"
    due = [event for event in matching if not retains or event.cursor >= oldest]
    compare("replay", events, matching, due)


def compare(what, events, allowed, due):
    cursors = [event.cursor for event in events]
    by_cursor = {event.cursor: event for event in allowed}
    assert cursors == sorted(set(cursors)), f"{what} repeated or went back"
    assert all(by_cursor.get(e.cursor) == e for e in events), f"{what} had an event too many"
    assert set(cursors) >= {event.cursor for event in due}, f"{what} missed an event"


def check_consumer(steps):
    """A consumer is opened at a position that it was given, and at none behind one it has had."""
    highest, given = None, set()
    for step, cursor in steps:
        if step == "opened" and highest:
            assert cursor == highest or cursor in given, "a consumer's position was lost"
            assert cursor >= highest, "a consumer's position went back"
        if step == "committing":
            given.add(cursor)
        else:
            highest = max(highest or cursor, cursor)
