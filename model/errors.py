"""Every error that tidelog raises. Programs match on the class or its `code`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from .event import Receipt


class TidelogError(Exception):
    """The message gives the cause and the next step; `code` never changes."""

    code: ClassVar[str] = "error"
    retryable: ClassVar[bool] = False


class JournalWriteTimeoutError(TidelogError):
    """The disk took too long. Nothing was stored, and nothing will be delivered."""

    code = "journal_write_timeout"
    retryable = True


class JournalWriteFailedError(TidelogError):
    """The disk refused the write. Nothing was stored, and nothing will be delivered."""

    code = "journal_write_failed"
    retryable = True


class WriterQueueFullError(TidelogError):
    """Too much is waiting for the disk. Nothing was stored."""

    code = "writer_queue_full"
    retryable = True


class ChannelFullError(TidelogError):
    """Events that a policy spares fill a limit. Nothing was stored."""

    code = "channel_full"
    retryable = True


class InvalidEventError(TidelogError):
    """An event, a channel name or a filter is malformed.

    For an event that does not fit a reader's `model`, `cursor` is that event's.
    """

    code = "invalid_event"
    cursor: str | None = None

    def __init__(self, message: str, cursor: str | None = None) -> None:
        super().__init__(message)
        if cursor is not None:  # Or every such error over HTTP would carry a null.
            self.cursor = cursor


class TooLargeError(TidelogError):
    """An event or a batch is over its size limit."""

    code = "too_large"


class UnregisteredEventTypeError(TidelogError):
    """The catalog is strict, and does not list the type."""

    code = "unregistered_event_type"


class LifecycleViolationError(TidelogError):
    """The catalog lists the type as a draft, or as deprecated."""

    code = "lifecycle_violation"


class ForbiddenError(TidelogError):
    """The key is not listed, or was not granted this."""

    code = "forbidden"


class ConflictError(TidelogError):
    """What the call expected to find is not what the node holds."""

    code = "conflict"


class UnsupportedError(TidelogError):
    """A message or a record needs something that this release lacks."""

    code = "unsupported"


class NodeUnavailableError(TidelogError):
    """No node answered, and nothing can have been stored."""

    code = "node_unavailable"
    retryable = True


class OutcomeUnknownError(TidelogError):
    """The events may have been stored. Publishing the same `ids` again is safe."""

    code = "outcome_unknown"
    retryable = True

    def __init__(self, message: str, ids: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.ids = list(ids)


class TooFewCopiesError(TidelogError):
    """This node stored the events, and goes on offering them, but too few peers have them."""

    code = "too_few_copies"

    def __init__(self, message: str, receipts: Sequence["Receipt"] = (), copies: int = 1) -> None:
        super().__init__(message)
        self.receipts, self.copies = list(receipts), copies


class NoReplyError(TidelogError):
    """A request got no reply in time. It has expired, so no pool will begin it."""

    code = "no_reply"


class CursorExpiredError(TidelogError):
    """Events after the cursor are gone. Reading can resume after `oldest_available_cursor`."""

    code = "cursor_expired"

    def __init__(self, message: str, oldest_available_cursor: str = "0") -> None:
        super().__init__(message)
        self.oldest_available_cursor = oldest_available_cursor


class InvalidCursorError(TidelogError):
    """The cursor is malformed, or belongs to another history."""

    code = "invalid_cursor"

    def __init__(self, message: str, last_valid_cursor: str | None = None) -> None:
        super().__init__(message)
        self.last_valid_cursor = last_valid_cursor


class JournalCorruptError(TidelogError):
    """Stored bytes are damaged or missing. The message names the file and offset."""

    code = "journal_corrupt"


class SubscriptionNotFoundError(TidelogError):
    """The subscription was closed."""

    code = "subscription_not_found"


class InvalidConfigError(TidelogError):
    """A setting, a key or the directory cannot be used. The message names which."""

    code = "invalid_config"


ERRORS_BY_CODE = {error.code: error for error in TidelogError.__subclasses__()}
