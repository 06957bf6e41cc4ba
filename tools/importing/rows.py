"""What the reader of every format yields, and what it raises."""

from collections.abc import Iterator

from ...model.errors import InvalidEventError, TidelogError, TooLargeError
from ...model.limits import MAX_BATCH_BYTES
from ...model.units import format_size

Rows = Iterator[tuple[int, bytes]]
"""The line that each row starts on, and the row as one line of valid JSON."""

MAX_ROW_BYTES = MAX_BATCH_BYTES * 3 // 2
"""As it is written in the file, where Base64 or indentation makes it longer than its event."""


class BadRowError(Exception):
    """Ends an import, which reports it as a `kind` once it knows how much was stored."""

    def __init__(self, line: int, cause: str, kind: type[TidelogError] = InvalidEventError) -> None:
        super().__init__(cause)
        self.line, self.kind = line, kind


def too_long(line: int) -> BadRowError:
    cause = f"the row is over {format_size(MAX_BATCH_BYTES)}, more than any event holds. Split it."
    return BadRowError(line, cause, TooLargeError)


def not_utf8(line: int, error: UnicodeDecodeError) -> BadRowError:
    return BadRowError(
        line,
        f"byte 0x{error.object[error.start]:02x} is not UTF-8, so the file's encoding may be a "
        "Windows code page. Save it as UTF-8, or convert it with iconv.",
    )
