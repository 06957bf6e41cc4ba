"""One import, from opening the file to saying how far it got.

Invariant: rows are stored in order. After a failure, every row before the one that is named has
been stored, and none after it, unless the outcome is unknown.
"""

import os
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterator
from io import FileIO
from typing import TYPE_CHECKING

from msgspec import Struct

from ...model.errors import InvalidConfigError, OutcomeUnknownError, TidelogError, TooLargeError
from ...model.filter import check_channel
from ...model.settings import Settings
from ..terminal import progress_bar, say
from .content import CHUNK_BYTES, Content
from .events import read_events
from .options import Options
from .rows import BadRowError

if TYPE_CHECKING:
    from ...client import Bus, Publisher

Show = Callable[[float, float | None, str], None]


class Summary(Struct, frozen=True):
    published: int
    duplicates: int
    cursor: str | None


def import_file(bus: "Bus", channel: str, path: str, options: Options) -> Summary:
    """Publishes the rows of the file at `path`, or of standard input if that is `-`."""
    check_channel(channel)
    with _open(path) as file:
        status = os.fstat(file.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
        is_stream = size is None or path == "-" or path.startswith(("/dev/std", "/dev/fd/"))
        name = None if is_stream else os.path.basename(path).removesuffix(".gz")
        return _Import(bus.publisher(channel)).run(file, size, name, options)


def _open(path: str) -> FileIO:
    try:
        return FileIO(sys.stdin.fileno(), closefd=False) if path == "-" else FileIO(path)
    except OSError as error:
        raise InvalidConfigError(f"--file: cannot read {path}: {error.strerror}.") from None


class _Import:
    def __init__(self, out: "Publisher") -> None:
        self._out = out
        self._lines: deque[int] = deque()
        """The lines of the events that were sent, from event number `_forgotten` on."""
        self._forgotten = 0
        self._last_line = 0
        self._has_ids = True

    def run(self, file: FileIO, size: int | None, name: str | None, options: Options) -> Summary:
        out = self._out
        try:
            with progress_bar("importing") as show, out:
                content = Content(self._chunks(file, size, show))
                for line, event in read_events(content, name, options):
                    self._has_ids = event.id is not None
                    self._lines.append(line)
                    out.send(event)
        except BadRowError as error:
            raise error.kind(f"line {error.line}: {error} {self._account()}") from None
        except TidelogError as error:
            is_unknown = isinstance(error, OutcomeUnknownError)
            error.args = (f"line {self._next_line()}: {error} {self._account(is_unknown)}",)
            raise
        except MemoryError:
            cause = "the row needs more memory than this process may have. Split it, or allow more."
            raise TooLargeError(f"line {self._next_line()}: {cause} {self._account()}") from None
        except KeyboardInterrupt:
            say(f"interrupted at line {self._next_line()}. {self._account(is_unknown=True)}")
            raise
        return Summary(out.published, out.duplicates, out.cursor)

    def _chunks(self, file: FileIO, size: int | None, show: Show) -> Iterator[bytes]:
        done = 0
        while chunk := os.read(file.fileno(), CHUNK_BYTES):
            done += len(chunk)
            self._forget_stored_lines()
            show(done, size, f"{self._forgotten:,} events")
            yield chunk

    def _forget_stored_lines(self) -> None:
        stored = self._out.published + self._out.duplicates
        for _ in range(stored - self._forgotten):
            self._last_line = self._lines.popleft()
        self._forgotten = stored

    def _next_line(self) -> int:
        """The line of the first event that is not known to be stored."""
        self._forget_stored_lines()
        return self._lines[0] if self._lines else self._last_line + 1

    def _account(self, is_unknown: bool = False) -> str:
        published, duplicates = self._out.published, self._out.duplicates
        stored = "1 event was" if published == 1 else f"{published:,} events were"
        besides = f" ({duplicates:,} more already had been)" if duplicates else ""
        after = ", and some from there on may have been" if is_unknown else ""
        advice = self._advice(published + duplicates, is_unknown)
        return f"{stored} stored before it{besides}{after}. {advice}"

    def _advice(self, stored: int, is_unknown: bool) -> str:
        if not (stored or is_unknown):
            return "Running the import again is safe."
        if not self._has_ids:
            return (
                "Running the import again is not safe: rows from a stream have no ids, so they "
                "would be stored twice. Leave out those that were stored."
            )
        if stored > Settings().dedup_ids:
            return f"Running the import again is safe only if dedup_ids is over {stored:,}."
        return (
            "Running the import again, with the same file name and options, is safe while the "
            "node remembers their ids (dedup_ids)."
        )
