"""Events and receipts, as programs see them."""

from typing import Any

from msgspec import Struct

Extensions = dict[str, str | bool | int | float]

DEFAULT_TYPE = "event"
PLACEMENT = ("channel", "cursor", "origin")
"""The extensions that say where an event is stored. A publish discards them."""


class Event(Struct):
    """A CloudEvents 1.0 event. `data` is any JSON value, or bytes.

    On publish, a missing `id` is generated, `source` is the node's name and `time` is now.
    `channel`, `cursor` and `origin` are set on events that were read.
    """

    data: Any = None
    id: str | None = None
    source: str | None = None
    type: str = DEFAULT_TYPE
    subject: str | None = None
    time: str | None = None
    datacontenttype: str | None = None
    extensions: Extensions = {}
    channel: str | None = None
    cursor: str | None = None
    origin: str | None = None


class Receipt(Struct, frozen=True, gc=False):
    """Proof that an event is on disk. A duplicate's receipt has the original's cursor."""

    id: str
    cursor: str
    duplicate: bool = False


class Page(Struct, frozen=True):
    """Some events, and the cursor to go on from. `truncated` means that more is waiting."""

    events: list[Event]
    cursor: str
    truncated: bool
