"""`tidelog publish --copies`, for a file."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ...client.driver import Driver
from ...client.flows import Flows, find_target
from ...client.protocol import Conversation, Flow
from ...model.cursor import Cursor
from ...model.event import Receipt
from ...model.version import VERSION
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.client import Hello, Welcome

_PATIENCE_S = 60.0
"""As long as `sync` waits, since a file is much more to carry than an event."""


@contextmanager
def copied(directory: NodeDirectory, url: str | None, channel: str, copies: int) -> Iterator[None]:
    """Ends once that many nodes have all that the block published to the channel."""
    if copies == 1:
        yield
        return
    flows = Flows(find_target(url, directory.path), _PATIENCE_S)
    conversation = flows.conversation
    with closing(Driver(flows.target)) as driver:
        driver.run(conversation.prepare_copies(copies))
        before = driver.run(_head(conversation))
        yield
        last = driver.run(_head(conversation))
        first = Cursor(min(before.seq + 1, last.seq), last.epoch)
        ends, deadline = [Receipt("", str(own)) for own in (first, last)], conversation.clock()
        if last.seq:
            driver.run(conversation.await_copies(channel, ends, copies, deadline + _PATIENCE_S))


def _head(conversation: Conversation) -> Flow[Cursor]:
    while not (head := (yield from conversation.request(Hello(VERSION), Welcome)).head):
        yield from conversation.pause(10, float("inf"))
    return head
