"""Rows from CSV and TSV. Each is an object with the header's names, and every cell stays text."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec

from ..terminal import say
from .content import Content
from .csv_layout import Layout, find_layout, is_numeric
from .fields import no_such_field
from .rows import MAX_ROW_BYTES, BadRowError, Rows, not_utf8

_encode = msgspec.json.Encoder().encode
# Western words have an accent here and there. Other scripts leave ASCII for whole words, and the
# last two choices are Central European letters, which Windows-1252 would show as signs in a word.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\xc0-\xff]{3}|[\x81\x8d\x8f\x90\x9d]"
    rb"|[a-z][\xa3\xa5\xb3\xb9\xbe\xbf][a-z]|[\xa3\xaf][a-z\xf3]"
)


def read_csv(content: Content, fields: Sequence[str] = ()) -> Rows:
    """`fields` are the columns that the table must have."""
    csv.field_size_limit(MAX_ROW_BYTES)
    layout = find_layout(content)
    records = _records(content, layout)
    header_line, header = next(records, (0, []))
    if not header:
        return
    names = _names(header)
    for field in fields:
        if field not in names:
            raise BadRowError(header_line, no_such_field(field, names))
    if any(map(is_numeric, header)):
        say(f"line {header_line} is taken as the header, though it has numbers in it.")
    if layout.is_ragged:
        say("many rows are shorter than the header, so their last cells are taken as empty.")
    for line, cells in records:
        if layout.is_ragged:
            cells += [""] * (len(names) - len(cells))
        if len(cells) < len(names) or any(cells[len(header) :]):
            raise BadRowError(
                line,
                f"the number of cells is {len(cells)} here, but {len(header)} in the header on "
                f"line {header_line}. Make them agree, and quote a cell that holds a delimiter.",
            )
        row = dict(zip(names, cells))
        if len(cells) > len(names):
            row |= {f"column_{n}": c for n, c in enumerate(cells, 1) if n > len(names) and c}
        # Files that were joined together repeat their header.
        if cells != header or len(header) == 1:
            yield line, _encode(row)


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


def _records(content: Content, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """From the header on, the rows that are not blank, and the line that each starts on."""
    text = _Text(content)
    lines = iter(text)
    if "".join(islice(lines, layout.lines_above)).strip():
        say(f"line {layout.lines_above + 1} is taken as the header. What is above it is skipped.")
    try:
        text.start_row()
        for cells in layout.split(lines):
            if layout.delimiter == "\t" and text.line > text.row_line and _may_be_rows(cells):
                say(
                    f"lines {text.row_line} to {text.line} are taken as one row, because a quote "
                    "opens on the first. If they are rows of their own, quote that cell."
                )
            if "".join(cells).strip():
                yield text.row_line, cells
            text.start_row()
    except csv.Error as error:
        raise BadRowError(
            text.row_line,
            f'a quote is unclosed or misplaced ({error}). Inside a quoted cell, write " as "".',
        ) from None


def _may_be_rows(cells: list[str]) -> bool:
    """Whether each line is as wide as the whole, as in TSV that was written with no quoting."""
    return all(line.count("\t") == len(cells) - 1 for line in "\t".join(cells).splitlines())


class _Text:
    """Lines of UTF-8, or else of Windows-1252, in which spreadsheets often save CSV."""

    def __init__(self, content: Content) -> None:
        self.line, self.row_line = 0, 1
        self._content = content
        self._encoding: str | None = None
        """Settled by the first line that is not ASCII."""

    def start_row(self) -> None:
        self.row_line = self.line + 1

    def __iter__(self) -> Iterator[str]:
        for line in self._content.lines():
            self.line += 1
            if b"\0" in line:
                raise BadRowError(self.line, "there is a NUL byte, so this is not text.")
            # DOS ends a file with Ctrl-Z.
            if line != b"\x1a":
                yield line.decode() if line.isascii() else self._decode(line)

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
