"""Rows from CSV and TSV. Each is an object with the header's names, and every cell stays text."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

import msgspec

from ...model.errors import TooLargeError
from ...model.limits import MAX_BATCH_BYTES
from ..common.terminal import say
from .content import Content
from .csv_layout import Layout, find_layout, is_numeric
from .fields import no_such_field
from .options import Options
from .rows import MAX_ROW_BYTES, BadRowError, Rejects, Rows, not_text, too_long

MAX_CELLS = MAX_BATCH_BYTES // 8
"""With a name for each, more would not fit in any event."""
_SUSPECT_LINES, _MAX_LINES = 1000, 1_000_000
_QUOTING = 'Inside a quoted cell, write " as "".'
_STRAY = "If they are rows of their own, quote the cell that starts with a quote."
# Western words have an accent here and there. Other scripts leave ASCII for whole words, and the
# last two choices are Central European letters, which Windows-1252 would show as signs in a word.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\xc0-\xff]{3}|[\x81\x8d\x8f\x90\x9d]"
    rb"|[a-z][\xa3\xa5\xb3\xb9\xbe\xbf][a-z]|[\xa3\xaf][a-z\xf3]"
)


def read_csv(content: Content, options: Options, rejects: Rejects) -> Rows:
    csv.field_size_limit(MAX_ROW_BYTES + 1)
    layout = find_layout(content, options)
    records = _Reader(content, layout, options).records()
    first, header, rejects.header, fault = next(records, (0, [], b"", None))
    if fault:
        raise BadRowError(first, fault)
    if not header:
        return
    names = _names([""] * layout.has_row_names + header)
    for field in options.fields():
        if field not in names:
            raise BadRowError(first, no_such_field(field, names))
    if options.skip_rows is None and (header[0][:1] == "#" or any(map(is_numeric, header))):
        say(f"line {first} is taken as the header, though it may not be one. See --skip-rows.")
    if layout.is_ragged:
        say("many rows are shorter than the header, so their last cells are taken as empty.")
    if layout.has_row_names:
        say("each row starts with a cell that the header lacks, as R writes. It is column_1.")
    width = len(header) + layout.has_row_names
    for line, cells, written, fault in records:
        # Files that were joined together repeat their header.
        if cells == header and width > 1:
            continue
        if layout.is_ragged:
            cells += [""] * (len(names) - len(cells))
        if fault or len(cells) < len(names) or any(cells[width:]):
            cause = (
                f"the number of cells is {len(cells)} here, but {width} in the header on line "
                f"{first}. Quote a cell that holds a delimiter, or give --delimiter or --skip-rows."
            )
            rejects.add(BadRowError(line, fault or cause), written)
            continue
        row = dict(zip(names, cells))
        if len(cells) > len(names):
            row |= {f"column_{n}": c for n, c in enumerate(cells, 1) if n > len(names) and c}
        if len(text := msgspec.json.encode(row)) > MAX_BATCH_BYTES:
            raise too_long(line)
        yield line, text, written


def _names(header: list[str]) -> list[str]:
    """A different name for each column, up to the last that the header names."""
    given = [name.strip() for name in header]
    while not given[-1]:
        given.pop()
    names: dict[str, None] = {}
    for number, name in enumerate(given, 1):
        name = name or f"column_{number}"
        while name in names:
            name += f"_{number}"
        names[name] = None
    return list(names)


class _Reader:
    """`csv` builds a whole row before anyone can look, so its bounds are kept on the way in."""

    def __init__(self, content: Content, layout: Layout, options: Options) -> None:
        self._content, self._layout = content, layout
        self._line, self._start = content.first_line - 1, content.first_line + layout.lines_above
        self._written, self._cells = bytearray(), 0
        self._fault: str | None = None
        self._encoding = "utf-8" if options.encoding else None
        """Or else settled by the first line that is not ASCII."""

    def records(self) -> Iterator[tuple[int, list[str], bytes, str | None]]:
        """From the header on, each row's line, cells, text, and what is wrong with it."""
        lines = self._lines()
        if "".join(islice(lines, self._layout.lines_above)).strip():
            say(f"line {self._start} is taken as the header. What is above it is skipped.")
        reader = self._layout.split(lines)
        while True:
            self._start, self._written, self._cells = self._line + 1, bytearray(), 0
            try:
                if (cells := next(reader, None)) is None:
                    return
            except csv.Error as error:
                cells, self._fault = [], f"a quote is unclosed or misplaced ({error}). {_QUOTING}"
                if self._line > self._start:  # So nobody knows where the next row starts.
                    raise BadRowError(self._start, self._fault) from None
            written = bytes(self._written)
            if self._line > self._start and self._layout.delimiter == "\t":
                lines_of_row = re.finditer(rb"[^\r\n]+", written)
                if all(line[0].count(b"\t") == len(cells) - 1 for line in lines_of_row):
                    say(f"lines {self._start} to {self._line} are taken as one row. {_STRAY}")
            if self._fault or any(map(str.strip, cells)):
                yield self._start, cells, written, self._fault
            self._fault = None

    def _lines(self) -> Iterator[str]:
        for line in self._content.lines():
            self._line += 1
            self._written += line
            self._check_bounds(line, is_quoted=self._line > self._start)
            if b"\0" in line:
                self._fault = "there is a NUL byte, so this is not text, or needs an --encoding."
            # A slow stream may take days to reach a bound, and nothing is stored meanwhile.
            if self._line - self._start == _SUSPECT_LINES:
                say(f"line {self._start}: a quote is still open after {_SUSPECT_LINES:,} lines.")
            if line != b"\x1a":  # DOS ends a file with Ctrl-Z.
                yield line.decode() if line.isascii() else self._decode(line)

    def _check_bounds(self, line: bytes, is_quoted: bool) -> None:
        if len(self._written) > MAX_ROW_BYTES or self._line - self._start >= _MAX_LINES:
            cause = f"a quote is unclosed, or its row is over 96 MiB or a million lines. {_QUOTING}"
            unclosed = BadRowError(self._start, cause, TooLargeError)
            raise unclosed if is_quoted else too_long(self._start)
        # A shorter row cannot have too many cells, and a cell that is open ends only at a quote.
        if len(self._written) > MAX_CELLS and (b'"' in line or not is_quoted):
            mark = re.escape(self._layout.delimiter.encode("latin-1"))
            quoted = b'(?: *+"(?:[^"]++|"")*+"?)?+' if self._layout.quote else b""
            cells = re.finditer(b"%b[^%b]*+(%b)?" % (quoted, mark, mark), b'"' * is_quoted + line)
            self._cells += sum(1 for cell in islice(cells, MAX_CELLS + 1) if cell[1])
            if self._cells > MAX_CELLS:
                cause = f"the row has over {MAX_CELLS:,} cells, more than any event holds."
                raise BadRowError(self._start, f"{cause} Split it.", TooLargeError)

    def _decode(self, line: bytes) -> str:
        """UTF-8, or else Windows-1252, in which spreadsheets often save CSV."""
        fault = not_text(line)
        if fault and not self._encoding and not _NOT_WESTERN.search(line):
            say(f"line {self._line} is not UTF-8, so Windows-1252 is assumed. See --encoding.")
            self._encoding = "cp1252"
        if self._encoding != "cp1252":
            self._fault, self._encoding = self._fault or fault, "utf-8"
            return line.decode("utf-8-sig", "replace")
        if not fault or _NOT_WESTERN.search(line):
            self._fault = fault or "this is UTF-8, unlike the lines above. Give an --encoding."
        return line.decode("cp1252", "replace")
