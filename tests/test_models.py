"""Data as the user's own classes, and what Python's tools see of the API."""

import asyncio
import dataclasses
import inspect
import pydoc
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar
from uuid import UUID

import msgspec
import numpy
import pandas
import pydantic
import pytest

from support import ROOT
from tidelog.client import (
    AsyncBus,
    Bus,
    Event,
    InvalidConfigError,
    InvalidEventError,
    connect,
    connect_async,
)

T = TypeVar("T")
FIELDS = {
    "total": Decimal("12345678901234567.89"),
    "at": datetime(2026, 3, 1, 9, 0, 0, 5, UTC),
    "id": UUID(int=7),
    "scan": b"\x00\xff\xfe>?",
}


@dataclasses.dataclass
class Plain:
    total: Decimal
    at: datetime
    id: UUID
    scan: bytes


class Packed(msgspec.Struct):
    total: Decimal
    at: datetime
    id: UUID
    scan: bytes


class Checked(pydantic.BaseModel, strict=True):
    total: Decimal
    at: datetime
    id: UUID
    scan: bytes = pydantic.Field(max_length=5)


class Named(pydantic.BaseModel):
    unit_price: Decimal = pydantic.Field(alias="unitPrice")
    page: pydantic.HttpUrl
    weight: float = 0.1


class Nested(pydantic.BaseModel):
    orders: dict[str, list[Checked | None]]
    pair: tuple[str, bytes]
    named: Named


@dataclasses.dataclass
class Mixed:
    inner: list[Checked]


@dataclasses.dataclass
class Count:
    n: int


class Image(pydantic.BaseModel):
    kind: Literal["image"] = "image"
    body: bytes


class Note(pydantic.BaseModel):
    kind: Literal["note"] = "note"
    body: str


class Unions(pydantic.BaseModel):
    tagged: list[Annotated[Image | Note, pydantic.Field(discriminator="kind")]]
    parts: list[Image | Note]
    numbers: list[bytes | int]
    either: str | bytes = "AAAA"


class Renamed(pydantic.BaseModel, extra="forbid"):
    written: int = pydantic.Field(0, serialization_alias="Written")
    read: int = pydantic.Field(0, validation_alias=pydantic.AliasPath("in", 0))


class OwnWays(pydantic.BaseModel):
    keys: dict[bytes, int]
    encoded: pydantic.Base64Bytes
    hexed: Annotated[
        bytes,
        pydantic.PlainSerializer(bytes.hex),
        pydantic.BeforeValidator(lambda own: bytes.fromhex(own) if isinstance(own, str) else own),
    ]
    declared: Image
    inferred: pydantic.SerializeAsAny[Image]


class Box(pydantic.BaseModel, Generic[T]):
    content: T


@pydantic.dataclasses.dataclass
class Positive:
    total: Decimal
    scan: bytes = b"\xff"
    n: int = pydantic.Field(1, gt=0)


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


PARTS = [Image(body=b"\xff"), Note(body="abcd"), Note(body="hi")]
NAMED = Named(unitPrice=FIELDS["total"], page="https://shop.example/a")


