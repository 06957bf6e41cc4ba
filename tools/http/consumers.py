"""`POST /consumers/NAME`: a commit."""

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from ...client.reading import make_commit
from ...model.consumers import check_consumer_name
from ...model.errors import InvalidConfigError
from .bodies import read_body
from .feed import Pages
from .limits import PIECE_BYTES
from .parameters import check_parameters


class _Body(Struct, forbid_unknown_fields=True):
    cursor: str


class Committing:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages

    async def handle(self, request: Request) -> Response:
        check_parameters(request.query_params, ())
        check_consumer_name(name := request.path_params["name"])
        try:
            cursor = msgspec.json.decode(await read_body(request, PIECE_BYTES), type=_Body).cursor
        except (msgspec.DecodeError, UnicodeError) as error:
            remedy = 'Send {"cursor": "..."}, with the cursor of a page or an event.'
            raise InvalidConfigError(f"body: {error!s:.200}. {remedy}") from None
        await self._pages.commit(make_commit(name, cursor))
        return Response(status_code=204)
