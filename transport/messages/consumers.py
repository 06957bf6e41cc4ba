"""What clients and a node say about named consumers."""

from typing import Annotated

from msgspec import Meta

from ...model.consumers import ConsumerStatus
from ...model.filter import Filter
from .client import Count, Message

LEASE_S = 4.0


class OpenConsumer(Message, tag=19):
    """Answered with `Located`. A consumer that is new starts at `cursor`."""

    name: str
    filter: Filter
    cursor: str
    repairs: Count


class Commit(Message, tag=20):
    """Never moves a position back, so a late try is harmless."""

    name: str
    cursor: str


class Hold(Message, tag=21):
    """Takes or keeps a consumer for one pool, for `LEASE_S` from now."""

    name: str
    holder: Annotated[str, Meta(max_length=64)]
    release: bool = False


class Held(Message, tag=22):
    granted: bool


class ResetConsumer(Message, tag=23):
    name: str
    after: str | None
    """None removes the consumer."""


class GetConsumers(Message, tag=24):
    pass


class Consumers(Message, tag=25):
    consumers: list[ConsumerStatus]


ConsumerRequest = OpenConsumer | Commit | Hold | ResetConsumer | GetConsumers
ConsumerMessage = ConsumerRequest | Held | Consumers
