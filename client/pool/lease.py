"""Keeps a consumer to one pool at a time."""

import os
import time
from contextlib import suppress

from ...model.errors import TidelogError
from ...transport.messages.consumers import LEASE_S, Held, Hold
from ..driver import Driver
from ..protocol import Conversation

_RENEW_S = LEASE_S / 4
_TRY_S = 0.25


class Lease:
    def __init__(self, driver: Driver, consumer: str) -> None:
        self._driver = driver
        self._conversation = Conversation(_RENEW_S, time.monotonic)
        self._request = Hold(consumer, os.urandom(8).hex())
        self._granted_at = float("-inf")
        self._ask_at = 0.0
        self._is_ours = False

    def keep(self) -> bool:
        """Takes or renews it when that is due. While the node is away, the last answer stands."""
        if (now := time.monotonic()) >= self._ask_at:
            self._ask_at = now + _TRY_S
            try:
                flow = self._conversation.request(self._request, Held)
                self._is_ours = self._driver.run(flow).granted
            except TidelogError as error:
                if not error.retryable:
                    raise
            else:
                if self._is_ours:
                    self._granted_at, self._ask_at = now, now + _RENEW_S
        return self._is_ours

    def is_certain(self) -> bool:
        """Whether no other pool can have been given it by now."""
        return time.monotonic() < self._granted_at + LEASE_S

    def release(self) -> None:
        self._request.release = True
        with suppress(TidelogError):
            if self._is_ours:
                self._driver.run(self._conversation.request(self._request, Held))
