"""The event that each row stands for, and which reader finds the rows."""

import re
from collections.abc import Iterator
from contextlib import closing
from io import BufferedReader

from msgspec import Raw

from ...model.cloudevents import from_json
from ...model.errors import InvalidEventError
from ...model.event import DEFAULT_TYPE, Event
from ...model.limits import MAX_BATCH_BYTES
from ...model.nesting import TOO_DEEP
from .content import Content, as_utf8
from .csv_layout import find_layout
from .csv_rows import read_csv
from .fields import Fields, members
from .ids import DerivedIds, GivenIds
from .json_rows import is_json, read_json, read_json_lines
from .options import Options
from .rows import BadRowError, Rejects, too_long

_FILLED_LINE = re.compile(rb"(?<![^\r\n])[ \t]*+[^\r\n]++[\r\n]")
_READERS = {"csv": read_csv, "jsonl": read_json_lines}


def read_events(
    chunks: Iterator[bytes], name: str | None, options: Options, rejects: Rejects
) -> Iterator[tuple[int, Event, bytes]]:
    """With each row's line and text. With no `name`, a row that comes again is a new event."""
    derived = DerivedIds(name) if name and options.id_field is None else None
    if options.format == "bytes":
        whole = BufferedReader(Content(chunks)).read(MAX_BATCH_BYTES + 1)
        if len(whole) > MAX_BATCH_BYTES:
            raise too_long(1)
        id = derived.next(whole) if derived else None
        yield 1, Event(whole, id, options.source, options.type or DEFAULT_TYPE), b""
        return
    fields = Fields(options)
    content = Content(as_utf8(chunks, options.encoding), 1 + (options.skip_rows or 0))
    format = options.format or _detect(content, (name or "").lower(), options)
    is_enveloped = format == "cloudevents" if options.format else None
    with closing(GivenIds()) as given:
        for line, row, written in _READERS.get(format, read_json)(content, options, rejects):
            if is_enveloped is None:
                is_enveloped = members(row).keys() >= {"specversion", "id", "source", "type"}
            # A row that is rejected below counts too, so a flag that lets it in changes no id.
            id = derived.next(row) if derived and not is_enveloped else None
            try:
                event = from_json(row) if is_enveloped else Event(Raw(row), id)
                fields.apply(row, event)
                if event.id and not id:
                    given.claim(event, line)
            except (ValueError, InvalidEventError, RecursionError) as error:
                cause = TOO_DEEP if isinstance(error, RecursionError) else str(error)
                rejects.add(BadRowError(line, cause), written)
            else:
                yield line, event, written
    fields.report()


def _detect(content: Content, name: str, options: Options) -> str:
    if options.delimiter or name.endswith((".csv", ".tsv", ".tab")):
        return "csv"
    first = _line(content, 0)
    if name.endswith((".jsonl", ".ndjson")):
        return "json" if first in (b"[", b"{") else "jsonl"
    if is_json(first):
        is_lone_array = first.startswith(b"[") and not _line(content, 1)
        return "json" if is_lone_array else "jsonl"
    if not first or first.startswith((b"[", b"{")) or name.endswith(".json"):
        return "json"
    if not is_json(_line(content, 1)) and find_layout(content, options).agreeing_rows:
        return "csv"
    cause = f"{first.decode(errors='replace')!r:.60} starts neither JSON nor a table."
    remedy = "Give --skip-rows, --delimiter or --format: csv for one column, bytes for all of it."
    raise BadRowError(content.first_line, f"{cause} {remedy}")


def _line(content: Content, index: int) -> bytes:
    """Among the lines that are not blank. One that is very long is cut short."""
    start = content.preview(lambda start: len(_FILLED_LINE.findall(start)) > index)
    lines: list[bytes] = _FILLED_LINE.findall(start + b"\n")
    return lines[index].strip() if index < len(lines) else b""
