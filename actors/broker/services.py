"""The parts of the broker that exist once the writer has said what is committed."""

from ...model.batch import Change, Entry, Stored
from ...model.dropped import Dropped
from ...model.grants import RemoteClient
from ...model.settings import Settings
from ...model.state import End, JournalState
from ...model.status import NodeStatus
from ...model.units import counted
from ...transport.messages.carrying import CarryRequest
from ...transport.messages.catalog import GetCatalog, PageCatalog, SetType
from ...transport.messages.client import (
    AwaitCopies,
    Copied,
    GetPeers,
    Locate,
    PageChannels,
    Poll,
    PollLatest,
    Publish,
    Sync,
    Trim,
)
from ...transport.messages.consumers import ConsumerChange, GetConsumers, PageConsumers
from ...transport.messages.envelope import Body, refuse
from ...transport.messages.internal.broker import CommittedEnd, GetCommittedEnd, Role
from ...transport.messages.internal.link import Follow, Store
from ...transport.messages.internal.reader import FindFirsts, FindSpans, FirstsFound, ReadBatches
from ...transport.messages.internal.writer import GetOutlook, Prospects, Settle
from .backfill import Backfill
from .catalog import Catalog
from .channel_list import list_channels
from .committed import Committed
from .consumers import NamedConsumers
from .control_write import ControlWrite
from .dedup import GivenIds
from .delivery import Delivery
from .full import FullChannels
from .lags import list_consumers
from .originals import Searches
from .outbox import OWNER, Caller, Outbox
from .publishing import Publishing
from .questions import Questions
from .queue import PEERS, Write
from .risks import Risks
from .space import Limits, Space
from .tasks import Tasks, Wait, Work
from .upkeep import Upkeep
from .waiters import Waiters
from .write_path import WritePath

_HOUSEKEEPING_S = 1.0
_SETTLE_S, _FORECAST_S = 5.0, 0.5


