"""Events as lines: CloudEvents, their data alone, or a table for people."""

import re
import shutil
import sys
from collections.abc import Iterable
from itertools import chain, islice

from ...model.cloudevents import json_line, to_json
from ...model.event import Event
from ...model.units import counted
from ..terminal import printable

_HEADINGS = "time", "channel", "type", "subject", "data"
_MEASURED_ROWS, _WIDEST_COLUMN, _LEAST_DATA = 1000, 40, 20


class Printer:
    """Prints CloudEvents."""

    holds_back = False
    """Whether nothing is printed before `finish`."""

    def __init__(self) -> None:
        self.count = 0

    def print(self, events: Iterable[Event]) -> None:
        write, line = sys.stdout.buffer.write, self._line
        for event in events:
            write(line(event))
            self.count += 1
        sys.stdout.flush()

    def print_all(self, events: Iterable[Event]) -> None:
        """No more will follow."""
        self.print(events)

    def finish(self) -> None:
        pass

    def _line(self, event: Event) -> bytes:
        return to_json(event) + b"\n"


class DataPrinter(Printer):
    def print_all(self, events: Iterable[Event]) -> None:
        """Bytes that are all there is to print are a file, and get no line end."""
        rest = iter(events)
        first = list(islice(rest, 2))
        if len(first) == 1 and isinstance(data := first[0].data, bytes) and not sys.stdout.isatty():
            sys.stdout.buffer.write(data)
            self.count += len(first)
            first = []
        self.print(chain(first, rest))

    def _line(self, event: Event) -> bytes:
        if not isinstance(event.data, bytes):
            return json_line(event.data) + b"\n"
        if sys.stdout.isatty():
            return printable(event.data.decode(errors="backslashreplace")).encode() + b"\n"
        return event.data + b"\n"


class TablePrinter(Printer):
    """The first events set the widths, so that it can follow, and holds little."""

    _widths: list[int] | None = None

    def print(self, events: Iterable[Event]) -> None:
        rest = iter(events)
        first = list(islice(rest, _MEASURED_ROWS))
        if first and self._widths is None:
            columns = zip(_HEADINGS, *map(_cells, first))
            self._widths = [min(max(map(len, own)), _WIDEST_COLUMN) for own in columns]
            sys.stdout.buffer.write(self._row(_HEADINGS))
        super().print(chain(first, rest))

    def _line(self, event: Event) -> bytes:
        return self._row(_cells(event))

    def _row(self, cells: tuple[str, ...]) -> bytes:
        *attributes, data = cells
        start = "  ".join([*map(str.ljust, attributes, self._widths or ()), ""])
        if sys.stdout.isatty():
            room = max(shutil.get_terminal_size().columns - len(start), _LEAST_DATA)
            data = data if len(data) <= room else data[: room - 1] + "…"
        return f"{start}{data}\n".encode()


def _cells(event: Event) -> tuple[str, ...]:
    is_binary = isinstance(event.data, bytes)
    data = f"({counted(len(event.data), 'byte')})" if is_binary else json_line(event.data).decode()
    time = re.sub(r"\.\d+", "", str(event.time))
    return time, event.channel, printable(event.type), printable(event.subject or "-"), data
