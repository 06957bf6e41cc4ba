"""Which events a read asks for."""

from msgspec import Struct
from starlette.requests import Request

from ...client.reading import make_filter, make_start
from ...model.consumers import check_consumer_name
from ...model.cursor import OLDEST, Cursor
from ...model.errors import InvalidConfigError
from ...transport.messages.client import Locate
from .parameters import count, is_set, moment_ms

SELECTING = ("after", "since", "last", "until", "latest", "consumer", "type", "subject")


class Selection(Struct, frozen=True):
    start: Locate
    until_ms: int | None = None
    """What arrived at this time or later is left out."""
    is_latest: bool = False
    consumer: str | None = None
    resumed: str | None = None
    """The id of the last thing that an earlier stream gave this client."""


def parse_selection(request: Request) -> Selection:
    query = request.query_params
    filter = make_filter(request.path_params["name"], query.getlist("type"), query.get("subject"))
    after, since, last = query.get("after"), query.get("since"), count(query, "last")
    if (is_latest := is_set(query, "latest")) and query.keys() & {"since", "last", "until"}:
        raise InvalidConfigError("latest does not go with since, last or until. Leave one out.")
    if (consumer := query.get("consumer")) is not None:
        check_consumer_name(consumer)
    if resumed := request.headers.get("last-event-id"):
        after, since, last = resumed, None, None
    if after not in (None, OLDEST):
        Cursor.parse(after)
    start = make_start(filter, after, since, last, OLDEST)
    return Selection(start, moment_ms(query, "until"), is_latest, consumer, resumed or None)
