"""Keeps a consumer to one pool at a time."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ...model.errors import TidelogError
from ...model.ledger import Running
from ...transport.messages.consumers import LEASE_S, Held, Hold
from ..driver import Driver
from ..protocol import Conversation

_RENEW_S = LEASE_S / 4
_TRY_S = 0.25


@contextmanager
def for_now() -> Iterator[None]:
    """For a step that will be tried again: it is left undone if the node is away or busy."""
    try:
        yield
    except TidelogError as error:
        if not error.retryable:
            raise


class Lease:
    def __init__(self, driver: Driver, consumer: str) -> None:
        self.consumer, self.holder = consumer, os.urandom(8).hex()
        self._driver = driver
        self._conversation = Conversation(_RENEW_S, time.monotonic)
        self._granted_at = float("-inf")
        self._ask_at = 0.0
        self._is_ours = self._has_retries = False

    def keep(self, running: Callable[[], list[Running]] = list) -> bool:
        """Takes or renews it when that is due. While the node is away, the last answer stands."""
        if (now := time.monotonic()) >= self._ask_at:
            self._ask_at = now + _TRY_S
            with for_now():
                held = self._ask(Hold(self.consumer, self.holder, False, running(), self._is_ours))
                if held.granted:
                    self._granted_at, self._ask_at = now, now + _RENEW_S
                elif self._is_ours:
                    self._ask_at = now  # It may be free, for a pool that starts afresh.
                self._is_ours, self._has_retries = held.granted, held.has_retries
        return self._is_ours

    def is_certain(self) -> bool:
        """Whether no other pool can have been given it by now."""
        return time.monotonic() < self._granted_at + LEASE_S

    def take_news_of_retries(self) -> bool:
        """True once for each renewal at which dead letters were waiting to be run again."""
        has_retries, self._has_retries = self._has_retries, False
        return has_retries

    def release(self) -> None:
        with suppress(TidelogError):
            if self._is_ours:
                self._ask(Hold(self.consumer, self.holder, True))

    def _ask(self, request: Hold) -> Held:
        return self._driver.run(self._conversation.request(request, Held))
