"""A file's bytes as they arrive: unpacked, with no byte-order mark, and never UTF-16 or UTF-32."""

import codecs
import zlib
from collections import deque
from collections.abc import Iterator

from .rows import MAX_ROW_BYTES, BadRowError

CHUNK_BYTES = 1 << 16

_PREVIEW_BYTES = 16 * CHUNK_BYTES
_GZIP = b"\x1f\x8b"
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"BZh91AY": "compressed with bzip2. Unpack it first",
    b"PAR1\x15": "Parquet. Export it as JSON Lines or CSV",
}
# The mark of UTF-32 begins with that of UTF-16, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Content:
    """Read once, by chunk or by line, after any amount of looking ahead."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._unread = _plain(chunks)
        self._ahead: deque[bytes] = deque()

    def previews(self) -> Iterator[bytes]:
        """Ever more of the beginning. It waits for input only when asked for the next."""
        if self._ahead:
            yield b"".join(self._ahead)
        size = shown = sum(map(len, self._ahead))
        while size < _PREVIEW_BYTES and (chunk := next(self._unread, b"")):
            self._ahead.append(chunk)
            size += len(chunk)
            # Each preview is judged from its start, so a long line is not shown at every step.
            if size <= CHUNK_BYTES or size >= 2 * shown or chunk.endswith((b"\n", b"\r")):
                shown = size
                yield b"".join(self._ahead)
        if shown < size:
            yield b"".join(self._ahead)

    def chunks(self) -> Iterator[bytes]:
        while self._ahead:
            yield self._ahead.popleft()
        yield from self._unread

    def lines(self) -> Iterator[bytes]:
        """Each with its ending, which is LF, CRLF or CR."""
        for block in self.blocks():
            yield from block.splitlines(keepends=True)

    def blocks(self) -> Iterator[bytes]:
        """Whole lines, as many as have arrived. A line that is too long is a `LongLineError`."""
        partial = bytearray()
        for chunk in self.chunks():
            # A CR that ends a chunk may be half of a CRLF.
            if cut := max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1:
                block, partial = b"".join((partial, chunk[:cut])), bytearray()
                yield block
            partial += chunk[cut:]
            if len(partial) > MAX_ROW_BYTES:
                raise LongLineError
        block, partial = bytes(partial), bytearray()
        yield block


class LongLineError(Exception):
    """Only the reader knows which row the line belongs to."""


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def _plain(chunks: Iterator[bytes]) -> Iterator[bytes]:
    line = 1
    try:
        head = _head(chunks)
        chunks = _prepend(head, chunks)
        for chunk in _as_utf8(_gunzip(chunks) if head.startswith(_GZIP) else chunks):
            if chunk:
                yield chunk
                line += chunk.count(b"\n")
    except zlib.error as error:
        raise BadRowError(line, f"the gzip data is damaged ({error}). Fetch it again.") from None
    except UnicodeDecodeError as error:
        cause = f"the {error.encoding} text is damaged ({error.reason}). Save it as UTF-8."
        raise BadRowError(line, cause) from None
    except OSError as error:
        raise BadRowError(line, f"the file cannot be read: {error.strerror}.") from None


def _head(chunks: Iterator[bytes]) -> bytes:
    """Enough to hold any mark, unless a shorter line is waiting to be stored."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= 8 or b"\n" in head:
            break
    return head


def _prepend(head: bytes, chunks: Iterator[bytes]) -> Iterator[bytes]:
    yield head
    yield from chunks


def _gunzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    member = zlib.decompressobj(wbits=31)
    for packed in chunks:
        while packed:
            if member.eof:
                if not (packed := packed.lstrip(b"\0")):
                    break
                member = zlib.decompressobj(wbits=31)
            yield member.decompress(packed, CHUNK_BYTES)
            packed = member.unused_data if member.eof else member.unconsumed_tail
    yield member.flush()
    if not member.eof:
        raise zlib.error("it ends too soon")


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    head = _head(chunks)
    for magic, what in _OTHER_FILES.items():
        if head.startswith(magic):
            raise BadRowError(1, f"the file is {what}.")
    encoding = _wide_encoding(head)
    if encoding is None:
        yield from _prepend(head.removeprefix(codecs.BOM_UTF8), chunks)
        return
    decoder = codecs.getincrementaldecoder(encoding)(errors="surrogatepass")
    for chunk in _prepend(head, chunks):
        # A lone surrogate is passed on, for the reader to refuse with the right line number.
        yield decoder.decode(chunk).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    match [byte == 0 for byte in head[:4]]:
        case [False, True, False, True]:
            return "utf-16-le"
        case [True, False, True, False]:
            return "utf-16-be"
    return None
