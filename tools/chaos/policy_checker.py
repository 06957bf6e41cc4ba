"""Judges the channels that lose events by design. Like `checker`, it is a pure function."""

from collections import Counter
from collections.abc import Iterator, Sequence

from .channels import STATE, alarms_of
from .checker import Entry, Finding, entries_of, only_what_was_published
from .history import Outcome, PolicyHistory, Publish, Violation, ViolationKind


def check_policies(
    ledger: Sequence[Publish], histories: Sequence[PolicyHistory]
) -> list[Violation]:
    entries = entries_of(ledger)
    acknowledged = [it for it in entries.values() if it.publish.outcome is Outcome.ACKNOWLEDGED]
    violations = []
    for history in histories:
        states = [delivery for delivery in history.left if delivery.channel == STATE]
        findings = [
            *only_what_was_published([*history.paged, *states], entries),
            *_every_alarm_once(history, acknowledged),
            *_latest_is_there(history, entries, acknowledged),
            *_same_latest(history, histories[0]),
            *_the_rest_is_gone(history),
        ]
        violations += [Violation(kind, history.node, detail) for kind, detail in findings]
    return violations


def _every_alarm_once(history: PolicyHistory, acknowledged: list[Entry]) -> Iterator[Finding]:
    """Those of a node further away wait for no peer on their way here."""
    awaited = {alarms_of(node) for node in (history.node, *history.peers)}
    paged = Counter(delivery.label for delivery in history.paged)
    for entry in acknowledged:
        if entry.publish.channel in awaited and entry.sent.label not in paged:
            detail = f"{entry.sent.label} was kept for this node's consumer, which never got it"
            yield ViolationKind.SPARED_REMOVED, detail
    for label in (label for label, count in paged.items() if count > 1):
        yield ViolationKind.DUPLICATED, f"the consumer got {label} more than once"


def _latest_is_there(
    history: PolicyHistory, entries: dict[str, Entry], acknowledged: list[Entry]
) -> Iterator[Finding]:
    """A publisher's last write to a subject can lose only to another publisher's, or to one of its
    own whose outcome is unknown, which may land late."""
    states = (it for it in acknowledged if it.publish.channel == STATE)
    lasts = {(it.publish.publisher, it.sent.subject): it for it in states}
    for (publisher, subject), last in lasts.items():
        latest = entries.get(history.latest.get(subject or "", ""))
        if latest is None or (
            (latest.publish.publisher, latest.publish.outcome) == (publisher, Outcome.ACKNOWLEDGED)
            and latest != last
        ):
            detail = f"{last.sent.label} is not the latest of {subject}, and nothing later is"
            yield ViolationKind.SPARED_REMOVED, detail


def _same_latest(history: PolicyHistory, first: PolicyHistory) -> Iterator[Finding]:
    if history.latest != first.latest:
        detail = f"its latest is {history.latest}, and that of {first.node} is {first.latest}"
        yield ViolationKind.DIVERGED, detail


def _the_rest_is_gone(history: PolicyHistory) -> Iterator[Finding]:
    if stale := [delivery for delivery in history.left if delivery.channel != STATE]:
        detail = f"{len(stale):,} events outlived their limits, such as {stale[0].label}"
        yield ViolationKind.NOT_REMOVED, detail
