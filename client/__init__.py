"""tidelog's Python API. What this module exports keeps working in every later release."""

from typing import TYPE_CHECKING

from ..model.errors import (
    ChannelFullError,
    ConflictError,
    CursorExpiredError,
    ForbiddenError,
    InvalidConfigError,
    InvalidCursorError,
    InvalidEventError,
    JournalCorruptError,
    JournalWriteFailedError,
    JournalWriteTimeoutError,
    LifecycleViolationError,
    NodeUnavailableError,
    NoReplyError,
    OutcomeUnknownError,
    SubscriptionNotFoundError,
    TidelogError,
    TooFewCopiesError,
    TooLargeError,
    UnregisteredEventTypeError,
    UnsupportedError,
    WriterQueueFullError,
)
from ..model.event import Event, Page, Receipt
from .bus import Bus, Subscription, connect
from .node import Node, start_node
from .publisher import Publisher

if TYPE_CHECKING:
    from .async_bus import AsyncBus, AsyncPublisher, AsyncSubscription, connect_async

__all__ = [
    "AsyncBus",
    "AsyncPublisher",
    "AsyncSubscription",
    "Bus",
    "ChannelFullError",
    "ConflictError",
    "CursorExpiredError",
    "Event",
    "ForbiddenError",
    "InvalidConfigError",
    "InvalidCursorError",
    "InvalidEventError",
    "JournalCorruptError",
    "JournalWriteFailedError",
    "JournalWriteTimeoutError",
    "LifecycleViolationError",
    "NoReplyError",
    "Node",
    "NodeUnavailableError",
    "OutcomeUnknownError",
    "Page",
    "Publisher",
    "Receipt",
    "Subscription",
    "SubscriptionNotFoundError",
    "TidelogError",
    "TooFewCopiesError",
    "TooLargeError",
    "UnregisteredEventTypeError",
    "UnsupportedError",
    "WriterQueueFullError",
    "connect",
    "connect_async",
    "start_node",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Importing asyncio would slow down every command.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import async_bus

        return getattr(async_bus, name)
