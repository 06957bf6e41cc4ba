"""The events that every system is given: about 256 bytes of JSON, a type and a subject."""

import random

import msgspec

TYPE = "reading.taken"
SUBJECTS = 10_000
BATCH = 1000

# Every system gets the same fast codec, so none is charged for a slow one.
encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode

_draw = random.Random(1)
_TRACES = [_draw.randbytes(70).hex() for _ in range(1009)]
_SUBJECTS = [f"probe-{n}" for n in range(SUBJECTS)]


def data(n: int) -> dict:
    return {
        "n": n,
        "site": "north-field",
        "celsius": 21.5,
        "humidity": 40,
        "ok": True,
        "firmware": "4.2.1-stable",
        "trace": _TRACES[n % 1009],
    }


def subject(n: int) -> str:
    return _SUBJECTS[n % SUBJECTS]


def batches(numbers: range) -> list[range]:
    return [numbers[start : start + BATCH] for start in range(0, len(numbers), BATCH)]
