"""Listings for people."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import to_builtins
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..model.status import RISKS
from ..model.units import format_duration, format_size
from .terminal import print_json, printable

_MAX_ROWS = 50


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


def print_status(status: dict[str, Any]) -> None:
    verdict = ("healthy", "green") if status["healthy"] else ("unhealthy", "bold red")
    name = printable(f"{status['name']} (tidelog {status['version']}) is ")
    console = Console(soft_wrap=True)
    console.print(Text.assemble(name, verdict))
    for problem in status["problems"]:
        console.print(Text(f"problem: {printable(problem)}", "red"))
    for consumer in status["consumers_at_risk"][:_MAX_ROWS]:
        warning = RISKS[consumer["state"]].format(printable(consumer["name"]))
        console.print(Text(f"warning: {warning}", "yellow"))
    for label, value in _facts(status):
        if value is not None:
            print(f"{label:<8} {printable(value)}")
    for headings, rows in _sections(status):
        if rows:
            print()
            print_table(headings, rows[:_MAX_ROWS])
        if len(rows) > _MAX_ROWS:
            print(f"and {len(rows) - _MAX_ROWS:,} more; --json lists them")


def _facts(status: dict[str, Any]) -> list[tuple[str, object]]:
    disk = None
    if status["journal_bytes"] is not None:
        used, free = format_size(status["journal_bytes"]), format_size(status["disk_free_bytes"])
        disk = f"{used} in the journal, {free} free"
    offline = None
    if forecast := status["forecast"]:
        offline = (
            f"for {format_duration(forecast['seconds'])} at the recent rate, and then it "
            f"{forecast['outcome']} events of {forecast['channel']} ({forecast['limit']})"
        )
    facts = status["pid"], status["address"], status["head"], disk, offline
    return list(zip(("pid", "listens", "head", "disk", "offline"), facts, strict=True))


def _sections(status: dict[str, Any]) -> list[tuple[Sequence[str], list[Sequence[object]]]]:
    actors: list[Sequence[object]] = [
        (role, a["state"], a["pid"] and str(a["pid"]), a["restarts"], format_size(a["rss_bytes"]))
        for role, a in status["actors"].items()
    ]
    peers: list[Sequence[object]] = [
        (
            peer["name"],
            "connected" if peer["connected"] else "away",
            peer["behind"],
            peer["untaken"] if peer["unsent"] is None else peer["unsent"],
            format_size(peer["bytes_sent"]),
            format_size(peer["bytes_received"]),
            None if peer["budget_left_bytes"] is None else format_size(peer["budget_left_bytes"]),
            peer["last_seen"] and peer["last_seen"][:19] + "Z",
            peer["problem"],
        )
        for peer in status["peers"]
    ]
    return [
        (("actor", "state", "pid", "restarts", "memory"), actors),
        (("channel", "events"), [(c["name"], c["events"]) for c in status["channels"]]),
        (("peer", "link", "behind", "unsent", "out", "in", "budget", "last seen", "note"), peers),
        (
            ("request", "waiting for", "how many", "longest"),
            [
                (wait["request"], wait["waiting_for"], wait["count"], f"{wait['longest_s']:.1f}s")
                for wait in status["waits"]
            ],
        ),
        (
            ("hole in", "origin", "from", "to"),
            [
                (h["channel"], h["origin_name"] or h["origin"], h["first"], h["last"])
                for h in status["holes"]
            ],
        ),
    ]
