"""The consumer that alarms wait for. It rests often, so that their channels fill."""

import threading

from ...client import OutcomeUnknownError, TidelogError
from .channels import ALARMS, PAGER
from .events import delivery_of
from .history import Delivery
from .member import Member

_PAGE_EVENTS = 250
_POLL_S = 0.25
_REST_S = 1.0


class Pager:
    def __init__(self, member: Member) -> None:
        self._subscription = member.bus.subscribe(ALARMS, consumer=PAGER)
        self.deliveries: list[Delivery] = []

    def run(self, finish: threading.Event) -> None:
        """Returns once it has committed all that the node held when `finish` was set."""
        while True:
            is_last = finish.is_set()
            try:
                page = self._subscription.poll(_PAGE_EVENTS, _POLL_S)
                self.deliveries += map(delivery_of, page.events)
                self._subscription.commit()
            except TidelogError as error:
                if is_last or not (error.retryable or isinstance(error, OutcomeUnknownError)):
                    raise
                continue
            if not page.truncated:
                if is_last:
                    return
                finish.wait(_REST_S)
