"""`tidelog consumer`."""

from typing import Any

from ...model.units import format_duration
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.client import Done
from ...transport.messages.consumers import ResetConsumer
from ..common.access import ask
from ..common.connecting import await_node, open_bus
from ..common.tables import print_listing

_JOBS_SHOWN = 4


def reset_consumer(directory: NodeDirectory, name: str, after: str | None) -> None:
    """With no cursor, removes it."""
    await_node(directory)
    ask(directory, ResetConsumer(name, after), Done)


def print_consumers(directory: NodeDirectory, as_json: bool) -> None:
    with open_bus(directory) as bus:
        rows = bus.consumers()
    if not as_json:
        rows = [row | {"running": _describe(row["running"])} for row in rows]
    columns = "name", "channel", "types", "subject", "lag", "cursor", "running", "problem"
    print_listing(columns, rows, as_json)


def _describe(running: list[dict[str, Any]]) -> str | None:
    jobs = [
        job["id"]
        + (f" and {job['events'] - 1:,} more" if job["events"] > 1 else "")
        + f" for {format_duration(round(job['seconds']))}"
        + (f" (attempt {job['attempt']})" if job["attempt"] > 1 else "")
        for job in running[:_JOBS_SHOWN]
    ]
    return ", ".join(jobs + ["..."] * (len(running) > _JOBS_SHOWN)) or None
