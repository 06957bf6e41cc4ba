"""Rows from CSV and TSV. Each is an object with the header's names, and every cell stays text."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec

from ...model.limits import MAX_BATCH_BYTES
from ..terminal import say
from .content import Content
from .csv_layout import Layout, find_layout, is_numeric
from .csv_text import Text
from .fields import no_such_field
from .rows import BadRowError, Rows, too_long

_encode = msgspec.json.Encoder().encode
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def read_csv(content: Content, fields: Sequence[str] = ()) -> Rows:
    """`fields` are the columns that the table must have."""
    csv.field_size_limit(MAX_BATCH_BYTES)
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
            if len(text := _encode(row)) > MAX_BATCH_BYTES:
                raise too_long(line)
            yield line, text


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
    text = Text(content, layout)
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
            if any(map(str.strip, cells)):
                yield text.row_line, cells
            text.start_row()
    except csv.Error as error:
        if "field limit" in str(error):
            raise text.too_long() from None
        raise BadRowError(
            text.row_line,
            f'a quote is unclosed or misplaced ({error}). Inside a quoted cell, write " as "".',
        ) from None


def _may_be_rows(cells: list[str]) -> bool:
    """Whether each line is as wide as the whole, as in TSV that was written with no quoting."""
    return all(line[0].count("\t") == len(cells) - 1 for line in _LINE.finditer("\t".join(cells)))
