"""How a table is written, judged by its first lines where no flag says."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from operator import length_hint

from msgspec import Struct

from .content import Content
from .options import Options
from .rows import BadRowError

# Cells hold commas more often than the others, so the comma loses a tie.
_DELIMITERS = "\t;|,"
_SAMPLE_LINES = 100
_DECLARATION = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)
_COMMENT = re.compile(r"#\D")
is_numeric = re.compile(r"\s*[-+]?\d[-+\d.,:/ TZ]*").fullmatch

Records = list[tuple[int, list[str]]]
"""For each row that is not blank, how many lines are above it, and its cells."""


class Layout(Struct):
    delimiter: str
    quote: str | None = '"'
    lines_above: int = 0
    """What comes before the header: a title, notes or blank lines."""
    is_spaced: bool = False
    """Whether a space follows each delimiter."""
    is_ragged: bool = False
    """Whether rows leave out their empty last cells. One short row is more likely damaged."""
    has_row_names: bool = False
    """R writes a quoted name before each row, and nothing above it in a header of quoted names."""
    agreeing_rows: int = 0
    explained_lines: int = 0
    """Not rows: a wrong delimiter misses the quotes, and finds a row in each line of a cell."""

    def split(self, lines: Iterable[str], strict: bool = True) -> Iterator[list[str]]:
        mark, spaced = self.delimiter, self.is_spaced
        return csv.reader(
            lines, delimiter=mark, quotechar=self.quote, skipinitialspace=spaced, strict=strict
        )


def find_layout(content: Content, options: Options) -> Layout:
    """A pipe is waited for only until a header and one row agree."""

    def is_enough(start: bytes) -> bool:
        if len(lines := _sample(start)) == _SAMPLE_LINES:
            return lines[-1].endswith(("\n", "\r"))
        has_rows = start.endswith(b"\n") and not any(map(_COMMENT.match, lines[-2:]))
        return has_rows and _best(lines, options).agreeing_rows > 1

    layout = _best(lines := _sample(content.preview(is_enough)), options)
    # Comments that are as wide as the table look just like its header and first rows.
    above = layout.lines_above
    end = above + len(list(takewhile(_COMMENT.match, lines[above:])))
    is_doubtful = end > above + 1 or "".join(lines[above:end]).startswith(("# ", "#datatype"))
    below = (cells for _, cells in _records(lines[end:], layout))
    if is_doubtful and options.skip_rows is None and layout.agreeing_rows and _is_header(below):
        cause = f"this may be a comment. Give --skip-rows {end} if so, or else --skip-rows {above}."
        raise BadRowError(above + 1, cause)
    return layout


def _sample(start: bytes) -> list[str]:
    return [line.decode("latin-1") for line in start.splitlines(keepends=True)[:_SAMPLE_LINES]]


def _best(lines: list[str], options: Options) -> Layout:
    delimiter = options.delimiter and options.delimiter.replace(r"\t", "\t")
    if declared := lines and _DECLARATION.fullmatch(lines[0]):
        lines, delimiter = ["\n", *lines[1:]], delimiter or declared[1]
    tables = filter(None, (_layout(lines, mark, options) for mark in delimiter or _DELIMITERS))
    column = Layout(delimiter or ",", lines_above=int(bool(declared)))
    return max(tables, key=lambda table: table.explained_lines, default=column)


def _layout(lines: list[str], delimiter: str, options: Options) -> Layout | None:
    """None unless `delimiter` makes a table of two columns or more."""
    layout = Layout(delimiter, None if delimiter == "\t" and _has_stray_quotes(lines) else '"')
    records = _records(lines, layout)
    widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
    if not widths:
        return None
    layout.agreeing_rows, width = max((count, width) for width, count in widths.items())
    at = _header_index(records, width) if options.skip_rows is None else 0
    (layout.lines_above, header), *rows = records[at:]
    # One cell with a comma in it does not turn the rows above it into a title.
    if len(header) == 1 or (at and rows and widths[width] == 1):
        return None
    layout.is_spaced = all(name.startswith(" ") for name in header[1:])
    short_rows = sum(1 < len(cells) < len(header) for _, cells in rows)
    layout.is_ragged = short_rows >= max(2, len(records) // 10)
    layout.has_row_names = (
        lines[layout.lines_above].rstrip() == delimiter.join(f'"{name}"' for name in header)
        and all(lines[above][0] == '"' and len(cells) > len(header) for above, cells in rows)
        and any(cells[-1] for _, cells in rows)
    )
    for (above, cells), (end, _) in pairwise([*_records(lines, layout), (len(lines), [])]):
        may_be_short = layout.is_ragged or end == _SAMPLE_LINES  # The sample may end inside it.
        fits = len(cells) == width or (may_be_short and len(cells) > 1)
        if fits and above >= layout.lines_above:
            layout.explained_lines += _filled(lines[above:end])
    return layout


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
        is_set_apart = filled < fullest and (filled * 2 <= fullest or next_above > above + 1)
        is_note = is_set_apart and _is_header(c for _, c in records[at:] if _filled(c) == fullest)
        if not (is_title or is_comment or is_note):
            return at
    return len(records) - 1


def _is_header(rows: Iterable[list[str]]) -> bool:
    """Whether the first row is all names, and has numbers under it."""
    has_numbers = [any(map(is_numeric, cells)) for cells in rows]
    return any(has_numbers) and not has_numbers[0]


def _filled(texts: list[str]) -> int:
    return sum(1 for text in texts if text.strip())
