"""The broker's part of `status`."""

from collections.abc import Callable, Iterable
from itertools import islice

from ...model.dropped import kept
from ...model.filter import matches_any
from ...model.grants import RemoteClient
from ...model.listing import Rows, take_page
from ...model.status import ChannelStatus, Hole, NodeStatus, WaitStatus
from ...model.steps import Steps
from ...transport.messages.client import GetStatus, Status
from .committed import Committed
from .queue import Write
from .tasks import Task

_MAX_HOLES = 1000


def describe_waits(tasks: Iterable[Task], writes: Iterable[Write], now: float) -> list[WaitStatus]:
    # The link always waits for commits.
    waiting = [(t.name, t.wait.what, t.began_at) for t in tasks if t.wait and t.name != "follow"]
    waiting += [(write.proposal.name, write.waiting_for, write.arrived_at) for write in writes]
    kinds: dict[tuple[str, str], list[float]] = {}
    for name, what, since in waiting:
        kinds.setdefault((name, what), []).append(since)
    return [
        WaitStatus(name, what, len(times), round(now - min(times), 3))
        for (name, what), times in sorted(kinds.items())
    ]


def add_channels(
    status: NodeStatus, committed: Committed, request: GetStatus, client: RemoteClient | None
) -> Steps[Status]:
    def is_visible(channel: str) -> bool:
        # Counts would tell a client that is held to one subject about the others.
        return not client or (client.subject is None and matches_any(client.read, channel))

    more = False
    if request.channels:
        rows = _channel_rows(committed, request.after or "", is_visible)
        status.channels, more = yield from take_page(rows, request.after is not None)
    if not request.after:
        status.holes = yield from _holes(committed, is_visible)
    return Status(status, more)


def _channel_rows(
    committed: Committed, after: str, is_visible: Callable[[str], bool]
) -> Rows[ChannelStatus]:
    tallies, retention = committed.state.channels, committed.retention
    for names in committed.channels.after(after):
        for name in filter(is_visible, names):
            yield ChannelStatus(name, kept(tallies[name], retention.gone(name))[0])
        yield None


def _holes(committed: Committed, is_visible: Callable[[str], bool]) -> Steps[list[Hole]]:
    holes: list[Hole] = []
    for page in committed.state.holes.pages():
        visible = (span for span in page if is_visible(span[0]))
        for channel, origin_id, start, stop in islice(visible, _MAX_HOLES - len(holes)):
            name = committed.state.names.get(origin_id)
            holes.append(Hole(channel, f"{origin_id:016x}", start, stop - 1, stop - start, name))
        if len(holes) == _MAX_HOLES:
            break
        yield
    return holes