class Services:
    def __init__(
        self,
        settings: Settings,
        committed: Committed,
        path: WritePath,
        outbox: Outbox,
        tasks: Tasks,
        questions: Questions,
        limits: Limits,
        most_local_polls: int,
    ) -> None:
        self._settings, self.committed, self._path = settings, committed, path
        self._outbox, self._tasks, self._questions = outbox, tasks, questions
        self._began_at = tasks.clock()
        self.ids = GivenIds(settings.dedup_ids, committed, tasks)
        self._searches = Searches(committed)
        self._catalog = Catalog(committed.state, settings.catalog == "strict")
        self._space = Space(settings, committed, limits, path.queue)
        self._full = FullChannels(self._space, tasks, outbox)
        self._publishing = Publishing(
            settings, committed, self.ids, self._searches, self._catalog, path, self._full
        )
        self._waiters = Waiters(committed, tasks, most_local_polls)
        self._delivery = Delivery(committed, self._waiters, outbox, tasks.clock)
        self._consumers = NamedConsumers(committed.state, self._delivery, tasks.clock)
        self.backfill = Backfill(
            settings, committed, self.ids, self._searches, path, outbox, tasks, self._full
        )
        tasks.start("expire", self._expire())
        self.upkeep = Upkeep(committed, tasks, questions)
        self._risks = Risks(settings, committed, self._space, outbox, tasks, questions)

    def serve(self, caller: Caller, body: Body, client: RemoteClient | None, now: float) -> None:
        if isinstance(body, Publish):
            self._publishing.publish(caller, body, client, now)
            return
        serve = self._tasks.serve
        is_link = client is None and caller.address == self._outbox.address_of("peer-link")
        if isinstance(body, Poll | Locate):
            body.filter.check()
            body.filter = client.narrow(body.filter) if client else body.filter
        match body:
            case PollLatest():
                serve(caller, "poll", self._delivery.poll_latest(caller, body))
            case Poll():
                serve(caller, "poll", self._delivery.poll(caller, body))
            case Locate():
                serve(caller, "locate", self._locate(caller, body))
            case Follow() if is_link:
                serve(caller, "follow", self._follow(body))
            case Store() if is_link:
                self.backfill.store(caller, body, now)
            case ReadBatches() if is_link:
                serve(caller, "backfill", self.backfill.serve(body))
            case FindSpans() if is_link:
                serve(caller, "backfill", self.backfill.find_spans(body))
            case FindFirsts() if is_link:
                serve(caller, "backfill", self.committed.read(body, FirstsFound, PEERS))
            case PageChannels():
                serve(caller, "channels", self._list_channels(body.after))
            case AwaitCopies():
                if client:
                    client.check_write(body.channel)
                serve(caller, "copies", self._await_copies(caller, body))
            case GetConsumers() | PageConsumers():
                after = body.after if isinstance(body, PageConsumers) else None
                listing = list_consumers(self.committed, self._delivery, self._consumers, after)
                serve(caller, "consumers", listing)
            case GetCatalog() | PageCatalog():
                after = body.after if isinstance(body, PageCatalog) else None
                serve(caller, "catalog", self._catalog.list(after))
            case SetType():
                self._change(caller, self._catalog.change(body), now)
            case GetCommittedEnd():
                self._outbox.reply(caller, CommittedEnd(self.committed.end))
            case Trim():
                serve(caller, "trim", self._trim(body))
            case GetPeers():
                serve(caller, "peers", self._questions.ask("peer-link", body, caller.key))
            case Sync():
                asking = self._questions.ask("peer-link", body, caller.key, body.timeout_s)
                serve(caller, "sync", asking)
            case _ if isinstance(body, CarryRequest):
                serve(caller, "carry", self._questions.ask("peer-link", body, caller.key))
            case _ if isinstance(body, ConsumerChange):
                self._change(caller, self._consumers.change(body, client), now)
            case _:
                self._outbox.reply(caller, refuse(body))

    def _locate(self, caller: Caller, request: Locate) -> Work[Body]:
        yield from self._catalog.check_filter(request.filter)
        return (yield from self._delivery.locate(caller, request))

    def _follow(self, request: Follow) -> Work[Body]:
        if request.settle:
            yield from self._settle("writer", PEERS)
        return (yield from self.backfill.follow(request))

    def _settle(self, role: Role, asker: str) -> Work[None]:
        yield from self._questions.ask_briefly(role, Settle(), asker, _SETTLE_S)

    def _note_taken(self) -> Work[None]:
        if (roster := self._space.limits.roster) and roster.peers:
            yield from self._settle("peer-link", OWNER)

    def _list_channels(self, after: str) -> Work[Body]:
        if not after:
            yield from self._note_taken()
            yield from self._settle("writer", OWNER)
        return (yield from list_channels(self.committed, self._space, after))

    def _trim(self, request: Trim) -> Work[Body]:
        yield from self._note_taken()
        return (yield from self._questions.ask("writer", request, OWNER))

    def add_outlook(self, status: NodeStatus) -> Work[None]:
        status.consumers_at_risk = self._risks.consumers()
        if (roster := self._space.limits.roster) and roster.peers:
            reply = yield from self._questions.ask_briefly(
                "writer", GetOutlook(True), OWNER, _FORECAST_S
            )
            status.forecast = reply.forecast if isinstance(reply, Prospects) else None

    def _await_copies(self, caller: Caller, request: AwaitCopies) -> Work[Body]:
        """A peer's position passes what this node could no longer serve it, so that is no copy."""
        state, first, last = self.committed.state, request.first.seq, request.last.seq
        state.resolve(str(request.last))
        reply = yield from self._questions.ask("peer-link", request, caller.key, request.timeout_s)
        is_damaged = any(gap.first <= last and first <= gap.last for gap in state.gaps)
        retention = self.committed.retention
        is_gone = first <= max(retention.floor, retention.gone(request.channel).last)
        return Copied(0) if is_damaged or is_gone else reply

    def _change(self, caller: Caller, change: ControlWrite | Body, now: float) -> None:
        if isinstance(change, ControlWrite):
            timeout_s = self._settings.write_timeout
            self._path.submit(Write(change, [caller], caller.key, now, timeout_s))
        else:
            self._outbox.reply(caller, change)

    def commit(self, changes: list[Change], end: End) -> None:
        """Only what the replies and the next group depend on. Tasks do the rest."""
        entries = [change for change in changes if isinstance(change, Stored)]
        if len(entries) < len(changes):
            self._consumers.on_commit(changes)
            self._space.on_commit(changes)
        self.committed.apply(changes, end, self._tasks.clock())
        for entry in entries:
            if isinstance(entry, Entry) and entry.id_digests:
                self.ids.window.add(entry.id_digests)
        self._publishing.expectations.on_commit(entries)
        self._searches.on_commit(entries)
        self.backfill.on_commit(changes)
        self._waiters.on_commit(entries)

    def on_removal(self, pages: list[JournalState]) -> None:
        self.committed.window.expire(self._tasks.clock(), self.committed.retention.floor)
        self.backfill.on_removal(pages)
        self.upkeep.on_removal()
        self._risks.on_loss.give()

    def on_dropped(self, part: Dropped) -> None:
        self.backfill.on_dropped(part)
        self.upkeep.on_removal()
        self._risks.on_loss.give()

    def problems(self, now: float) -> list[str]:
        problems = [self.committed.damage, self._catalog.problem, self._full.problem]
        if self.ids.unloaded and now - self._began_at > self._settings.write_timeout:
            problems.append(
                f"{counted(self.ids.unloaded, 'given id')} must still be loaded, "
                "and publishes that give ids wait for that"
            )
        return [problem for problem in problems if problem]

    def _expire(self) -> Work[None]:
        while True:
            yield Wait("time", self._tasks.clock() + _HOUSEKEEPING_S)
            self.committed.window.expire(self._tasks.clock(), self.committed.retention.floor)
            self.committed.selector.forget()
