"""Other sites whose pages may use the service, and the CORS headers that tell a browser so."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response

from ...model.errors import InvalidConfigError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:[0-9]+)?/?", re.IGNORECASE)
_USUAL_PORTS = {"http": 80, "https": 443}
_PREFLIGHT_LIFE_S = 600


def parse_origin(text: str) -> str:
    """As a browser writes it in `Origin`, since any other spelling would never match."""
    with suppress(ValueError):
        if match := _ORIGIN.fullmatch(text):
            url, host = urlsplit(text), match[1].lower().encode("idna").decode()
            port = "" if url.port in (None, _USUAL_PORTS.get(url.scheme)) else f":{url.port}"
            return f"{url.scheme}://{host}{port}"
    raise InvalidConfigError(
        f"allow-origin: {text!r:.200} is not an origin. Name each site by its scheme, host and "
        "port, with no path and no '*', as in https://shop.example or http://localhost:3000."
    )


def sharing_with(origin: str) -> dict[str, str]:
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "Retry-After"}


def is_preflight(method: str, headers: Headers) -> bool:
    return method == "OPTIONS" and "access-control-request-method" in headers


def preflight_reply(headers: Headers) -> Response:
    """Any header may be sent, because any `ce-` header may be an extension."""
    leave = {
        "Access-Control-Allow-Methods": "GET, HEAD, POST",
        "Access-Control-Allow-Headers": headers.get("access-control-request-headers", ""),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": str(_PREFLIGHT_LIFE_S),
    }
    return Response(None, 204, leave)
