"""What clients and a node say about named consumers."""

from typing import Annotated

from msgspec import Meta

from ...model.consumers import ConsumerStatus
from ...model.filter import Filter
from ...model.ledger import MAX_RUNNING, Ledger, Letters, Running
from ...model.ranges import RangeSet
from .client import Count, Message
from .features import LEDGERS, PAGES

LEASE_S = 4.0

_Holder = Annotated[str, Meta(max_length=64)]
_AllRunning = Annotated[list[Running], Meta(max_length=MAX_RUNNING)]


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
    holder: _Holder
    release: bool = False
    running: _AllRunning = []
    """A hint, for the list of consumers."""
    renews: bool = False
    """A hint that it should be refused if the consumer was reset, or another pool's, meanwhile."""


class Held(Message, tag=22):
    granted: bool
    has_retries: bool = False
    """A hint that dead letters wait to be run again."""


class GetBooks(Message, tag=150):
    feature = LEDGERS

    name: str


class Books(Message, tag=151):
    filter: Filter
    ledger: Ledger
    letters: Letters
    is_held: bool


class SaveLedger(Message, tag=152):
    """A `Commit` with all that goes with it. It is `conflict` unless `holder` has the consumer.

    A pool sends it only to a node that has answered `GetBooks`, and does not ask each time.
    """

    name: str
    holder: _Holder
    cursor: str
    ledger: Ledger
    resolved: RangeSet
    running: _AllRunning


class RetryLetters(Message, tag=153):
    feature = LEDGERS

    name: str
    ranges: RangeSet
    given_up: RangeSet
    """The letters that can never be run again, having expired or gone. They count as resolved."""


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


ConsumerChange = OpenConsumer | Commit | Hold | ResetConsumer | GetBooks | SaveLedger | RetryLetters
ConsumerMessage = ConsumerChange | Held | Books | GetConsumers | PageConsumers | Consumers
