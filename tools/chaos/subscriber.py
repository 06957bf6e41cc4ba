"""A client that holds one subscription through every fault, and keeps all that it is given."""

import threading

from ...client import NodeUnavailableError
from .channels import KEPT
from .events import delivery_of
from .history import Feed
from .member import Member

_PAGE_EVENTS = 250
_POLL_S = 0.25


class Subscriber:
    def __init__(self, member: Member, channel: str | None, rest_s: float) -> None:
        """One that rests whenever it has caught up falls out of the broker's window."""
        self._node, self._rest_s = member.name, rest_s
        self._subscription = member.bus.subscribe(channel or KEPT)
        self.feed = Feed(channel, [])
        self.heard: dict[str, str] = {}
        """For each channel, the label of the last event from another node."""

    def run(self, finish: threading.Event) -> None:
        """Returns once it has all that the node held when `finish` was set."""
        while True:
            is_last = finish.is_set()
            try:
                page = self._subscription.poll(_PAGE_EVENTS, _POLL_S)
            except NodeUnavailableError:
                if is_last:
                    raise
                continue
            for event in page.events:
                delivery = delivery_of(event)
                self.feed.deliveries.append(delivery)
                if event.origin != self._node:
                    self.heard[delivery.channel] = delivery.label
            if not page.truncated:
                if is_last:
                    return
                finish.wait(self._rest_s)