@pytest.mark.parametrize(
    "value",
    [
        *(model(**FIELDS) for model in (Plain, Packed, Checked)),
        NAMED,
        Nested(orders={"a": [Checked(**FIELDS), None]}, pair=("AAAA", b"\xff"), named=NAMED),
        Mixed([Checked(**FIELDS)]),
        Unions(tagged=PARTS, parts=PARTS, numbers=[b"\xff", 3]),
        Renamed(written=1, **{"in": [2]}),
        OwnWays(
            keys={b"abc": 1},
            encoded=b"/w==",
            hexed=b"\xff\x00",
            declared=PARTS[0],
            inferred=Image(body=b"abcd"),
        ),
        Box[bytes](content=b"\xff"),
        pydantic.RootModel[list[bytes]]([b"\xff"]),
        Positive(FIELDS["total"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_value_comes_back_equal_through_its_model(shared, channel, value):
    bus, model = shared.bus, type(value)
    bus.publish(channel, value, subject="s")
    bus.publish_many(channel, [Event(value)] * 2)
    with bus.publisher(channel) as out:
        out.send(value)
    assert shared.data(channel, model=model) == [value] * 4
    assert bus.latest(channel, model=model)["s"].data == value
    assert bus.subscribe(channel, after="0", model=model).poll().events[0].data == value


def test_one_kind_of_class_reads_what_another_wrote(shared, channel):
    shared.bus.publish(channel, Checked(**FIELDS))
    assert shared.data(channel, model=Plain) == [Plain(**FIELDS)]
    assert shared.data(channel)[0]["scan"] == "AP/+Pj8="


def test_pydantic_dataclass_is_validated(shared, channel):
    shared.bus.publish(channel, {"total": 1, "n": -1})
    with pytest.raises(InvalidEventError, match="greater than 0"):
        shared.data(channel, model=Positive)


def test_reading_and_writing_leave_a_models_own_json_as_it_was(shared, channel):
    shared.bus.publish(channel, image := Image(body=b"abcd"))
    assert shared.data(channel, model=Image) == [image]
    assert Box[Image](content=image).model_dump_json().endswith('"body":"abcd"}}')


def test_models_by_type_leave_other_types_plain(shared, channel):
    shared.bus.publish_many(channel, [Event({"n": 1}, type=type) for type in ("count", "other")])
    assert shared.data(channel, model={"count": Count}) == [Count(1), {"n": 1}]


def outcomes(take, count):
    found = []
    for _ in range(count):
        try:
            found.append(take())
        except InvalidEventError as error:
            found.append(error.cursor)
    return found


@pytest.mark.parametrize("misfit", [{"n": "x"}, b"bytes", None])
def test_event_that_does_not_fit_is_named_and_reading_goes_on(shared, channel, misfit):
    bus, sent = shared.bus, [Event({"n": 1}), Event(misfit), Event({"n": 3})]
    cursor = bus.publish_many(channel, sent)[1].cursor
    expected, how = [Count(1), cursor, Count(3)], {"after": "0", "model": Count}
    for events in bus.read(channel, **how), iter(bus.subscribe(channel, **how)):
        assert outcomes(lambda events=events: next(events).data, 3) == expected
    polled = bus.subscribe(channel, **how)
    assert outcomes(lambda: polled.poll().events.pop().data, 2) == expected[:2]
    assert (polled.cursor, polled.poll().events[0].data) == (cursor, Count(3))

    with asyncio.Runner() as runner:
        other = connect_async(shared.dir)

        async def take(events):
            return (await anext(events)).data

        for events in other.read(channel, **how), other.subscribe(channel, **how):
            assert outcomes(lambda events=events: runner.run(take(events)), 3) == expected
        runner.run(other.close())


class Unfinished(pydantic.BaseModel):
    part: "Undefined"  # noqa: F821


@pytest.mark.parametrize(
    "how", [{"model": Path}, {"model": 3}, {"model": Unfinished}, {"model": Count, "raw": True}]
)
def test_model_that_cannot_work_is_refused_at_once(shared, how):
    with pytest.raises(InvalidConfigError, match="model"):
        shared.bus.read("c", **how)


def test_scalars_of_numpy_and_pandas_are_plain_json(shared, channel):
    values = {
        numpy.int64(1): numpy.float32(0.1),
        "double": numpy.float64(2.5),
        "flag": numpy.bool_(True),
        "text": numpy.str_("a"),
        "day": numpy.datetime64("2026-03-01T09:00:00.000000001"),
        "at": pandas.Timestamp("2026-03-01 09:00", tz="UTC"),
        "absent": [pandas.NA, pandas.NaT, numpy.datetime64("NaT", "s")],
        "spans": [pandas.Timedelta(seconds=90), numpy.timedelta64(90, "s")],
    }
    shared.bus.publish(channel, values)
    (data,) = shared.data(channel)
    assert msgspec.convert(data.pop("spans"), list[timedelta]) == [timedelta(seconds=90)] * 2
    assert data == {
        "1": 0.1,
        "double": 2.5,
        "flag": True,
        "text": "a",
        "day": "2026-03-01T09:00:00.000000001",
        "at": "2026-03-01T09:00:00+00:00",
        "absent": [None] * 3,
    }


@pytest.mark.parametrize(
    ("value", "remedy"),
    [
        (numpy.arange(3), "its .tolist()"),
        ({"rows": pandas.DataFrame({"a": [1]})}, "its .to_dict()"),
        (Path("a"), "a PosixPath is not JSON. Send text, a dict"),
        (numpy.float32("nan"), "Use None or a string"),
        (Login(password="open"), "reveal it with a field_serializer"),
        (Unions(tagged=[], parts=[], numbers=[], either=b"a"), "Give them their own"),
        (Box[Any](content=b"\xff"), "Declare bytes as `bytes`"),
        (Decimal("NaN"), "Use None or a string"),
        (NAMED.model_copy(update={"weight": float("inf")}), "Use None or a string"),
    ],
)
def test_value_that_cannot_be_sent_names_the_remedy(shared, value, remedy):
    with pytest.raises(InvalidEventError) as caught:
        shared.bus.publish("c", value)
    assert remedy in str(caught.value)


def test_events_reach_a_data_frame_in_one_line(shared, channel):
    shared.bus.publish(channel, Plain(**FIELDS), subject="s", extensions={"shop": "north"})
    for how, total in ({"model": Plain}, FIELDS["total"]), ({"raw": True}, 1.2345678901234568e16):
        frame = pandas.json_normalize(own.to_dict() for own in shared.bus.read(channel, **how))
        assert [*frame.loc[0, ["subject", "shop", "data.total"]]] == ["s", "north", total]


def test_durations_take_a_timedelta(start):
    node = start(write_timeout=timedelta(seconds=30))
    node.process.add_peer("far", start("far").key, ping=timedelta(minutes=1))
    node.process.set_channel("c", age=timedelta(days=7))
    with connect(node.dir, timedelta(seconds=20)) as bus:
        bus.publish("c", 1, ttl=timedelta(hours=1))
        assert len(bus.subscribe("c", since=timedelta(hours=1)).poll(1, timedelta(1)).events) == 1


@pytest.mark.parametrize("kind", [Bus, AsyncBus])
def test_help_shows_real_signatures_and_a_wrong_keyword_blames_the_method(kind):
    text = pydoc.plaintext.document(kind)
    assert not [word for word in ("Generator", "Reading", "Flows", "Job", "*args") if word in text]
    assert "Receipt" in str(inspect.signature(kind.publish).return_annotation)
    assert "Iterator[" in str(inspect.signature(kind.read).return_annotation)
    assert "ttl" in inspect.signature(kind.publish).parameters
    bus = (connect if kind is Bus else connect_async)("absent")
    for name in ("publish", "read", "work"):
        with pytest.raises(TypeError, match=rf"^{kind.__name__}\.{name}\(\) got an unexpected"):
            getattr(bus, name)("c", colour=1)


TYPED = """
from dataclasses import dataclass
from typing import Any, assert_type

from tidelog.client import Event, Receipt, connect, connect_async


@dataclass
class Placed:
    total: int


def handle(event: Event[Placed]) -> None:
    assert_type(event.data, Placed)


bus = connect()
assert_type(bus.publish("orders", Placed(1)), Receipt)
for event in bus.read(["orders", "refunds"], model=Placed):
    assert_type(event, Event[Placed])
    assert_type(event.cursor, str)
assert_type(next(bus.read("orders")).data, Any)
assert_type(next(bus.read("orders", model={"placed": Placed})).data, Any)
assert_type(bus.latest("orders", model=Placed)["a"].data, Placed)
assert_type(bus.request("orders", model=Placed).data, Placed)
with bus.subscribe("orders", model=Placed) as orders:
    assert_type(orders.poll().events[0].data, Placed)
    assert_type(next(iter(orders)).data, Placed)
bus.work("orders", handle, consumer="c", model=Placed)
bus.read("orders", colour=1)  # type: ignore[call-arg]


async def main() -> None:
    bus = connect_async()
    assert_type((await bus.latest("orders", model=Placed))["a"].data, Placed)
    async for event in bus.read("orders", model=Placed):
        assert_type(event.data, Placed)
    async with bus.subscribe("orders", model=Placed) as orders:
        async for event in orders:
            assert_type(event.data, Placed)
"""


@pytest.mark.parametrize("checker", [("mypy", "--strict", "--follow-imports=silent"), ("pyright",)])
def test_type_checkers_see_the_model(tmp_path, checker):
    (tmp_path / "tidelog").symlink_to(ROOT)
    (tmp_path / "user.py").write_text(TYPED)
    command = sys.executable, "-m", *checker, "user.py"
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_client_imports_none_of_the_libraries_whose_values_it_takes():
    code = "import sys, tidelog.client; print(*{'numpy', 'pandas', 'pydantic'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"\n"
