"""`tidelog channel set`. A name that fits nobody is allowed, since its peer may be added later."""

from collections.abc import Iterator
from contextlib import suppress

from ...model.errors import TidelogError
from ...model.filter import Filter, may_overlap
from ...model.grants import Peer
from ...model.policies import EVERYONE, Policy
from ...transport.directory.config import load_roster
from ...transport.directory.edits import set_policy
from ...transport.directory.layout import NodeDirectory
from ..common.terminal import say

_FOR_EVER = "so these events are kept until"


def set_channel(directory: NodeDirectory, pattern: str, fields: dict[str, object]) -> None:
    set_policy(directory, pattern, **fields)
    say(f"set the policy of {pattern}")
    roster = load_roster(directory)
    for policy in (own for own in roster.policies if own.pattern == pattern):
        for doubt in (
            *_doubts_of_peers(policy, roster.peers),
            *_doubts_of_consumers(directory, policy),
        ):
            say(f"warning: {doubt}")


def _doubts_of_peers(policy: Policy, peers: tuple[Peer, ...]) -> Iterator[str]:
    sent = {own.name: any(may_overlap(policy.pattern, p) for p in own.send) for own in peers}
    for name in policy.until_peer:
        if name == EVERYONE:
            if not any(sent.values()):
                yield f"no listed peer is sent {policy.pattern}, {_FOR_EVER} one is, and has them"
        elif name not in sent:
            yield f"no peer named {name} is listed, {_FOR_EVER} one is, and has them"
        elif not sent[name]:
            yield f"peer {name} is not sent {policy.pattern}, {_FOR_EVER} it is"


def _doubts_of_consumers(directory: NodeDirectory, policy: Policy) -> Iterator[str]:
    if not policy.until_consumer or (channels := _consumers(directory)) is None:
        return
    reads = {
        name: any(may_overlap(policy.pattern, own) for own in Filter(channel).patterns)
        for name, channel in channels.items()
    }
    for name in policy.until_consumer:
        if name == EVERYONE:
            if not any(reads.values()):
                yield f"no consumer reads {policy.pattern}, {_FOR_EVER} one has"
        elif name not in reads:
            yield f"there is no consumer named {name}, {_FOR_EVER} one has read them"
        elif not reads[name]:
            yield f"consumer {name} reads only {channels[name]}, so these events are kept for ever"


def _consumers(directory: NodeDirectory) -> dict[str, str] | None:
    """The channel that each reads. None if that cannot be told."""
    from ...client.listings import list_consumers
    from ...model.consumers import consumers_after
    from ..common.access import converse, if_stopped, open_journal

    with suppress(TidelogError), if_stopped(directory, needs_journal=False) as stopped:
        if not stopped:
            return {own.name: own.channel for own in converse(directory, list_consumers)}
        if not directory.has_journal():
            return {}
        with open_journal(directory) as journal:
            return {name: own.filter.channel for name, own in consumers_after(journal.state, None)}
    return None
