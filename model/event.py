"""Events and receipts, as programs see them."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec import Struct, structs

from .data import as_builtins

if TYPE_CHECKING:
    import typing_extensions

    Data = typing_extensions.TypeVar("Data", default=Any)
    _Place = str
    """None until the event is stored, and so never on one that was read."""
else:
    Data, _Place = TypeVar("Data"), str | None

Extensions = dict[str, str | bool | int | float]

DEFAULT_TYPE = "event"
PLACEMENT = ("channel", "cursor", "origin")
"""The extensions that say where an event is stored. A publish discards them."""
CORRELATION, IN_REPLY_TO = "correlationid", "inreplyto"
"""The extensions that tie a reply to its request. Only the reply has the second."""

_NONE: Any = None


class Event(Struct, Generic[Data]):
    """A CloudEvents 1.0 event. `data` is any JSON value, or bytes.

    On publish, a missing `id` is generated, `source` is the node's name and `time` is now.
    `channel`, `cursor` and `origin` are set on events that were read.
    """

    data: Data = _NONE
    id: str | None = None
    source: str | None = None
    type: str = DEFAULT_TYPE
    subject: str | None = None
    time: str | None = None
    datacontenttype: str | None = None
    extensions: Extensions = {}
    channel: _Place = _NONE
    cursor: _Place = _NONE
    origin: _Place = _NONE

    def to_dict(self) -> dict[str, Any]:
        """Its attributes and extensions side by side, and `data`, with any model as a dict."""
        fields = structs.asdict(self)
        del fields["data"], fields["extensions"]
        return fields | self.extensions | {"data": as_builtins(self.data)}


class Receipt(Struct, frozen=True, gc=False):
    """Proof that an event is on disk. A duplicate's receipt has the original's cursor."""

    id: str
    cursor: str
    duplicate: bool = False


class Page(Struct, Generic[Data], frozen=True):
    """Some events, and the cursor to go on from. `truncated` means that more is waiting."""

    events: list[Event[Data]]
    cursor: str
    truncated: bool
