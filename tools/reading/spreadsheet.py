"""Events as CSV: their attributes, and a column for each key of their data.

The heading needs every event's keys, so rows wait in a temporary file until all are known.
"""

import base64
import pickle
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import msgspec
from msgspec import Raw

from ...model.cloudevents import json_line
from ...model.data import decode_data
from ...model.errors import TooLargeError
from ...model.event import Event
from ..common.terminal import printable
from .printers import Printer

_ATTRIBUTES = "time", "channel", "type", "subject", "id", "source", "origin", "cursor"
_MOST_COLUMNS = 16_384
_ROWS_AT_ONCE = 100
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SEPARATOR = re.compile(r'[",;\t\r\n]')
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode

_Row = tuple[dict[str, str], dict[str, str]]
"""The cells of the event itself, and of its data's keys."""


class CsvPrinter(Printer):
    holds_back = True

    def __init__(self) -> None:
        super().__init__()
        self._attributes, self._keys = dict.fromkeys(_ATTRIBUTES, ""), dict[str, str]()
        self._waiting = tempfile.TemporaryFile()  # noqa: SIM115

    def print(self, events: Iterable[Event]) -> None:
        made = map(_row, events)
        while rows := list(islice(made, _ROWS_AT_ONCE)):
            for attributes, members in rows:
                self._attributes |= dict.fromkeys(attributes, "")
                self._keys |= dict.fromkeys(members, "")
            if len(self._attributes) + len(self._keys) > _MOST_COLUMNS:
                raise TooLargeError(
                    f"these events need over {_MOST_COLUMNS:,} columns, which is all that a "
                    "spreadsheet has. Read fewer of them, or use another --format."
                )
            pickle.dump(rows, self._waiting)
            self.count += len(rows)

    def finish(self) -> None:
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")  # type: ignore[union-attr]
        is_shown = sys.stdout.isatty()
        for cells in self._lines():
            quoted = map(_quoted, map(printable, cells) if is_shown else cells)
            sys.stdout.write(",".join(quoted) + "\r\n")
        sys.stdout.flush()

    def _lines(self) -> Iterator[list[str]]:
        yield [*self._attributes, *(_as_text(self._heading(key)) for key in self._keys)]
        with self._waiting as waiting, suppress(EOFError):
            waiting.seek(0)
            while True:
                for attributes, members in pickle.load(waiting):
                    cells = self._attributes | attributes, self._keys | members
                    yield [cell for part in cells for cell in part.values()]

    def _heading(self, key: str) -> str:
        heading = key
        while heading in self._attributes or (heading != key and heading in self._keys):
            heading = f"data.{heading}"
        return heading


def _row(event: Event) -> _Row:
    given = {name: getattr(event, name) for name in (*_ATTRIBUTES, "datacontenttype")}
    attributes = {
        name: _as_text(own) if isinstance(own, str) else json_line(own).decode()
        for name, own in (given | event.extensions).items()
        if own is not None
    }
    if isinstance(event.data, bytes):
        return attributes | {"data_base64": _as_text(base64.b64encode(event.data).decode())}, {}
    try:
        return attributes, {key: _cell(own) for key, own in _decode_members(event.data).items()}
    except (msgspec.DecodeError, UnicodeError):
        cell = _cell(event.data)
        return attributes | {"data": cell} if cell else attributes, {}


def _cell(value: Raw) -> str:
    """A number stays as it was written, and a list or an object stays JSON."""
    text = json_line(value).decode().strip()
    return _as_text(decode_data(value)) if text[0] == '"' else "" if text == "null" else text


def _as_text(text: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _quoted(cell: str) -> str:
    """`csv` would leave `a;=1` bare, and a spreadsheet may also split at `;` and at a tab."""
    return '"{}"'.format(cell.replace('"', '""')) if _SEPARATOR.search(cell) else cell
