"""The broker's part of `status`."""

from itertools import islice

from ...model.filter import matches_any
from ...model.grants import RemoteClient
from ...model.state import Tally
from ...model.status import ChannelStatus, Hole, NodeStatus
from ...model.version import VERSION
from .committed import Committed
from .write_path import WritePath

_MAX_HOLES = 1000


def report(name: str, path: WritePath, client: RemoteClient | None) -> NodeStatus:
    status, committed = NodeStatus(name, VERSION), path.committed
    if committed is None:
        status.problems.append(path.problem or "the journal is not open yet")
    else:
        status.head = str(committed.head())
        status.problems += filter(None, (path.problem, committed.damage))
        _add_channels(status, committed, client)
    if client is None:
        status.queue_bytes, status.counters = path.queue.bytes, path.counters
    elif status.problems:
        status.problems = ["the node has a problem, which its owner can see"]
    status.healthy = not status.problems
    return status


def _add_channels(status: NodeStatus, committed: Committed, client: RemoteClient | None) -> None:
    def is_visible(channel: str) -> bool:
        # Counts would tell a client that is held to one subject about the others.
        return not client or (client.subject is None and matches_any(client.read, channel))

    expired = committed.retained.removed.channels
    status.channels = [
        ChannelStatus(channel, tally.events - expired.get(channel, Tally()).events)
        for channel, tally in sorted(committed.state.channels.items())
        if is_visible(channel)
    ]
    status.holes = [
        Hole(channel, f"{origin:016x}", start, stop - 1, stop - start)
        for channel, origin, start, stop in islice(committed.state.holes.on(is_visible), _MAX_HOLES)
    ]
