"""Puts the routes together, and serves them."""

import asyncio
import logging
import signal
import socket
import time
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ...actors.tuning import keep_no_large_buffers
from ...client import InvalidConfigError, TidelogError, UnsupportedError
from ...client.async_driver import AsyncDriver
from ...client.listings import list_channels
from ...client.protocol import Conversation
from ...model.settings import join_address, split_address
from ...transport.directory.layout import NodeDirectory
from ...transport.sockets.descriptors import raise_limit
from ...transport.sockets.targets import Local
from ...transport.sockets.unsent import limit_unsent
from ..common.terminal import say
from .browsing import Browsing
from .connection import Commons, InPieces
from .console_files import console_routes
from .consumers import Committing
from .door import Door
from .doorbell import Doorbell
from .feed import Pages
from .guard import Guard, is_loopback
from .limits import PIECE_BYTES, Limits
from .monitor import Monitor
from .origins import parse_origin
from .publishing import Publishing
from .reading import Reading
from .replies import describe, error_reply, json_reply

_BACKLOG = 4096
_LOG_INTERVAL_S = 10.0


def serve(
    directory: NodeDirectory,
    listen: str,
    token_file: str | None,
    limits: Limits | None = None,
    origins: tuple[str, ...] = (),
) -> None:
    allowed = frozenset(map(parse_origin, origins))
    directory.require()
    token = _read_token(token_file) if token_file else None
    limits = limits or Limits.for_descriptors(raise_limit())
    keep_no_large_buffers()
    listener = _listen(listen, may_be_public=token is not None)
    asyncio.run(_serve(directory, listener, token, allowed, limits))


async def _serve(
    directory: NodeDirectory,
    listener: socket.socket,
    token: bytes | None,
    origins: frozenset[str],
    limits: Limits,
) -> None:
    driver = AsyncDriver(Local(directory))
    conversation = Conversation(limits.turn_s, time.monotonic)
    doorbell = Doorbell(driver, conversation, limits.followers)
    pages = Pages(driver, conversation)
    publishing = Publishing(directory, limits.turn_s)
    monitor = Monitor(directory, lambda: driver.run(list_channels(conversation)))
    routes = _routes(
        publishing, Reading(pages, doorbell), Committing(pages), Browsing(pages), monitor
    )
    app = InPieces(Guard(routes, token, origins))
    # Its warnings are all about what some client sent, so a client could fill the log with them.
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_level="error", timeout_graceful_shutdown=10
    )
    config.load()
    logging.getLogger("uvicorn.error").addFilter(_Seldom())
    server = uvicorn.Server(config)
    door = Door(server, Commons(limits))
    # Once it has drained, uvicorn raises the signal again.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    say(f"serving http://{join_address(*listener.getsockname()[:2])}")
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(door.admit(listener))
        chores = tasks.create_task(door.sweep()), tasks.create_task(doorbell.watch())
        await server.serve(sockets=[])
        for chore in chores:
            chore.cancel()


class _Seldom(logging.Filter):
    """A fault that every request meets is logged now and then, and not for each of them."""

    _next_at = float("-inf")

    def filter(self, record: logging.LogRecord) -> bool:
        if is_due := time.monotonic() >= self._next_at:
            self._next_at = time.monotonic() + _LOG_INTERVAL_S
        return is_due


def _routes(
    publishing: Publishing,
    reading: Reading,
    committing: Committing,
    browsing: Browsing,
    monitor: Monitor,
) -> Starlette:
    async def channel(request: Request) -> Response:
        return await (publishing if request.method == "POST" else reading).handle(request)

    async def nameless(request: Request) -> Response:
        """A publisher could take a redirect to the listing for success."""
        raise HTTPException(404)

    routes = [
        Route("/channels", monitor.channels),
        Route("/channels/", nameless, methods=["GET", "POST"]),
        Route("/channels/{name}", channel, methods=["GET", "POST"]),
        Route("/consumers/{name}", committing.handle, methods=["POST"]),
        Route("/healthz", monitor.health),
        Route("/metrics", monitor.metrics),
        Route("/console.json", monitor.overview),
        Route("/console-events.json", browsing.stretch),
        Route("/console-event.json", browsing.event),
        *console_routes(),
    ]
    handled = (TidelogError, HTTPException, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _on_error))


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, TidelogError):
        reply = error_reply(error)
        # A refused reader's connection is wanted for others. A publisher may still be sending.
        if error.retryable and request.method == "GET":
            reply.headers["Connection"] = "close"
        return reply
    refusal = error if isinstance(error, HTTPException) else HTTPException(400)
    routes = "events are at /channels/NAME, for GET and POST. A commit is POST /consumers/NAME."
    body = describe(UnsupportedError(routes))
    return json_reply(body, refusal.status_code, **refusal.headers or {})


def _read_token(path: str) -> bytes:
    try:
        token = Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise InvalidConfigError(f"token-file: cannot read {path}: {error.strerror}.") from None
    if not (token and token.isascii() and token.decode().isprintable()):
        raise InvalidConfigError(f"token-file: {path} must hold one line of ASCII, the token.")
    return token


def _listen(listen: str, may_be_public: bool) -> socket.socket:
    try:
        host, port = split_address(listen)
        if not (is_loopback(host) or may_be_public):
            raise ValueError(f"others could reach {listen}, so it needs --token-file")
        address = "" if host == "*" else host, port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (ValueError, OSError) as error:
        raise InvalidConfigError(f"listen: {error}.") from None
    # Accepted connections inherit this. Without it, every small reply would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    # And without this, the kernel would keep megabytes for each client that does not read.
    limit_unsent(listener, 4 * PIECE_BYTES)
    listener.setblocking(False)
    return listener
