"""One import, from opening the file to saying how far it got.

Invariant: rows are stored in order. After a failure, every row before the one that is named has
been stored or rejected, and none after it has been stored, unless the outcome is unknown.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from io import FileIO
from select import select

from msgspec import Struct

from ...client import Bus
from ...model.errors import InvalidConfigError, OutcomeUnknownError, TidelogError, TooLargeError
from ...model.expiry import expiring
from ...model.filter import check_channel
from ...model.settings import Settings
from ..common.terminal import progress_bar, say
from .content import CHUNK_BYTES
from .events import read_events
from .options import Options
from .rows import BadRowError, Rejects
from .storing import Storing


class Summary(Struct, omit_defaults=True):
    published: int
    duplicates: int
    cursor: str | None
    rejected: int | None = None


def import_file(bus: Bus, channel: str, path: str, options: Options) -> Summary:
    """Publishes the rows of the file at `path`, or of standard input if that is `-`."""
    check_channel(channel)
    is_stream = path == "-" or path.startswith(("/dev/std", "/dev/fd/")) or not os.path.isfile(path)
    name = None if is_stream else os.path.basename(path).removesuffix(".gz")
    with (
        _open(0 if path == "-" else path, "rb") as file,
        _open(options.rejects, "ab") if options.rejects else nullcontext() as aside,
    ):
        if aside and os.path.sameopenfile(file.fileno(), aside.fileno()):
            raise InvalidConfigError("--rejects is the file to import. Name another.")
        # A file still has the rows that an earlier run rejected, but a stream does not.
        if aside and name and os.path.isfile(aside.name):
            aside.truncate(0)
        return _Import(bus, channel, options, Rejects(aside)).run(file, name)


def _open(path: str | int, mode: str) -> FileIO:
    try:
        return FileIO(path, mode, closefd=path != 0)
    except OSError as error:
        raise InvalidConfigError(f"cannot open {path}: {error.strerror}.") from None


class _Import:
    def __init__(self, bus: Bus, channel: str, options: Options, rejects: Rejects) -> None:
        self._options, self._rejects = options, rejects
        self._storing, self._has_ids = Storing(bus, channel, rejects), True

    def run(self, file: FileIO, name: str | None) -> Summary:
        storing = self._storing
        try:
            with progress_bar("importing") as show, storing:
                self._read(self._chunks(file, show), name)
        except BadRowError as error:
            raise error.kind(f"line {error.line}: {error} {self._account()}") from None
        except TidelogError as error:
            is_unknown = isinstance(error, OutcomeUnknownError)
            error.args = (f"line {storing.line}: {error} {self._account(is_unknown)}",)
            raise
        except MemoryError:
            cause = "the row needs more memory than this process may have. Split it, or allow more."
            raise TooLargeError(f"line {storing.line}: {cause} {self._account()}") from None
        except KeyboardInterrupt:
            say(f"interrupted at line {storing.line}. {self._account(is_unknown=True)}")
            raise
        rejected = self._rejects.count if self._rejects.file else None
        return Summary(storing.published, storing.duplicates, storing.cursor, rejected)

    def _chunks(self, file: FileIO, show: Callable[..., None]) -> Iterator[bytes]:
        done, size = 0, os.fstat(file.fileno()).st_size
        while chunk := os.read(file.fileno(), CHUNK_BYTES):
            done += len(chunk)
            show(done, size or None, f"{self._storing.published:,} events")
            yield chunk
            if not select([file], [], [], 0)[0]:
                self._storing.flush()

    def _read(self, chunks: Iterator[bytes], name: str | None) -> None:
        for line, event, written in read_events(chunks, name, self._options, self._rejects):
            if self._options.ttl is not None:
                event.extensions = expiring(event.extensions, self._options.ttl, time.time())
            self._has_ids = event.id is not None
            self._storing.add(line, event, written)

    def _account(self, is_unknown: bool = False) -> str:
        published, duplicates = self._storing.published, self._storing.duplicates
        stored = "1 event was" if published == 1 else f"{published:,} events were"
        besides = f" ({duplicates:,} more already had been)" if duplicates else ""
        after = ", and some from there on may have been" if is_unknown else ""
        if not (published or duplicates or is_unknown):
            advice = "safe"
        elif not self._has_ids:
            advice = "not safe: rows from a stream have no ids. Leave out those that were stored"
        elif published + duplicates > Settings().dedup_ids:
            advice = f"safe only if dedup_ids is over {published + duplicates:,}"
        else:
            advice = "safe with the same name and options, while the node has its ids (dedup_ids)"
        return f"{stored} stored before it{besides}{after}. Running the import again is {advice}."
