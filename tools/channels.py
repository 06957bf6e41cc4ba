"""`tidelog channel list`, whether the node runs or not."""

from msgspec import Struct

from ..client import connect
from ..model.policies import Priority, priority_of
from ..model.state import Tally
from ..transport.directory.config import load_roster
from ..transport.directory.layout import NodeDirectory
from .access import if_stopped, open_journal
from .tables import print_table
from .terminal import print_json


class InForce(Struct):
    priority: Priority


class ChannelRow(Struct):
    name: str
    events: int
    policy: InForce


def print_channels(directory: NodeDirectory, as_json: bool) -> None:
    counts, policies = _count_events(directory), load_roster(directory).policies
    rows = [
        ChannelRow(name, events, InForce(priority_of(name, policies) or "normal"))
        for name, events in sorted(counts.items())
    ]
    if as_json:
        print_json(rows)
        return
    columns = "channel", "events", "priority"
    print_table(columns, [(row.name, row.events, row.policy.priority) for row in rows])
    if policies:
        print()
        print_table(("pattern", "priority"), [(own.pattern, own.priority) for own in policies])


def _count_events(directory: NodeDirectory) -> dict[str, int]:
    with if_stopped(directory, needs_journal=False) as stopped:
        if not stopped:
            with connect(directory.path) as bus:
                return {own["name"]: own["events"] for own in bus.status()["channels"]}
        if not directory.has_journal():
            return {}
        with open_journal(directory) as journal:
            removed = journal.removed.channels
            return {
                name: tally.events - removed.get(name, Tally()).events
                for name, tally in journal.state.channels.items()
            }
