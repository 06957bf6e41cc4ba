"""What the reader of every format yields, and what becomes of a bad row."""

from collections.abc import Iterator
from io import FileIO

from ...model.errors import InvalidConfigError, InvalidEventError, TidelogError, TooLargeError
from ...model.limits import MAX_BATCH_BYTES
from ...model.units import format_size
from ..common.terminal import say

Rows = Iterator[tuple[int, bytes, bytes]]
"""The line that each row starts on, the row as one line of JSON, and the row as it was written."""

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


def not_text(text: bytes | bytearray) -> str | None:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        remedy = "Name the file's encoding, as in --encoding cp1251."
        return f"byte 0x{text[error.start]:02x} is not UTF-8. {remedy}"
    return None


class Rejects:
    """Takes the bad rows whose end is known. With no file, the first of them ends the import."""

    def __init__(self, file: FileIO | None = None) -> None:
        self.file, self.header, self.count = file, b"", 0

    def add(self, error: BadRowError, written: bytes) -> None:
        if not self.file:
            cause = f"{error} To go on past such rows, give --rejects PATH."
            raise BadRowError(error.line, cause, error.kind) from None
        rest = self.header + written.rstrip(b"\r\n") + b"\n"
        try:
            while rest:
                rest = rest[self.file.write(rest) :]
        except OSError as failure:
            raise InvalidConfigError(f"--rejects cannot be written: {failure.strerror}.") from None
        self.header, self.count = b"", self.count + 1
        say(f"line {error.line} is rejected: {error}")
