"""Which reader a file needs, judged by its name and its first lines."""

from pathlib import PurePath

from .content import Content
from .csv_layout import find_layout
from .csv_rows import read_csv
from .json_rows import is_json, read_json, read_json_lines
from .options import Options
from .rows import BadRowError, Rows


def read_rows(content: Content, name: str, options: Options) -> Rows:
    suffix = PurePath(name).suffix.lower()
    match options.format or _detect(content, suffix):
        case "csv":
            return read_csv(content, options.fields())
        case "jsonl":
            return read_json_lines(content)
        case _:
            return read_json(content)


def _detect(content: Content, suffix: str) -> str:
    if suffix in (".csv", ".tsv", ".tab"):
        return "csv"
    first = _line(content, 0)
    if suffix in (".jsonl", ".ndjson"):
        return "json" if first in (b"[", b"{") else "jsonl"
    if is_json(first):
        is_lone_array = first.startswith(b"[") and not _line(content, 1)
        return "json" if is_lone_array else "jsonl"
    if not first or first.startswith((b"[", b"{")) or suffix == ".json":
        return "json"
    if not is_json(_line(content, 1)) and find_layout(content).width > 1:
        return "csv"
    raise BadRowError(
        1,
        f"{first.decode(errors='replace')!r:.60} starts neither JSON nor a table. "
        "For a table of one column, give --format csv.",
    )


def _line(content: Content, index: int) -> bytes:
    """Among the lines that are not blank. One that is very long is cut short."""
    lines: list[bytes] = []
    for preview in content.previews():
        lines = [line for line in preview.splitlines(keepends=True) if line.strip()]
        if index < len(lines) and lines[index].endswith((b"\n", b"\r")):
            break
    return lines[index].strip() if index < len(lines) else b""
