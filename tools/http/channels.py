"""`POST` and `GET /channels/NAME`."""

import time
from collections.abc import AsyncIterator, Callable, Collection

from msgspec import Raw
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ...client import AsyncBus, AsyncSubscription, Page
from ...client.flows import seconds
from ...client.reading import BULK_EVENTS
from ...model.cloudevents import json_line, to_json
from ...model.cursor import OLDEST
from ...model.errors import InvalidConfigError, NodeUnavailableError, TidelogError, TooLargeError
from ...model.limits import MIB
from ...model.units import format_size
from .binding import PLAIN_PARAMETERS, parse_request
from .replies import describe, json_reply

_MAX_BODY_BYTES = 16 * MIB
_DEFAULT_LIMIT, _MAX_LIMIT = 100, 10_000
_MAX_WAIT_S = 60.0
_KEEP_ALIVE_S = 10.0
_SLICE_S = 1.0
_READ_PARAMETERS = ("after", "since", "last", "type", "subject", "limit", "timeout")


class Channels:
    def __init__(self, bus: AsyncBus, is_stopping: Callable[[], bool]) -> None:
        self._bus, self._is_stopping = bus, is_stopping

    async def handle(self, request: Request) -> Response:
        return await (self._publish if request.method == "POST" else self._read)(request)

    async def _publish(self, request: Request) -> Response:
        channel, query = request.path_params["name"], request.query_params
        _check_parameters(query, (*PLAIN_PARAMETERS, "expect"))
        parsed = parse_request(request.headers, query, await _read_body(request))
        events = parsed if isinstance(parsed, list) else [parsed]
        receipts = await self._bus.publish_many(channel, events, expect=query.get("expect"))
        status = 200 if all(receipt.duplicate for receipt in receipts) else 201
        return json_reply(receipts if isinstance(parsed, list) else receipts[0], status)

    async def _read(self, request: Request) -> Response:
        query = request.query_params
        _check_parameters(query, _READ_PARAMETERS)
        after, since, last = query.get("after"), query.get("since"), _count(query, "last")
        if resumed := request.headers.get("last-event-id"):
            after, since, last = resumed, None, None
        elif after is None and since is None and last is None:
            after = OLDEST
        limit, wait_s = _count(query, "limit"), seconds("timeout", query.get("timeout", 0))
        if limit == 0:
            raise InvalidConfigError("limit: it must be at least 1.")
        subscription = await self._bus.subscribe(
            request.path_params["name"],
            type=query.getlist("type"),
            subject=query.get("subject"),
            after=after,
            since=since,
            last=last,
            raw=True,
        )
        if "text/event-stream" in request.headers.get("accept", ""):
            unbuffered = {"X-Accel-Buffering": "no"}
            stream = self._stream(subscription, limit)
            return StreamingResponse(stream, 200, unbuffered, "text/event-stream")
        size = min(limit or _DEFAULT_LIMIT, _MAX_LIMIT)
        page = await self._poll(subscription, size, min(wait_s, _MAX_WAIT_S))
        events = [Raw(to_json(event)) for event in page.events]
        return json_reply({"events": events, "cursor": page.cursor, "truncated": page.truncated})

    async def _poll(self, events: AsyncSubscription, size: int, wait_s: float) -> Page:
        """In short waits, so that it does not hold up a shutdown."""
        deadline = time.monotonic() + wait_s
        while True:
            page = await events.poll(size, max(0.0, min(deadline - time.monotonic(), _SLICE_S)))
            if page.events or time.monotonic() >= deadline or self._is_stopping():
                return page

    async def _stream(self, events: AsyncSubscription, limit: int | None) -> AsyncIterator[bytes]:
        def comment(text: str) -> bytes:
            """Its id lets a client that has had no event yet resume from where it began."""
            return f": {text}\nid: {events.cursor}\n\n".encode()

        yield comment("connected")
        left = limit or 1 << 62
        while left and not self._is_stopping():
            try:
                page = await self._poll(events, min(left, BULK_EVENTS), _KEEP_ALIVE_S)
            except NodeUnavailableError:
                yield comment("waiting for the node")
                continue
            except TidelogError as error:
                yield b"event: error\ndata: %b\n\n" % json_line(describe(error))
                return
            left -= len(page.events)
            if not page.events:
                yield comment("nothing new")
            for event in page.events:
                yield b"id: %b\ndata: %b\n\n" % (str(event.cursor).encode(), to_json(event))


async def _read_body(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= _MAX_BODY_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_BODY_BYTES:
                break
    if max(declared, len(body)) > _MAX_BODY_BYTES:
        raise TooLargeError(f"a body holds at most {format_size(_MAX_BODY_BYTES)}. Send less.")
    return bytes(body)


def _check_parameters(query: QueryParams, known: Collection[str]) -> None:
    """A misspelt filter or id must not be passed over in silence."""
    for name in query:
        if name not in known:
            raise InvalidConfigError(f"{name!r:.80} is not a parameter. Use {', '.join(known)}.")


def _count(query: QueryParams, name: str) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 18):
        raise InvalidConfigError(f"{name}: {text!r:.40} is not a count.")
    return None if text is None else int(text)
