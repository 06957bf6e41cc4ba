"""`tidelog demo`: two real nodes lose a process and each other, and lose no event."""

import os
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.console import Console

from ...client import (
    Bus,
    Event,
    JournalWriteTimeoutError,
    Receipt,
    TidelogError,
    connect,
    start_node,
)

_CHANNEL = "readings"
_RETRIES = 10
_BEAT_S = 0.9
"""A pause between steps, so that a person can follow."""


class DemoFailedError(TidelogError):
    code = "demo_failed"


def _publish(bus: Bus, events: list[Event]) -> list[Receipt]:
    """On a slow machine, a new writer can take longer to start than a write may wait."""
    for _ in range(_RETRIES):
        with suppress(JournalWriteTimeoutError):
            return bus.publish_many(_CHANNEL, events)
    return bus.publish_many(_CHANNEL, events)


class _Story:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._steps = 0
        self.acknowledged: list[str] = []

    def step(self, title: str) -> None:
        if self._steps and self._console.is_terminal:
            time.sleep(_BEAT_S)
        self._steps += 1
        self._console.print(f"\n[bold]{self._steps}. {title}[/]")

    def check(self, holds: bool, claim: str) -> None:
        if not holds:
            raise DemoFailedError(f"this should be true, and is not: {claim}. Please report it.")
        self._console.print(f"   [green]ok[/] {claim}")

    def publish(self, bus: Bus, probe: str, batches: int, size: int) -> None:
        for _ in range(batches):
            events = [
                Event({"n": len(self.acknowledged) + n}, type="reading.taken", subject=probe)
                for n in range(size)
            ]
            self.acknowledged += [receipt.id for receipt in _publish(bus, events)]

    def holds_everything(self, bus: Bus) -> bool:
        return sorted(str(event.id) for event in bus.read(_CHANNEL)) == sorted(self.acknowledged)


def run_demo() -> None:
    with tempfile.TemporaryDirectory(prefix="tidelog-demo-") as folder, ExitStack() as stack:
        _tell(_Story(), Path(folder), stack)
    print(
        "\nNext: `tidelog start`, `tidelog publish orders '{\"total\": 12}'`, `tidelog read orders`"
    )


def _tell(story: _Story, folder: Path, stack: ExitStack) -> None:
    story.step("Start two nodes, hub and field, and give each the other's key")
    hub_node = stack.enter_context(start_node(folder / "hub", name="hub", listen="127.0.0.1:0"))
    field_node = stack.enter_context(start_node(folder / "field", name="field", listen=None))
    hub_node.add_peer("field", field_node.key)
    field_node.add_peer("hub", hub_node.key, hub_node.address)
    hub, field = (stack.enter_context(connect(node.dir)) for node in (hub_node, field_node))
    story.check(
        len(hub.status()["actors"]) == 4, "each runs a broker, writer, reader and peer link"
    )

    story.step("Publish 1,000 events on field")
    live = stack.enter_context(field.subscribe(_CHANNEL))
    story.publish(field, "probe-1", batches=10, size=100)
    field.sync()
    story.check(story.holds_everything(hub), "hub has them too")

    for role in ("writer", "broker"):
        story.step(f"kill -9 field's {role}, and keep publishing")
        killed_at = time.monotonic()
        os.kill(field.status()["actors"][role]["pid"], signal.SIGKILL)
        story.publish(field, "probe-1", batches=100, size=1)
        took_s = time.monotonic() - killed_at
        restarts = field.status()["actors"][role]["restarts"]
        story.check(restarts == 1, f"it was replaced, and 100 publishes took {took_s:.2f} s in all")
    seen: list[str | None] = []
    while events := live.poll(10_000, timeout=0.1).events:
        seen += [event.id for event in events]
    story.check(seen == story.acknowledged, "an open subscription saw every event once, in order")

    story.step("Take hub away, and publish 20,000 more on field")
    field.sync()
    hub_node.stop()
    story.publish(field, "probe-1", batches=20, size=1000)
    story.check(story.holds_everything(field), "field carries on alone")

    story.step("Stop field; start hub, and publish 500 there")
    field_node.stop()
    stack.enter_context(start_node(hub_node.dir, name="hub", listen=hub_node.address))
    story.publish(hub, "probe-2", batches=5, size=100)
    held = hub.status()["channels"][0]["events"]
    story.check(held == len(story.acknowledged) - 20_000, f"hub has only {held:,} events")

    story.step("Bring field back")
    started_at = time.monotonic()
    stack.enter_context(start_node(field_node.dir, name="field", listen=None))
    field.sync()
    took_s = time.monotonic() - started_at
    story.check(
        story.holds_everything(hub) and story.holds_everything(field),
        f"after {took_s:.2f} s, both hold all {len(story.acknowledged):,} events, each once",
    )
