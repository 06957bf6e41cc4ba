"""Lists channels, with what waits on each. The reader counts a whole page in one pass."""

from ...model.channels import ChannelRow, Reader, Waiting
from ...model.listing import Rows, take_page
from ...transport.messages.client import Channels
from ...transport.messages.internal.reader import Counted, CountEvents
from .committed import Committed
from .outbox import OWNER
from .space import Space
from .tasks import Work

_READERS_PER_PAGE = 2000


def list_channels(committed: Committed, space: Space, after: str) -> Work[Channels]:
    counted: list[Waiting] = []
    readers: list[Reader] = []

    def rows() -> Rows[ChannelRow]:
        for names in committed.channels.after(after):
            for name in names:
                rule, lost = space.limits.rules.of(name), committed.retention.gone(name)
                claims = space.takers().awaited(name, rule)
                counted.append(Waiting(name, committed.state.channels[name], lost, rule, claims))
                readers.extend(counted[-1].readers)
                yield counted[-1].row
                if len(readers) > _READERS_PER_PAGE:
                    return

    page, more = yield from take_page(rows(), is_paged=True)
    if readers:
        floor = committed.retention.floor
        query = CountEvents([(own, max(seq, floor)) for own, seq in readers], committed.state.head)
        counts = (yield from committed.read(query, Counted, OWNER)).each()
        for waiting in counted:
            waiting.fill(counts)
    return Channels(page, more or len(readers) > _READERS_PER_PAGE)
