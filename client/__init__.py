"""tidelog's Python API. What this module exports keeps working in every later release."""

from ..model.errors import (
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
    OutcomeUnknownError,
    SubscriptionNotFoundError,
    TidelogError,
    TooLargeError,
    UnregisteredEventTypeError,
    UnsupportedError,
    WriterQueueFullError,
)
from ..model.event import Event, Page, Receipt
from .bus import Bus, Subscription, connect
from .node import Node, start_node

__all__ = [
    "Bus",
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
    "Node",
    "NodeUnavailableError",
    "OutcomeUnknownError",
    "Page",
    "Receipt",
    "Subscription",
    "SubscriptionNotFoundError",
    "TidelogError",
    "TooLargeError",
    "UnregisteredEventTypeError",
    "UnsupportedError",
    "WriterQueueFullError",
    "connect",
    "start_node",
]
