"""Lists consumers, with how far each is behind. The reader counts a whole page in one pass."""

from ...model.consumers import Consumer, ConsumerStatus, consumers_after
from ...model.errors import CursorExpiredError, TidelogError
from ...model.filter import Filter
from ...model.listing import Rows, take_page
from ...model.steps import parts
from ...model.units import format_duration
from ...transport.messages.client import Failure
from ...transport.messages.consumers import Consumers
from ...transport.messages.internal.reader import Counted, CountEvents
from .committed import Committed
from .consumers import NamedConsumers
from .delivery import Delivery
from .expiry import Expired
from .outbox import OWNER
from .tasks import Work

_READERS_PER_PASS = 4000


def list_consumers(
    committed: Committed, delivery: Delivery, pools: NamedConsumers, after: str | None
) -> Work[Consumers]:
    records: dict[str, Consumer] = {}

    def rows() -> Rows[ConsumerStatus]:
        for name, consumer in consumers_after(committed.state, after):
            records[name], filter = consumer, consumer.as_listed(name)
            selection = filter.channel, filter.types, filter.subject
            yield ConsumerStatus(name, *selection, consumer.cursor, 0, None, 0, pools.running(name))

    page, more = yield from take_page(rows(), after is not None)
    for statuses in parts(page, _READERS_PER_PASS):
        behind: list[ConsumerStatus] = []
        readers: list[tuple[Filter, int]] = []
        for status in statuses:
            consumer = records[status.name]
            try:
                start = yield from delivery.expiry.start(
                    consumer.filter, status.cursor, consumer.repairs
                )
            except TidelogError as error:
                status.lag, status.backlog, status.problem = None, None, error.code
                continue
            if isinstance(start, Expired):
                status.lag, status.problem = None, CursorExpiredError.code
                status.backlog = start.events
            elif ledger := consumer.ledger:
                status.lag = status.backlog = sum(own.events for own in ledger.unfinished)
                start.seq = max(start.seq, ledger.reached.seq)
            if (yield from delivery.has_news(consumer.filter, start.seq)):
                behind.append(status)
                readers.append((consumer.filter, start.seq))
        for status, count in zip(behind, (yield from _count(committed, readers)), strict=True):
            if isinstance(count, Failure):
                committed.note_failure(count)
                status.lag, status.backlog, status.problem = None, None, count.message
            else:
                status.backlog = (status.backlog or 0) + count
                status.lag = None if status.problem else status.backlog
    for status in page:
        if not status.problem and (stuck := [own for own in status.running if own.is_stuck]):
            time = format_duration(stuck[0].seconds)
            status.problem = f"event {stuck[0].id} has run for {time}, with no job_timeout"
    return Consumers(page, more)


def _count(committed: Committed, readers: list[tuple[Filter, int]]) -> Work[list[int | Failure]]:
    if not readers:
        return []
    try:
        query = CountEvents(readers, committed.state.head)
        return (yield from committed.read(query, Counted, OWNER)).counts
    except TidelogError as error:
        return [Failure.of(error)] * len(readers)
