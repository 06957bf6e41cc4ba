"""Judges a finished run: a pure function of the ledger and of what the nodes delivered.

A publish whose outcome is unknown may be stored or not, and may land after its publisher has moved
on. If it is stored, then it is stored like any other: whole, once, and on every node.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from .channels import KEPT
from .history import Delivery, NodeHistory, Outcome, Publish, Sent, Violation, ViolationKind

Finding = tuple[ViolationKind, str]


class _Identity(NamedTuple):
    """What every try at publishing one event has in common."""

    publisher: str
    serial: int
    offset: int


class Entry(NamedTuple):
    """One event in the ledger."""

    publish: Publish
    offset: int

    @property
    def sent(self) -> Sent:
        return self.publish.events[self.offset]

    @property
    def identity(self) -> _Identity:
        return _Identity(self.publish.publisher, self.publish.serial, self.offset)


def entries_of(ledger: Sequence[Publish]) -> dict[str, Entry]:
    """By label."""
    return {
        sent.label: Entry(publish, offset)
        for publish in ledger
        for offset, sent in enumerate(publish.events)
    }


def check(ledger: Sequence[Publish], histories: Sequence[NodeHistory]) -> list[Violation]:
    entries = entries_of(ledger)
    acknowledged = {
        entry.identity: entry
        for entry in entries.values()
        if entry.publish.outcome is Outcome.ACKNOWLEDGED
    }
    anywhere = {delivery.label for history in histories for delivery in history.replay}

    violations = []
    if not acknowledged:
        detail = "no publish was acknowledged, so the run proves nothing"
        violations.append(Violation(ViolationKind.NOTHING_ACKNOWLEDGED, None, detail))
    for history in histories:
        known = [(it, entries[it.label]) for it in history.replay if it.label in entries]
        findings = [
            *only_what_was_published(history.replay, entries),
            *_all_that_was_acknowledged(history.node, known, acknowledged),
            *_each_once(known),
            *_whole_batches(known),
            *_publishers_in_order(known, acknowledged),
            *_replies_in_order(known),
            *_live_like_replay(history),
            *_converged(history.replay, anywhere),
        ]
        violations += [Violation(kind, history.node, detail) for kind, detail in findings]
    return violations


_Known = list[tuple[Delivery, Entry]]
"""A node's replay, beside the ledger's entry for each event."""


def only_what_was_published(replay: list[Delivery], entries: dict[str, Entry]) -> Iterator[Finding]:
    for delivery in replay:
        if (entry := entries.get(delivery.label)) is None:
            yield ViolationKind.NEVER_PUBLISHED, f"nobody published {_name(delivery)}"
            continue
        publish, sent = entry.publish, entry.sent
        if publish.outcome is Outcome.REJECTED:
            yield ViolationKind.REJECTED_SEEN, f"{_name(delivery)} was rejected: {publish.error}"
        expected = publish.channel, sent.id or delivery.id, sent.checksum
        if (delivery.channel, delivery.id, delivery.checksum) != expected:
            yield ViolationKind.ALTERED, f"{_name(delivery)} is not what was published"


def _all_that_was_acknowledged(
    node: str, known: _Known, acknowledged: dict[_Identity, Entry]
) -> Iterator[Finding]:
    stored = {entry.identity: delivery for delivery, entry in reversed(known)}
    for identity, entry in acknowledged.items():
        sent = entry.sent
        if (delivery := stored.get(identity)) is None:
            yield ViolationKind.LOST, f"{sent.label} was acknowledged, and is missing"
        elif entry.publish.node == node and delivery.cursor != sent.cursor:
            # This is how a loss shows once a peer has made it good.
            yield ViolationKind.CURSOR_MOVED, f"{_name(delivery)} had a receipt for {sent.cursor}"


def _each_once(known: _Known) -> Iterator[Finding]:
    firsts: dict[_Identity, Delivery] = {}
    for delivery, entry in known:
        if first := firsts.get(entry.identity):
            yield ViolationKind.DUPLICATED, f"{_name(delivery)} repeats {_name(first)}"
        else:
            firsts[entry.identity] = delivery


def _whole_batches(known: _Known) -> Iterator[Finding]:
    labels = [delivery.label for delivery, _ in known]
    judged: set[str] = set()
    for at, (delivery, entry) in enumerate(known):
        if delivery.label not in judged:
            batch = [sent.label for sent in entry.publish.events]
            judged.update(batch)
            if labels[at : at + len(batch)] != batch:
                yield ViolationKind.BATCH_BROKEN, f"the batch of {_name(delivery)} is not whole"


def _publishers_in_order(known: _Known, acknowledged: dict[_Identity, Entry]) -> Iterator[Finding]:
    highest: Counter[tuple[str, str]] = Counter()
    for delivery, entry in known:
        publish = entry.publish
        stream = publish.publisher, publish.channel
        if publish.serial >= highest[stream]:
            highest[stream] = publish.serial
        elif entry.identity in acknowledged:
            detail = f"{_name(delivery)} follows its publisher's later publish {highest[stream]}"
            yield ViolationKind.OUT_OF_ORDER, detail


def _replies_in_order(known: _Known) -> Iterator[Finding]:
    seen: set[str] = set()
    for delivery, entry in known:
        if (question := entry.publish.answers) and question not in seen:
            yield ViolationKind.REPLY_TOO_EARLY, f"{_name(delivery)} does not follow {question}"
        seen.add(delivery.label)


def _live_like_replay(history: NodeHistory) -> Iterator[Finding]:
    for feed in history.feeds:
        replay = (it for it in history.replay if feed.channel in (None, it.channel))
        for live, replayed in zip_longest(feed.deliveries, replay):
            if live != replayed:
                who = f"a subscriber to {feed.channel or KEPT}"
                detail = f"{who} got {_name(live)} where replay has {_name(replayed)}"
                yield ViolationKind.LIVE_DIFFERS, detail
                break


def _converged(replay: list[Delivery], anywhere: set[str]) -> Iterator[Finding]:
    if lacking := anywhere - {delivery.label for delivery in replay}:
        detail = f"it lacks {len(lacking):,} events that others hold, such as {min(lacking)}"
        yield ViolationKind.DIVERGED, detail


def _name(delivery: Delivery | None) -> str:
    return f"{delivery.label} at {delivery.cursor}" if delivery else "nothing"
