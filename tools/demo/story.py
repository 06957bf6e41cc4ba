"""`tidelog demo`: a gateway joins a hub, overflows its disk offline, and returns on a slow link.

Each command that is shown is run, and each figure is measured. No claim is about time.
"""

import os
import shlex
import signal
import time
from collections import defaultdict
from random import Random
from typing import Any

import msgspec

from ...client import Bus, Event
from .narrator import Narrator
from .stage import PATIENCE_S, Stage, open_stage, patiently, whole_status

POLICIES = (
    "channel set alarms --until-peer hub --priority high",
    "channel set readings --until-peer hub",
)
DISK_BYTES = 300_000
LINK_BYTES_PER_S = 64_000

_MINUTES, _IMAGES, _IMAGE_BYTES = 60, 100, 20_000


def run_demo() -> None:
    narrator = Narrator()
    narrator.say("Two real nodes in a temporary folder. Each `ok` is checked as you watch.")
    with open_stage() as stage:
        _Story(narrator, stage).tell()
    narrator.say("\nNow your own:")
    for line in "start", "publish orders '{\"total\": 12}'", "read orders", "stop":
        narrator.command("", f"tidelog {line}")


class _Story:
    def __init__(self, narrator: Narrator, stage: Stage) -> None:
        self._narrator, self._stage = narrator, stage
        self._random = Random(0)
        self._published: dict[str, list[Event]] = defaultdict(list)
        """What the gateway acknowledged while it was offline, by channel."""

        narrator.step("A gateway joins a hub")
        hub_node, self._hub = stage.start("hub", listen="127.0.0.1:0")
        self._link = stage.link_to(hub_node)
        self._gateway = self._join()

    def tell(self) -> None:
        # Nothing crosses while the link is closed, so it is slow from its first byte back.
        with self._link.slow(LINK_BYTES_PER_S):
            with self._link.closed():
                self._overflow()
                self._narrator.step(f"The link returns, at {LINK_BYTES_PER_S // 125} kbit/s")
                self._stage.traffic.clear()
            self._catch_up()
            traffic = b"".join(self._stage.traffic)
        self._narrator.step("The hub knows what it missed, and the link carried little else")
        self._name_holes()
        self._count_bytes(traffic)

    def _join(self) -> Bus:
        token = self._type("hub", f"invite add --address {self._link.address} --receive '*'")
        self._narrator.command("gateway", f"tidelog join {token[:16]}... --name gateway")
        self._stage.run("gateway", "join", token, "--name", "gateway", f"--timeout={PATIENCE_S}s")
        for line in f"config set retention_size {DISK_BYTES // 1000}kB", *POLICIES:
            self._type("gateway", line)
        _, gateway = self._stage.start("gateway")
        receipt = gateway.publish("hello", copies=2)
        arrived = [(event.id, event.origin) for event in self._hub.read("hello")]
        self._narrator.check(arrived == [(receipt.id, "gateway")], "its first event is on the hub")
        return gateway

    def _overflow(self) -> None:
        narrator, gateway = self._narrator, self._gateway
        narrator.step("The link goes down, and the gateway's disk overflows")
        narrator.note(
            f"It stores {_MINUTES * 60:,} readings (60 a batch), an alarm, "
            f"then {_IMAGES} images of {_kb(_IMAGE_BYTES)}."
        )
        for _ in range(_MINUTES):
            self._publish("readings", [self._reading() for _ in range(60)])
        self._publish("alarms", [{"pressure_bar": 9.1}])
        with narrator.bar(_IMAGES, "images") as show:
            for number in range(_IMAGES):
                if number == _IMAGES // 2:
                    pid = self._writer_pid()
                    narrator.command("gateway", f"kill -9 {pid}  # its writer, half way through")
                    os.kill(pid, signal.SIGKILL)
                self._publish("images", [self._random.randbytes(_IMAGE_BYTES)])
                show(number + 1)
        narrator.check(self._writer_pid() != pid, "a new writer took over, and no publish failed")

        room = DISK_BYTES // _IMAGE_BYTES
        kept = next((n for _ in patiently() if (n := self._kept_images()) <= room), _IMAGES)
        narrator.check(kept < _IMAGES, f"{_IMAGES - kept} images were dropped to make room")
        narrator.check(
            self._holds(gateway, "alarms") and self._holds(gateway, "readings"),
            "the alarm and the readings are older, and their policies spared them",
        )

    def _catch_up(self) -> None:
        narrator, began_at = self._narrator, time.monotonic()
        readings = len(self._published["readings"])
        with self._hub.subscribe(list(self._published), after="0") as arrivals:
            first = arrivals.poll(1, PATIENCE_S).events
            narrator.check(
                [event.channel for event in first] == ["alarms"],
                f"the alarm arrived first, after {time.monotonic() - began_at:.1f} s, "
                f"ahead of {readings:,} older readings",
            )
            done, others = 1, 1 + readings
            with narrator.bar(others + self._kept_images(), "events") as show:
                for _ in patiently():
                    show(done := done + len(arrivals.poll(readings).events))
                    if done >= others + self._kept_images():
                        break
        self._hub.sync(timeout=PATIENCE_S)
        narrator.check(
            self._holds(self._hub, "alarms") and self._holds(self._hub, "readings"),
            f"after {time.monotonic() - began_at:.1f} s the hub has each reading, once, in order",
        )

    def _name_holes(self) -> None:
        arrived = {event.id for event in self._hub.read("images")}
        images = enumerate(self._published["images"], 1)
        missing = [("images", "gateway", n) for n, event in images if event.id not in arrived]
        holes, named = whole_status(self._hub)["holes"], []
        for hole in holes:
            channel, origin = hole["channel"], hole["origin_name"]
            self._narrator.note(
                f"hole in {channel} from {origin}: {hole['first']} to {hole['last']}"
            )
            named += [(channel, origin, n) for n in range(hole["first"], hole["last"] + 1)]
        self._narrator.check(
            bool(missing) and sorted(named) == missing,
            f"{len(arrived)} images arrived, and its status names exactly the other {len(missing)}",
        )

    def _count_bytes(self, traffic: bytes) -> None:
        """The images are noise, which nothing compresses. All else is charged to the readings."""
        images = [event.data for event in self._hub.read("images")]
        image_bytes = sum(map(len, images))
        other_bytes, readings = len(traffic) - image_bytes, self._published["readings"]
        json_bytes = sum(len(msgspec.json.encode(event.data)) for event in readings)
        is_encrypted = not any(image[:16] in traffic for image in images)
        self._narrator.note(
            f"TCP carried {_kb(len(traffic))}, both ways: "
            f"{_kb(image_bytes)} of images, and {_kb(other_bytes)} for all else."
        )
        self._narrator.check(
            0 < other_bytes < json_bytes and is_encrypted,
            f"that is {other_bytes / len(readings):.1f} bytes a reading, encrypted; "
            f"its JSON alone is {json_bytes / len(readings):.0f}",
        )

    def _type(self, machine: str, line: str) -> str:
        self._narrator.command(machine, f"tidelog {line}")
        return self._stage.run(machine, *shlex.split(line))

    def _reading(self) -> dict[str, float]:
        gauss = self._random.gauss
        return {"bar": round(gauss(4.2, 0.1), 2), "celsius": round(gauss(18, 0.5), 1)}

    def _publish(self, channel: str, values: list[Any]) -> None:
        receipts = self._gateway.publish_many(channel, [Event(value) for value in values])
        self._published[channel] += [Event(v, own.id) for v, own in zip(values, receipts)]

    def _holds(self, bus: Bus, channel: str) -> bool:
        return [Event(own.data, own.id) for own in bus.read(channel)] == self._published[channel]

    def _writer_pid(self) -> int:
        return int(whole_status(self._gateway)["actors"]["writer"]["pid"])

    def _kept_images(self) -> int:
        channels = whole_status(self._gateway)["channels"]
        return sum(own["events"] for own in channels if own["name"] == "images")


def _kb(size: int) -> str:
    return f"{size / 1000:,.0f} kB"
