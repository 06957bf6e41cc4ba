"""What clients and a node say about named consumers."""

from typing import Annotated

from msgspec import Meta

from ...model.consumers import ConsumerStatus
from ...model.filter import Filter
from .client import Count, Message
from .features import PAGES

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


class PageConsumers(Message, tag=35):
    feature = PAGES

    after: str


class Consumers(Message, tag=25):
    consumers: list[ConsumerStatus]
    more: bool = False


ConsumerChange = OpenConsumer | Commit | Hold | ResetConsumer
ConsumerMessage = ConsumerChange | Held | GetConsumers | PageConsumers | Consumers
