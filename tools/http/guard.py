"""Who may use the service: whoever has the token, or without one, only this machine's programs.

A browser on this machine is no such program while it shows another site's page. That page can send
requests here, which `Origin` gives away, or point its own name at this address, which `Host` does.
"""

import hmac
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...model.errors import ForbiddenError
from .console_files import CONSOLE_PATHS
from .replies import describe, error_reply, json_reply

_PROTECTIONS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, token: bytes | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_protected(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_PROTECTIONS)
            await send(message)

        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send_protected)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        if self._token is None:
            if _is_from_here(headers, may_be_a_link=path == "/"):
                return None
            remedy = "To reach it by another name or from another site, use --token-file."
            return error_reply(ForbiddenError(f"this service answers only to localhost. {remedy}"))
        scheme, _, token = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(token.strip().encode("latin-1"), self._token)
        if path in CONSOLE_PATHS or (scheme.lower() == "bearer" and is_right):
            return None
        error = ForbiddenError("send the token, in the header `Authorization: Bearer TOKEN`.")
        return json_reply(describe(error), 401, **{"WWW-Authenticate": "Bearer"})


def _is_from_here(headers: Headers, may_be_a_link: bool) -> bool:
    host = headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname
    except ValueError:
        return False
    return (
        is_loopback(name)
        and headers.get("origin") in (None, f"http://{host}")
        and (may_be_a_link or headers.get("sec-fetch-site") in (None, "same-origin", "none"))
    )
