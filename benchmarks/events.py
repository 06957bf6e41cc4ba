"""What every system is given: events of about 256 bytes of JSON, and readings of about 64."""

import random
from collections.abc import Iterator

import msgspec

TYPE = "reading.taken"
SUBJECTS = 10_000
BATCH = 1000

# Every system gets the same fast codec, so none is charged for a slow one.
encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode

_POOL_SIZE = 20_011
"""Five megabytes go by before an event's fields come round again, which no compressor sees."""
_SITES = "north-field", "south-field", "pump-house", "reservoir", "east-intake", "treatment-2"
_NOTES = (
    "sent to gateway {address} after {few} attempts, signal -{some} dBm, round trip {many} ms",
    "battery at {some}%, next calibration in {many} hours, last seen by the relay at {address}",
    "valve {few} moved to {some}% on a command from {address}, and settled within {many} ms",
    "{many} samples averaged and {some} discarded as outliers, clock set from {address}",
    "uplink {address} was busy, so {some} readings waited for {many} ms in queue {few}",
)


def _fields(draw: random.Random) -> dict:
    note = draw.choice(_NOTES).format(
        address="10.{}.{}.{}".format(draw.randrange(4), *draw.randbytes(2)),
        few=draw.randint(2, 9),
        some=draw.randint(10, 99),
        many=draw.randint(100, 9999),
    )
    return {
        "site": draw.choice(_SITES),
        "celsius": round(draw.gauss(18, 6), 2),
        "humidity": draw.randint(20, 95),
        "ok": draw.random() < 0.97,
        "firmware": f"4.{draw.randrange(3)}.{draw.randrange(8)}-stable",
        "trace": f"00-{draw.randbytes(16).hex()}-{draw.randbytes(8).hex()}-01",
        "note": note,
    }


_draw = random.Random(1)
_POOL = [_fields(_draw) for _ in range(_POOL_SIZE)]
_SUBJECTS = [f"probe-{n}" for n in range(SUBJECTS)]


def data(n: int) -> dict:
    return _POOL[n % _POOL_SIZE] | {"n": n}


def subject(n: int) -> str:
    return _SUBJECTS[n % SUBJECTS]


def readings() -> Iterator[tuple[dict, str]]:
    """An endless random walk, the same each time. Each reading has one of three subjects."""
    draw, bar, celsius, flow, is_on = random.Random(2), 4.21, 21.5, 130.6, True
    while True:
        bar += draw.gauss(0, 0.02) + (4.21 - bar) / 1000
        celsius += draw.gauss(0, 0.1) + (21.5 - celsius) / 1000
        flow += draw.gauss(0, 1) + (130.6 - flow) / 1000
        is_on ^= draw.random() < 0.01
        reading = {
            "pressure_bar": round(bar, 2),
            "temp_c": round(celsius, 1),
            "flow_lpm": round(flow, 1),
            "pump": "on" if is_on else "off",
        }
        yield reading, draw.choice(("pump-1", "pump-2", "pump-3"))


def batches(numbers: range) -> list[range]:
    return [numbers[start : start + BATCH] for start in range(0, len(numbers), BATCH)]
