"""Listings for people."""

from collections.abc import Iterable, Sequence

from msgspec import to_builtins
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .terminal import print_json, printable


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console()
    # In a pipe, a folded key or name could not be searched for.
    (console if console.is_terminal else Console(width=10_000)).print(table)


def print_listing(columns: Sequence[str], records: Sequence[object], as_json: bool) -> None:
    if as_json:
        print_json(records)
    else:
        print_table(columns, [[row[name] for name in columns] for row in to_builtins(records)])


def _cell(value: object) -> Text:
    if isinstance(value, list | tuple):
        value = " ".join(value) or None
    if isinstance(value, int):
        value = f"{value:,}"
    return Text("-" if value is None else printable(value))
