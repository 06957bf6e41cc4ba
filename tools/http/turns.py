"""Lets only a few requests do some costly thing at one time. The others wait, but not for long."""

import asyncio

from ...model.errors import NodeUnavailableError


class Turns:
    def __init__(self, at_once: int, what: str, timeout_s: float) -> None:
        self._free, self._timeout_s = asyncio.Semaphore(at_once), timeout_s
        self._refusal = (
            f"the service handles {at_once} {what} at a time, and this one's turn did not come in "
            f"{timeout_s:g}s. Try again, or see `tidelog status`."
        )

    async def __aenter__(self) -> None:
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._free.acquire()
        except TimeoutError:
            raise NodeUnavailableError(self._refusal) from None

    async def __aexit__(self, *_: object) -> None:
        self._free.release()
