"""Who may use the service: whoever has the token, or without one, only this machine's programs.

A browser on this machine is no such program while it shows another site's page. That page can send
requests here, which `Origin` gives away, or point its own name at this address, which `Host` does.
Pages of an allowed origin count as programs: they too need the token, if there is one.
"""

import hmac
from collections.abc import Collection
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...model.errors import ForbiddenError
from .console_files import CONSOLE_PATHS
from .origins import is_preflight, preflight_reply, sharing_with
from .replies import describe, error_reply, json_reply

_PROTECTIONS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Vary": "Origin",
}
_OTHER_SITE = ForbiddenError(
    "this service does not answer that site's pages. Name the site with --allow-origin."
)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, token: bytes | None, origins: Collection[str]) -> None:
        self._app, self._token, self._origins = app, token, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_allowed = headers.get("origin") in self._origins
        added = _PROTECTIONS | sharing_with(headers["origin"]) if is_allowed else _PROTECTIONS

        async def send_protected(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(added)
            await send(message)

        reply = self._own_reply(scope["method"], scope["path"], headers, is_allowed)
        await (reply or self._app)(scope, receive, send_protected)

    def _own_reply(
        self, method: str, path: str, headers: Headers, is_allowed: bool
    ) -> Response | None:
        """None lets the request through."""
        if self._token is None and not _names_loopback(headers):
            remedy = "To reach it by another name, use --token-file."
            return error_reply(ForbiddenError(f"this service answers only to localhost. {remedy}"))
        if is_preflight(method, headers):  # A browser never sends the token with one.
            return preflight_reply(headers) if is_allowed else error_reply(_OTHER_SITE)
        if self._token is None:
            is_welcome = is_allowed or _is_from_here(headers, may_be_a_link=path == "/")
            return None if is_welcome else error_reply(_OTHER_SITE)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(token.strip().encode("latin-1"), self._token)
        if path in CONSOLE_PATHS or (scheme.lower() == "bearer" and is_right):
            return None
        error = ForbiddenError("send the token, in the header `Authorization: Bearer TOKEN`.")
        return json_reply(describe(error), 401, **{"WWW-Authenticate": "Bearer"})


def _names_loopback(headers: Headers) -> bool:
    try:
        return is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname)
    except ValueError:
        return False


def _is_from_here(headers: Headers, may_be_a_link: bool) -> bool:
    return headers.get("origin") in (None, f"http://{headers['host']}") and (
        may_be_a_link or headers.get("sec-fetch-site") in (None, "same-origin", "none")
    )
