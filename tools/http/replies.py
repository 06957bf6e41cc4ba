"""JSON replies, and the status that fits each error."""

from starlette.responses import Response

from ...model.cloudevents import json_line
from ...model.errors import TidelogError

_STATUSES = {
    "invalid_event": 400,
    "invalid_cursor": 400,
    "invalid_config": 400,
    "forbidden": 403,
    "subscription_not_found": 404,
    "conflict": 409,
    "cursor_expired": 410,
    "too_large": 413,
    "unsupported": 415,
    "unregistered_event_type": 422,
    "lifecycle_violation": 422,
    "writer_queue_full": 429,
    "journal_write_timeout": 503,
    "journal_write_failed": 503,
    "node_unavailable": 503,
    "outcome_unknown": 504,
    "channel_full": 507,
}


def json_reply(value: object, status: int = 200, **headers: str) -> Response:
    return Response(json_line(value) + b"\n", status, headers, "application/json")


def describe(error: TidelogError) -> dict[str, object]:
    """The code, the message, and whatever else the error carries, such as a cursor."""
    carried = {name: value for name, value in vars(error).items() if not name.startswith("_")}
    return {"code": error.code, "message": str(error), "retryable": error.retryable, **carried}


def error_reply(error: TidelogError) -> Response:
    reply = json_reply(describe(error), _STATUSES.get(error.code, 500))
    if error.retryable:
        reply.headers["Retry-After"] = "1"
    return reply
