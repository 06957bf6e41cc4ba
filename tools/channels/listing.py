"""`tidelog channel list`, whether the node runs or not."""

from collections.abc import Iterator

from ...actors.reader.counting import count_events
from ...client.listings import list_channels
from ...journal.journal import Journal
from ...journal.replay import Replay
from ...model.channels import ChannelRow, Waiting
from ...model.grants import Roster
from ...model.policies import Policy, Rule, Rules
from ...model.steps import finish
from ...model.taken import Takers
from ...model.units import format_duration, format_exact_size, format_size
from ...transport.directory.config import load_roster
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.internal.reader import CountEvents
from ..common.access import converse, if_stopped, open_journal, open_replay
from ..common.tables import print_table
from ..common.terminal import print_json

_NAMED = 3


def print_channels(directory: NodeDirectory, as_json: bool) -> None:
    with if_stopped(directory, needs_journal=False) as stopped:
        roster, rows = load_roster(directory), list[ChannelRow]()
        if not stopped:
            rows = converse(directory, list_channels)
        elif directory.has_journal():
            with open_journal(directory) as journal:
                rows = _rows(journal, open_replay(directory, journal), roster)
    if as_json:
        print_json(rows)
        return
    columns = "channel", "events", "size", "policy", "waiting", "for", "dropped untaken"
    print_table(columns, map(_cells, rows))
    if roster.policies:
        print()
        print_table(
            ("pattern", "policy"), [(own.pattern, [*_words(own)]) for own in roster.policies]
        )


def _rows(journal: Journal, replay: Replay, roster: Roster) -> list[ChannelRow]:
    rules, takers, counted = Rules(roster.policies), Takers(roster.peers, journal.state), []
    for name, tally in sorted(journal.state.channels.items()):
        claims = takers.awaited(name, rule := rules.of(name))
        counted.append(Waiting(name, tally, journal.history.gone(name), rule, claims))
    floor = journal.removed.head
    readers = [(filter, max(seq, floor)) for own in counted for filter, seq in own.readers]
    counts = finish(count_events(replay, CountEvents(readers, journal.state.head))).each()
    for waiting in counted:
        waiting.fill(counts)
    return [waiting.row for waiting in counted]


def _cells(row: ChannelRow) -> tuple[object, ...]:
    behind = sorted(row.waiting_for, key=lambda who: -row.waiting_for[who])
    whom = ", ".join(behind[:_NAMED])
    if others := behind[_NAMED:]:
        whom += f" and {len(others):,} more"
    words = [word for word in _words(row.policy) if word != "priority=normal"]
    return (
        row.name,
        row.events,
        format_size(row.bytes),
        words,
        row.waiting,
        whom or None,
        row.dropped_untaken,
    )


def _words(policy: Policy | Rule) -> Iterator[str]:
    fields = {
        "priority": policy.priority,
        "age": policy.age and format_duration(policy.age),
        "size": policy.size and format_exact_size(policy.size).replace(" ", ""),
        "until-peer": ",".join(policy.until_peer),
        "until-consumer": ",".join(policy.until_consumer),
    }
    yield from (f"{name}={value}" for name, value in fields.items() if value)
    if policy.latest:
        yield "latest"
    elif policy.latest is not None and isinstance(policy, Policy):
        yield "no-latest"
