"""`POST /channels/NAME`."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from ...client import connect, connect_async
from ...model.event import Event, Receipt
from ...model.limits import KIB
from ...transport.directory.layout import NodeDirectory
from .binding import PLAIN_PARAMETERS, is_structured, parse_request
from .bodies import read_body
from .limits import MAX_BODY_BYTES
from .parameters import ANY_EXTENSION, check_parameters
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
        check_parameters(query, (*PLAIN_PARAMETERS, ANY_EXTENSION, "expect", "ttl"))
        weight = _STRUCTURED_WEIGHT if is_structured(request.headers) else 1
        body = await read_body(request, MAX_BODY_BYTES, weight)
        expect, ttl = query.get("expect"), query.get("ttl")

        def publish_blocking() -> Response:
            parsed = parse_request(request.headers, query, body)
            receipts = self._blocking_bus.publish_many(
                channel, _events(parsed), expect=expect, ttl=ttl
            )
            return _reply(parsed, receipts)

        if len(body) > _LARGE_BYTES and is_structured(request.headers):
            async with self._large_turns:
                return await asyncio.to_thread(publish_blocking)
        parsed = parse_request(request.headers, query, body)
        receipts = await self._bus.publish_many(channel, _events(parsed), expect=expect, ttl=ttl)
        return _reply(parsed, receipts)


def _events(parsed: Event | list[Event]) -> list[Event]:
    return parsed if isinstance(parsed, list) else [parsed]


def _reply(parsed: Event | list[Event], receipts: list[Receipt]) -> Response:
    status = 200 if all(receipt.duplicate for receipt in receipts) else 201
    return json_reply(receipts if isinstance(parsed, list) else receipts[0], status)
