"""Puts the routes together, and serves them."""

import signal
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from ...client import InvalidConfigError, TidelogError, UnsupportedError, connect_async
from ...model.settings import join_address, split_address
from ...transport.directory.layout import NodeDirectory
from ..terminal import say
from .channels import Channels
from .guard import CONSOLE_PATHS, Guard, is_loopback
from .monitor import Monitor
from .replies import describe, error_reply, json_reply

_CONSOLE = Path(__file__).with_name("console")
_NODE_TIMEOUT_S = 5.0


def serve(directory: NodeDirectory, listen: str, token_file: str | None) -> None:
    directory.require()
    token = _read_token(token_file) if token_file else None
    listener = _listen(listen, may_be_public=token is not None)
    app = Guard(_routes(directory, lambda: server.should_exit), token)
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=10
    )
    server: uvicorn.Server = uvicorn.Server(config)
    # Once it has drained, uvicorn raises the signal again.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    say(f"serving http://{join_address(*listener.getsockname()[:2])}")
    server.run([listener])


def _routes(directory: NodeDirectory, is_stopping: Callable[[], bool]) -> Starlette:
    channels = Channels(connect_async(directory.path, _NODE_TIMEOUT_S), is_stopping)
    monitor = Monitor(directory)
    routes = [
        Route("/channels/{name}", channels.handle, methods=["GET", "POST"]),
        Route("/healthz", monitor.health),
        Route("/metrics", monitor.metrics),
        Route("/console.json", monitor.overview),
        *(Route(path, _console_file) for path in CONSOLE_PATHS),
    ]
    handled = (TidelogError, HTTPException, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _on_error))


async def _console_file(request: Request) -> Response:
    return FileResponse(_CONSOLE / CONSOLE_PATHS[request.scope["path"]])


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, TidelogError):
        return error_reply(error)
    refusal = error if isinstance(error, HTTPException) else HTTPException(400)
    body = describe(UnsupportedError("events are at /channels/NAME, for GET and POST."))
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
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(("" if host == "*" else host, port), family=family)
    except (ValueError, OSError) as error:
        raise InvalidConfigError(f"listen: {error}.") from None
    # Accepted connections inherit this. Without it, every small reply would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
