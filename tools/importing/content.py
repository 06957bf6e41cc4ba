"""A file's text as it arrives: unpacked, as UTF-8, and without the lines that are skipped.

Bytes that are not text pass through unchanged, so that the reader can name their row.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .rows import MAX_ROW_BYTES, BadRowError

CHUNK_BYTES = 1 << 16

_PREVIEW_BYTES = 16 * CHUNK_BYTES
_LINE_END = re.compile(rb"\r\n?|\n")
_PACKED = b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\xfd7zXZ", b"(\xb5/\xfd", b"BZh91AY", b"PAR1\x15"


class Content(io.RawIOBase):
    """Chunks as a file, which is read once, after any amount of looking ahead."""

    def __init__(self, chunks: Iterator[bytes], first_line: int = 1) -> None:
        self.first_line = first_line
        self._unread, self._ahead = filter(None, _after(first_line - 1, chunks)), b""

    def preview(self, is_enough: Callable[[bytes], bool]) -> bytes:
        """The beginning. It waits for more, up to a bound, only while that is not enough."""
        chunk = ahead = self._ahead
        # Each is judged from its start, so a long line is not shown at every step.
        while not ((len(ahead) < CHUNK_BYTES or _LINE_END.search(chunk)) and is_enough(ahead)):
            if len(ahead) >= _PREVIEW_BYTES or not (chunk := next(self._unread, b"")):
                break
            self._ahead = ahead = ahead + chunk
        return ahead

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        ahead = self._ahead or next(self._unread, b"")
        size = min(len(buffer), len(ahead))
        buffer[:size], self._ahead = ahead[:size], ahead[size:]
        return size

    def lines(self) -> Iterator[bytes]:
        """Each with its LF, CRLF or CR. One of over `MAX_ROW_BYTES` is cut just past that."""
        # Only a text file knows all three endings, and Latin-1 gives every byte back.
        file = io.TextIOWrapper(io.BufferedReader(self), "latin-1", newline="")
        return iter(lambda: file.readline(MAX_ROW_BYTES + 1).encode("latin-1"), b"")


def as_utf8(chunks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    line = 1
    try:
        content = Content(chunks)
        if content.preview(_holds_any_mark).startswith(b"\x1f\x8b"):
            file = gzip.GzipFile(fileobj=io.BufferedReader(content))
            content = Content(iter(partial(file.read1, CHUNK_BYTES), b""))
        if (head := content.preview(_holds_any_mark)).startswith(_PACKED):
            cause = "the file is a zip archive or the like, a spreadsheet or Parquet."
            raise BadRowError(1, f"{cause} Unpack it, save it as CSV, or give --format bytes.")
        # A byte-order mark outranks the flag. One stray NUL does not make a file UTF-16.
        found = json.detect_encoding(head)
        if found in ("utf-8-sig", "utf-16", "utf-32") or not encoding:
            encoding = "utf-8" if found.endswith("e") and head[:4].count(0) < 2 else found
        chunks = iter(partial(content.read, CHUNK_BYTES), b"")
        for text in codecs.iterdecode(chunks, encoding, "surrogateescape"):
            yield text.encode(errors="surrogateescape")
            line += text.count("\n")
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise BadRowError(line, f"the gzip data is damaged ({error}). Fetch it again.") from None
    except UnicodeError as error:
        cause = f"the text is damaged here or below ({error}), or needs another --encoding."
        raise BadRowError(line, cause) from None
    except OSError as error:
        raise BadRowError(line, f"the file cannot be read: {error.strerror}.") from None


def _holds_any_mark(head: bytes) -> bool:
    return len(head) >= 8 or b"\n" in head


def _after(lines: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    may_be_in_crlf = False
    for chunk in chunks:
        rest = chunk.removeprefix(b"\n") if may_be_in_crlf else chunk
        if lines:
            *skipped, rest = _LINE_END.split(rest, lines)
            lines -= len(skipped)
        may_be_in_crlf = chunk.endswith(b"\r") and not rest
        if not lines:
            yield rest
