"""A request's body. It is read only once there is room for all of it."""

from starlette.requests import Request

from ...model.errors import TooLargeError
from ...model.units import format_size
from .connection import Connection
from .limits import PIECE_BYTES


async def read_body(request: Request, most_bytes: int, weight: int = 1) -> bytes:
    """It takes `weight` times its size in room."""
    connection, headers = Connection.of(request.scope), request.headers
    declared = int(headers.get("content-length", 0))
    _check_size(declared, most_bytes)
    body, chunks = bytearray(), request.stream()

    async def read_piece() -> bool:
        """False at the end of the body."""
        goal = len(body) + PIECE_BYTES
        with connection.stalling():
            async for chunk in chunks:
                body.extend(chunk)
                _check_size(len(body), most_bytes)
                if len(body) > goal:
                    return True
        return False

    if declared > PIECE_BYTES or await read_piece():
        size = most_bytes if "transfer-encoding" in headers else declared
        await connection.hold(connection.commons.uploads, weight * size)
        while await read_piece():
            pass
    return bytes(body)


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise TooLargeError(f"a body holds at most {format_size(most_bytes)}. Send less.")
