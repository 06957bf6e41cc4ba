"""Events as lines: CloudEvents, their data alone, or a table for people."""

import re
import shutil
import sys
from collections.abc import Iterable
from itertools import chain, islice

from ...model.cloudevents import json_line, to_json
from ...model.event import Event
from ...model.limits import MIB
from ...model.units import counted
from ..common.terminal import printable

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
        for first in islice(rest, 1):
            if isinstance(first.data, bytes) and not sys.stdout.isatty():
                sys.stdout.buffer.write(first.data)
                self.count += 1
                second = list(islice(rest, 1))
                sys.stdout.buffer.write(b"\n" * len(second))
                self.print(chain(second, rest))
            else:
                self.print(chain([first], rest))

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
        if self._widths is None:
            self._begin(rest)
        super().print(rest)

    def _begin(self, events: Iterable[Event]) -> None:
        rows, size = [], 0
        try:
            for cells in map(_cells, events):
                rows.append(cells)
                size += sum(map(len, cells))
                if len(rows) == _MEASURED_ROWS or size > MIB:
                    break
        finally:  # What came before a failure is printed.
            if rows:
                columns = zip(_HEADINGS, *rows)
                self._widths = [min(max(map(len, own)), _WIDEST_COLUMN) for own in columns]
                sys.stdout.buffer.writelines(map(self._row, [_HEADINGS, *rows]))
                self.count += len(rows)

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
