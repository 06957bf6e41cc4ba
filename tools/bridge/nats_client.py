"""nats-py's client for one connection, with its failures put in the core's terms."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import nats.errors
import nats.js.errors
from nats.aio.client import Client

from ...model.errors import ForbiddenError
from .servers import Server
from .system import OutageError

PATIENCE_S = 5.0
FAILURES = (OSError, TimeoutError, nats.errors.Error)
_NO_ANSWER = (nats.errors.NoRespondersError, nats.js.errors.NoStreamResponseError, TimeoutError)
_NO_LEADER = 10008


def outage(code: int | None, description: object) -> OutageError:
    """For an error that JetStream has answered with."""
    return OutageError(
        f"{description}. It may lack a quorum" if code == _NO_LEADER else description
    )


class _LenientClient(Client):
    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes
    ) -> None:
        """A stream keeps any subject and headers, and nats-py stops reading at malformed ones."""
        if reply:
            subject = subject.decode(errors="replace").encode()
            headers = headers and b"NATS/1.0\r\n" + headers.partition(b"\r\n")[2]
        await super()._process_msg(sid, subject, reply, data, headers)


class NatsClient:
    def __init__(self, server: Server, domain: str | None) -> None:
        self.server, self.nats = server, _LenientClient()
        self.api = f"$JS.{domain}.API" if domain else "$JS.API"
        self.jetstream = self.nats.jetstream(prefix=self.api, timeout=PATIENCE_S)
        self.reported: Exception | None = None
        """The client hands a refusal to its error callback, and not to whoever waits."""
        self._failed = asyncio.Event()

    async def connect(self, **options: Any) -> None:
        async def on_error(error: Exception) -> None:
            self.reported = error
            self._failed.set()

        async def on_closed() -> None:
            self._failed.set()

        await self.nats.connect(
            str(self.server),
            name="tidelog bridge",
            allow_reconnect=False,  # The client's own buffer could put a resend out of order.
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            ping_interval=20,
            error_cb=on_error,
            closed_cb=on_closed,
            **options,
        )
        self.reported = None
        self._failed.clear()

    async def close(self) -> None:
        if not self._failed.is_set():
            await self.nats.flush()
        await self.nats.close()

    async def watch(self) -> None:
        await self._failed.wait()
        raise self.translate(self.nats.last_error or nats.errors.ConnectionClosedError())

    def translate(self, error: BaseException) -> Exception:
        error = self.reported or error
        if "violation" in str(error).lower():
            return ForbiddenError(f"{self.server} refused the credentials or the subject: {error}.")
        if isinstance(error, _NO_ANSWER) and self.nats.is_connected:
            return OutageError(
                "JetStream does not answer. It may lack a quorum, be turned off, "
                "or have another --domain"
            )
        if isinstance(error, nats.js.errors.APIError):
            return outage(error.err_code, error.description or error)
        return OutageError(str(error) or type(error).__name__)

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise self.translate(error) from None
