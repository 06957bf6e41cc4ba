"""A table's lines, as the `csv` module is given them.

That module builds a whole row before anyone can look at it, so a row's bounds are kept here.
"""

import re
from collections.abc import Iterator

from ...model.errors import TooLargeError
from ...model.limits import MAX_BATCH_BYTES
from ...model.units import format_size
from ..terminal import say
from .content import Content, LongLineError, count_lines
from .csv_layout import Layout
from .rows import MAX_ROW_BYTES, BadRowError, not_utf8, too_long

MAX_CELLS = MAX_BATCH_BYTES // 8
"""With a name for each, more would not fit in any event."""
_SUSPECT_LINES = 1000
# Western words have an accent here and there. Other scripts leave ASCII for whole words, and the
# last two choices are Central European letters, which Windows-1252 would show as signs in a word.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\xc0-\xff]{3}|[\x81\x8d\x8f\x90\x9d]"
    rb"|[a-z][\xa3\xa5\xb3\xb9\xbe\xbf][a-z]|[\xa3\xaf][a-z\xf3]"
)


class Text:
    """Lines of UTF-8, or else of Windows-1252, in which spreadsheets often save CSV."""

    def __init__(self, content: Content, layout: Layout) -> None:
        self.line, self.row_line = 0, layout.lines_above + 1
        self._content, self._layout = content, layout
        self._row_bytes = self._row_cells = 0
        self._has_doubted_a_quote = False
        self._encoding: str | None = None
        """Settled by the first line that is not ASCII."""

    def start_row(self) -> None:
        self.row_line, self._row_bytes, self._row_cells = self.line + 1, 0, 0

    def too_long(self) -> BadRowError:
        if self.line <= self.row_line:
            return too_long(self.row_line)
        cause = (
            f"a quote is unclosed, or its row is over {format_size(MAX_BATCH_BYTES)}: it runs on "
            f'past line {self.line}. Inside a quoted cell, write " as "".'
        )
        return BadRowError(self.row_line, cause, TooLargeError)

    def __iter__(self) -> Iterator[str]:
        try:
            for block in self._content.blocks():
                if self.line >= self.row_line and _is_plain(block):
                    # All of it is inside one cell. An unclosed quote is soon found this way.
                    self.line += count_lines(block)
                    self._measure(block, is_quoted=True)
                    yield block.decode()
                else:
                    yield from self._lines(block)
        except LongLineError:
            self.line += 1
            raise self.too_long() from None

    def _lines(self, block: bytes) -> Iterator[str]:
        for line in block.splitlines(keepends=True):
            self.line += 1
            if b"\0" in line:
                raise BadRowError(self.line, "there is a NUL byte, so this is not text.")
            self._measure(line, is_quoted=self.line > self.row_line)
            # DOS ends a file with Ctrl-Z.
            if line != b"\x1a":
                yield line.decode() if line.isascii() else self._decode(line)

    def _measure(self, part: bytes, is_quoted: bool) -> None:
        self._row_bytes += len(part)
        if self._row_bytes > MAX_ROW_BYTES:
            raise self.too_long()
        # A shorter row cannot have too many cells, and a cell that is open ends only at a quote.
        if self._row_bytes > MAX_CELLS and (b'"' in part or not is_quoted):
            self._row_cells += _count_cells(b'"' + part if is_quoted else part, self._layout)
            if self._row_cells > MAX_CELLS:
                cause = f"the row has over {MAX_CELLS:,} cells, more than any event holds."
                raise BadRowError(self.row_line, f"{cause} Split it.", TooLargeError)
        if is_quoted and self.line - self.row_line >= _SUSPECT_LINES:
            self._doubt_quote()

    def _doubt_quote(self) -> None:
        """A slow stream may take days to reach the bound, and nothing is stored meanwhile."""
        if not self._has_doubted_a_quote:
            self._has_doubted_a_quote = True
            say(
                f"line {self.row_line}: a quote is still open after {_SUSPECT_LINES:,} lines. "
                "They are taken as one row, which is not stored until the quote closes."
            )

    def _decode(self, line: bytes) -> str:
        try:
            text = line.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            if self._encoding == "utf-8" or _NOT_WESTERN.search(line):
                raise not_utf8(self.line, error) from None
            if self._encoding is None:
                say(f"line {self.line} is not UTF-8, so the file is read as Windows-1252.")
            self._encoding = "cp1252"
            return line.decode("cp1252")
        if self._encoding == "cp1252":
            cause = "this is UTF-8, but the encoding above was Windows-1252. Save it all as UTF-8."
            raise BadRowError(self.line, cause)
        self._encoding = "utf-8"
        return text


def _is_plain(block: bytes) -> bool:
    return block.isascii() and not any(mark in block for mark in (b'"', b"\0", b"\x1a"))


def _count_cells(text: bytes, layout: Layout) -> int:
    """Those that a delimiter ends. It stops counting once there are too many."""
    delimiter = re.escape(layout.delimiter.encode("latin-1"))
    spaces = b" *+" if layout.is_spaced else b""
    quoted = b'(?:"(?:[^"]++|"")*+"?)?+' if layout.has_quoting else b""
    count = at = 0
    for stride in 1000, 1:
        cells = re.compile(
            b"(?:%b%b[^%b]*+%b){%d}" % (spaces, quoted, delimiter, delimiter, stride)
        )
        while count <= MAX_CELLS and (found := cells.match(text, at)):
            count, at = count + stride, found.end()
    return count
