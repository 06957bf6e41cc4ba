"""How a table is written, judged by its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from operator import length_hint

from msgspec import Struct

from .content import Content

# Cells hold commas more often than the others, so the comma loses a tie.
_DELIMITERS = "\t;|,"
_SAMPLE_LINES = 100
_DECLARATION = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)
_NUMERIC = re.compile(r"\s*[-+]?\d[-+\d.,:/ TZ]*")

Records = list[tuple[int, list[str]]]
"""For each row that is not blank, how many lines are above it, and its cells."""


class Layout(Struct, frozen=True):
    delimiter: str = ","
    lines_above: int = 0
    """What comes before the header: a title, notes or blank lines."""
    has_quoting: bool = True
    is_spaced: bool = False
    """Whether a space follows each delimiter."""
    is_ragged: bool = False
    """Whether rows leave out their empty last cells. One short row is more likely damaged."""
    width: int = 1
    agreeing_rows: int = 0
    """How many rows of the sample have that width."""

    def split(self, lines: Iterable[str], strict: bool = True) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=strict,
        )


def find_layout(content: Content) -> Layout:
    """A pipe is waited for only until a header and one row agree."""
    preview = b""
    for preview in content.previews():
        lines = _sample(preview[: max(preview.rfind(b"\n"), preview.rfind(b"\r")) + 1])
        layout = _best_layout(lines)
        if len(lines) == _SAMPLE_LINES or (layout.agreeing_rows > 1 and preview.endswith(b"\n")):
            return layout
    return _best_layout(_sample(preview))


def is_numeric(cell: str) -> bool:
    return _NUMERIC.fullmatch(cell) is not None


def _sample(preview: bytes) -> list[str]:
    return [line.decode("latin-1") for line in preview.splitlines(keepends=True)[:_SAMPLE_LINES]]


def _best_layout(lines: list[str]) -> Layout:
    if lines and (declared := _DECLARATION.fullmatch(lines[0])):
        return _layout(["\n", *lines[1:]], declared[1]) or Layout(declared[1], lines_above=1)
    layouts = [layout for delimiter in _DELIMITERS if (layout := _layout(lines, delimiter))]
    return max(layouts, key=lambda layout: _lines_explained(lines, layout), default=Layout())


def _lines_explained(lines: list[str], layout: Layout) -> int:
    """Not rows: a wrong delimiter misses the quotes, and finds a row in each line of a cell."""
    records, explained = _records(lines, layout), 0
    for (above, cells), (end, _) in pairwise([*records, (len(lines), [])]):
        may_be_short = layout.is_ragged or end == _SAMPLE_LINES  # The sample may end inside it.
        fits = len(cells) == layout.width or (may_be_short and len(cells) > 1)
        if fits and above >= layout.lines_above:
            explained += sum(1 for line in lines[above:end] if line.strip())
    return explained


def _layout(lines: list[str], delimiter: str) -> Layout | None:
    """None unless `delimiter` makes a table of two columns or more."""
    has_quoting = delimiter != "\t" or not _has_stray_quotes(lines)
    records = _records(lines, Layout(delimiter, has_quoting=has_quoting))
    widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
    if not widths:
        return None
    width = max(widths, key=lambda width: (widths[width], width))
    at = _header_index(records, width)
    lines_above, header = records[at]
    # One cell with a comma in it does not turn the rows above it into a title.
    if len(header) == 1 or (at and widths[width] == 1 and at < len(records) - 1):
        return None
    is_spaced = all(name.startswith(" ") for name in header[1:])
    short_rows = sum(1 < len(cells) < len(header) for _, cells in records[at:])
    is_ragged = short_rows >= max(2, len(records) // 10)
    return Layout(delimiter, lines_above, has_quoting, is_spaced, is_ragged, width, widths[width])


def _has_stray_quotes(lines: list[str]) -> bool:
    """Much TSV is written with no quoting, so that a cell may start with a quotation."""
    try:
        list(Layout("\t").split(lines))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _records(lines: list[str], layout: Layout) -> Records:
    records: Records = []
    unread, above = iter(lines), 0
    with suppress(csv.Error):
        for cells in layout.split(unread, strict=False):
            if _filled(cells):
                records.append((above, cells))
            above = len(lines) - length_hint(unread)
    return records


def _header_index(records: Records, width: int) -> int:
    fullest = max(_filled(cells) for _, cells in records)
    for at, ((above, cells), (next_above, _)) in enumerate(pairwise(records)):
        filled = _filled(cells)
        is_title = filled == 1 < fullest and (len(cells) < width or bool(cells[0]))
        is_comment = cells[0].startswith("#") and len(cells) != width
        is_set_apart = filled * 2 <= fullest or next_above > above + 1
        is_note = filled < fullest and is_set_apart and _has_header_below(records, at, fullest)
        if not (is_title or is_comment or is_note):
            return at
    return len(records) - 1


def _has_header_below(records: Records, at: int, fullest: int) -> bool:
    """Whether the next full row is all names, and has rows with numbers under it."""
    full = [cells for _, cells in records[at + 1 :] if _filled(cells) == fullest]
    has_numbers = [any(map(is_numeric, cells)) for cells in full]
    return any(has_numbers) and not has_numbers[0]


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
