"""The console's page, style and scripts.

They hold no data, and a browser needs them in order to ask for the token, so anyone may have them.
"""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

# The system's own table may call a script plain text, and a browser would then refuse it.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}

CONSOLE_PATHS = {
    "/" if file.name == "index.html" else f"/{file.name}": file
    for file in Path(__file__).with_name("console").iterdir()
    if file.suffix in _MEDIA_TYPES
}


def console_routes() -> list[Route]:
    return [_route(path, file) for path, file in CONSOLE_PATHS.items()]


def _route(path: str, file: Path) -> Route:
    """The file is read once, so that serving it takes no descriptor."""
    content = file.read_bytes()

    async def serve(request: Request) -> Response:
        return Response(content, media_type=_MEDIA_TYPES[file.suffix])

    return Route(path, serve)
