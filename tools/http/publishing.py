"""`POST /channels/NAME`. A body is read only once there is room for all of it."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from ...client import connect, connect_async
from ...model.errors import TooLargeError
from ...model.event import Event, Receipt
from ...model.limits import KIB
from ...model.units import format_size
from ...transport.directory.layout import NodeDirectory
from .binding import PLAIN_PARAMETERS, is_structured, parse_request
from .connection import Connection
from .limits import MAX_BODY_BYTES, PIECE_BYTES
from .parameters import check_parameters
from .replies import json_reply
from .turns import Turns

_STRUCTURED_WEIGHT = 4
"""Taken apart, a body needs several times its own memory."""
_LARGE_BYTES, _LARGE_AT_ONCE = 256 * KIB, 2
"""Taking a larger one apart, and encoding its events, can last seconds. A thread does that."""


class Publishing:
    def __init__(self, directory: NodeDirectory, timeout_s: float) -> None:
        self._bus = connect_async(directory.path, timeout_s)
        self._blocking_bus = connect(directory.path, timeout_s)
        self._large_turns = Turns(_LARGE_AT_ONCE, "large CloudEvents bodies", timeout_s)

    async def handle(self, request: Request) -> Response:
        channel, query = request.path_params["name"], request.query_params
        check_parameters(query, (*PLAIN_PARAMETERS, "expect"))
        body, expect = await _read_body(request), query.get("expect")

        def publish_blocking() -> Response:
            parsed = parse_request(request.headers, query, body)
            receipts = self._blocking_bus.publish_many(channel, _events(parsed), expect=expect)
            return _reply(parsed, receipts)

        if len(body) > _LARGE_BYTES and is_structured(request.headers):
            async with self._large_turns:
                return await asyncio.to_thread(publish_blocking)
        parsed = parse_request(request.headers, query, body)
        return _reply(parsed, await self._bus.publish_many(channel, _events(parsed), expect=expect))


def _events(parsed: Event | list[Event]) -> list[Event]:
    return parsed if isinstance(parsed, list) else [parsed]


def _reply(parsed: Event | list[Event], receipts: list[Receipt]) -> Response:
    status = 200 if all(receipt.duplicate for receipt in receipts) else 201
    return json_reply(receipts if isinstance(parsed, list) else receipts[0], status)


async def _read_body(request: Request) -> bytes:
    connection, headers = Connection.of(request.scope), request.headers
    declared = int(headers.get("content-length", 0))
    _check_size(declared)
    body, chunks = bytearray(), request.stream()

    async def read_piece() -> bool:
        """False at the end of the body."""
        goal = len(body) + PIECE_BYTES
        with connection.stalling():
            async for chunk in chunks:
                body.extend(chunk)
                if len(body) > goal:
                    return True
        return False

    if declared > PIECE_BYTES or await read_piece():
        most = MAX_BODY_BYTES if "transfer-encoding" in headers else declared
        weight = _STRUCTURED_WEIGHT if is_structured(headers) else 1
        await connection.hold(connection.commons.uploads, weight * most)
        while await read_piece():
            _check_size(len(body))
    _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"a body holds at most {format_size(MAX_BODY_BYTES)}. Send less.")
