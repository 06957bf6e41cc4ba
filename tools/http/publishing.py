"""`POST /channels/NAME`. A body is read only once there is room for all of it."""

import asyncio
from collections.abc import Iterator
from itertools import islice

from starlette.requests import Request
from starlette.responses import Response

from ...client import AsyncBus
from ...model.errors import TooLargeError
from ...model.event import Event
from ...model.units import format_size
from .binding import PLAIN_PARAMETERS, is_batch, parse_request
from .connection import Connection
from .limits import MAX_BODY_BYTES, PIECE_BYTES
from .parameters import check_parameters
from .replies import json_reply

_BATCH_WEIGHT = 4
"""Parsed, a batch of small events takes several times the memory of its body."""
_PARSED_AT_ONCE = 500


class Publishing:
    def __init__(self, bus: AsyncBus) -> None:
        self._bus = bus

    async def handle(self, request: Request) -> Response:
        channel, query = request.path_params["name"], request.query_params
        check_parameters(query, (*PLAIN_PARAMETERS, "expect"))
        parsed = parse_request(request.headers, query, await _read_body(request))
        events = [parsed] if isinstance(parsed, Event) else await _gather(parsed)
        receipts = await self._bus.publish_many(channel, events, expect=query.get("expect"))
        status = 200 if all(receipt.duplicate for receipt in receipts) else 201
        return json_reply(receipts[0] if isinstance(parsed, Event) else receipts, status)


async def _gather(parsing: Iterator[Event]) -> list[Event]:
    events = list(islice(parsing, _PARSED_AT_ONCE))
    while more := list(islice(parsing, _PARSED_AT_ONCE)):
        events += more
        await asyncio.sleep(0)
    return events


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
        weight = _BATCH_WEIGHT if is_batch(headers) else 1
        await connection.hold(connection.commons.uploads, weight * most)
        while await read_piece():
            _check_size(len(body))
    _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"a body holds at most {format_size(MAX_BODY_BYTES)}. Send less.")
