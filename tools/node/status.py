"""`tidelog status`, for people. Trouble comes first, since a long table is cut short."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from ...model.status import RISKS
from ...model.units import format_duration, format_size, to_the_second
from ..common.tables import print_table
from ..common.terminal import printable

_MAX_ROWS, _MAX_TROUBLES = 50, 10


def print_status(status: dict[str, Any]) -> None:
    verdict = ("healthy", "green") if status["healthy"] else ("unhealthy", "bold red")
    name = printable(f"{status['name']} (tidelog {status['version']}) is ")
    console = Console(soft_wrap=True)
    console.print(Text.assemble(name, verdict, *_count(status["peers"])))
    for problem in status["problems"]:
        console.print(Text(f"problem: {printable(problem)}", "red"))
    for consumer in status["consumers_at_risk"][:_MAX_ROWS]:
        warning = RISKS[consumer["state"]].format(printable(consumer["name"]))
        console.print(Text(f"warning: {warning}", "yellow"))
    for bridge in status["bridges"]:
        if bridge["problem"]:
            console.print(
                Text(printable(f"bridge {bridge['name']}: {bridge['problem']}"), "yellow")
            )
    troubles = [f"{peer['name']}: {own}" for peer in status["peers"] for own in _troubles(peer)]
    for trouble in troubles[:_MAX_TROUBLES]:
        console.print(Text(f"peer {printable(trouble)}", "yellow"))
    if len(troubles) > _MAX_TROUBLES:
        print(f"and {len(troubles) - _MAX_TROUBLES:,} more problems of peers; --json lists them")
    for label, value in _facts(status):
        if value is not None:
            print(f"{label:<8} {printable(value)}")
    for headings, rows in _sections(status):
        if rows:
            print()
            print_table(headings, rows[:_MAX_ROWS])
        if len(rows) > _MAX_ROWS:
            print(f"and {len(rows) - _MAX_ROWS:,} more; --json lists them")


def _troubles(peer: dict[str, Any]) -> list[str]:
    """A silent peer's own `problem` only says why it is silent."""
    ours = [peer["problem"]] if peer["connected"] and peer["problem"] else []
    says = "it says" if peer["connected"] else "it last said"
    return ours + [f"{says}: {own}" for own in peer["their_problems"]]


def _count(peers: list[dict[str, Any]]) -> list[str | tuple[str, str]]:
    if not peers:
        return []
    silent = sum(not peer["connected"] for peer in peers)
    troubled = sum(bool(_troubles(peer)) for peer in peers)
    count = f"{silent:,} of {len(peers):,} silent, {troubled:,} with a problem"
    return [". Peers: ", (count, "yellow" if silent or troubled else "green")]


def _urgency(peer: dict[str, Any]) -> tuple[object, ...]:
    silent_since = "" if peer["connected"] else peer["last_seen"] or ""
    return not _troubles(peer), peer["connected"], silent_since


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
            "connected" if peer["connected"] else "silent",
            peer["behind"],
            peer["untaken"] if peer["unsent"] is None else peer["unsent"],
            format_size(peer["bytes_sent"]),
            format_size(peer["bytes_received"]),
            None if peer["budget_left_bytes"] is None else format_size(peer["budget_left_bytes"]),
            peer["last_seen"] and to_the_second(peer["last_seen"]),
            "see above" if _troubles(peer) else peer["problem"],
        )
        for peer in sorted(status["peers"], key=_urgency)
    ]
    return [
        (
            ("peer", "link", "we lack", "it lacks", "out", "in", "budget", "last seen", "note"),
            peers,
        ),
        (
            ("bridge", "server", "link", "lag", "out", "in", "set aside"),
            list(map(_bridge_row, status["bridges"])),
        ),
        (("actor", "state", "pid", "restarts", "memory"), actors),
        (("channel", "events"), [(c["name"], c["events"]) for c in status["channels"]]),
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


def _bridge_row(own: dict[str, Any]) -> Sequence[object]:
    link = "connected" if own["connected"] else "waiting"
    counts = own["lag"], own["sent"], own["received"], own["set_aside"]
    return own["name"], own["address"], link, *counts
