"""What each message in format2/wire.json means, by its name there.

Fields are given by name, and have values that differ, so that none can move unnoticed.
A bytes field is opaque here: test_format2.py opens real ones.
"""

from tidelog.model import status
from tidelog.model.catalog import EventType, TypeStatus
from tidelog.model.channels import ChannelRow
from tidelog.model.consumers import ConsumerStatus
from tidelog.model.cursor import Cursor
from tidelog.model.exchange import FileId
from tidelog.model.filter import Filter
from tidelog.model.grants import Peer
from tidelog.model.ledger import Ledger, Letters, Running, Stage, Stretch
from tidelog.model.peer_record import Bookmark, Condition, Spending
from tidelog.model.policies import Policy, Rule
from tidelog.model.ranges import Inventory, RangeSet
from tidelog.model.state import End
from tidelog.model.terms import Budget, Terms
from tidelog.transport.messages import carrying, catalog, client, consumers, joining, peer
from tidelog.transport.messages.internal.broker import CommittedEnd, GetCommittedEnd
from tidelog.transport.messages.internal.supervisor import Rename


def some(first):
    return Inventory({"orders": {7: RangeSet([first, first + 2, 90, 99])}})


AT, LATER, CURSOR = (
    Cursor(seq=5, epoch=7),
    Cursor(seq=6, epoch=8),
    "1000000000000005-0000000000000007",
)
FILTER = Filter(
    channel="orders.*,refunds", types=("order.*",), subject="alice", within=("orders.eu",)
)
FEATURES = "pages", "lanes", "copies", "policies", "lists", "ledgers"
RUNNING = [Running(id="o-1", cursor=CURSOR, events=2, attempt=3, seconds=4.5, is_stuck=True)]
LEDGER = Ledger(
    reached=AT,
    unfinished=[
        Stretch(first=4, last=9, events=3, tries=5, stage=stage)
        for stage in (Stage.WAITING, Stage.RUNNING, Stage.ORPHANED)
    ],
    retried=[Stretch(first=11, last=12, events=2, tries=1, stage=Stage.FATAL)],
    is_final=False,
    serial=6,
    is_exact=True,
)
CONDITION = Condition(name="edge", problems=("the disk is full",))
CROSSING = peer.Crossing(position=4, truncated=True, digest=b"digest", skipped=5)
PAGE = peer.Batches(
    batches=b"batches",
    position=4,
    truncated=True,
    runs=b"runs",
    between=[(1, "orders", 7, 2, 3)],
    expired=some(1),
    superseded=peer.Superseded(spans=some(2), head=9),
    names={7: "edge"},
)
PEER_STATUS = status.PeerStatus(
    name="edge",
    connected=True,
    last_seen="2001-02-03T04:05:06Z",
    behind=1,
    unsent=2,
    backfill_requests=3,
    backfill_answers=4,
    events_received=5,
    key_in_use_twice=True,
    problem="slow",
    bytes_sent=6,
    bytes_received=7,
    budget_left_bytes=8,
    held_by_budget=True,
    untaken=9,
    holes={"images": 10},
    their_problems=["full"],
    node_name="gw7",
)
NODE_STATUS = status.NodeStatus(
    name="hub",
    version="0.2.0",
    pid=1,
    healthy=False,
    problems=["full"],
    head=CURSOR,
    address="hub.example:7400",
    disk_free_bytes=2,
    journal_bytes=3,
    queue_bytes=4,
    audit_dropped=5,
    channels=[status.ChannelStatus(name="orders", events=6)],
    holes=[
        status.Hole(channel="images", origin="07", first=2, last=4, events=3, origin_name="edge")
    ],
    actors={"writer": status.ActorStatus(pid=7, restarts=8, rss_bytes=9, state="stalled")},
    peers=[PEER_STATUS],
    counters=status.Counters(
        published=1,
        backfilled=2,
        duplicates=3,
        groups=4,
        sync_seconds=5.5,
        syncs_within=list(range(13)),
        write_timeouts=6,
        write_failures=7,
        queue_full=8,
        channel_full=9,
    ),
    waits=[status.WaitStatus(request="Poll", waiting_for="events", count=1, longest_s=2.5)],
    forecast=status.Forecast(seconds=60, channel="images", limit="disk", outcome="drops"),
    consumers_at_risk=[status.ConsumerAtRisk(name="billing", state="near")],
    bridges=[
        status.BridgeStatus(
            name="site",
            system="mqtt",
            address="mqtt://broker.example",
            connected=True,
            lag=1,
            problem="slow",
            received=2,
            sent=3,
            set_aside=4,
            losses=5,
        )
    ],
)
RULE = Rule(
    priority="high", age=1.5, size=2, latest=True, until_peer=("hub",), until_consumer=("billing",)
)
LOAD = carrying.Load(priority="low", wanted=b"wanted", events=3, until=4)
COVER = carrying.Cover(
    lineage=(FileId(instance=1, serial=2, written_at=3.5),),
    echo=FileId(instance=4, serial=5, written_at=6.5),
    receive=("orders",),
    terms=Terms(ping_s=1.5),
    condition=CONDITION,
    held=some(1),
    enclosed=some(2),
    assumed=some(3),
    gone=some(4),
    superseded=some(5),
    names={7: "edge"},
)
"""Of a parcel. It is in pages.json."""
FOR_SITE = {"name": "site", "key": "KEY"}

CLIENTS = [
    client.Failure(code="cursor_expired", message="gone", cursor=f"{CURSOR}-3"),
    client.Done(
        trimmed=status.Trimmed(segments=1, bytes=2, events=3, losers=["hub"], spared=["alarms"])
    ),
    client.Hello(version="0.2.0"),
    client.Welcome(version="0.2.0", head=AT, features=FEATURES),
    client.Publish(
        channel="orders",
        count=2,
        payload=b"payload",
        since=AT,
        retry=False,
        expect=CURSOR,
        is_dead=True,
    ),
    client.Stored(head=LATER, first=AT, duplicates={1: Cursor(seq=2, epoch=7)}),
    client.Stale(head=AT),
    client.Locate(filter=FILTER, after=CURSOR, since_ms=1, last=2),
    client.Located(cursor=CURSOR, head=5, repairs=1, lost_ms=2),
    client.Poll(
        filter=FILTER,
        after=CURSOR,
        max_events=100,
        wait_s=1.5,
        repairs=2,
        until=3,
        takes_tables=True,
    ),
    client.PollLatest(
        filter=FILTER,
        after=CURSOR,
        max_events=100,
        wait_s=1.5,
        repairs=2,
        until=3,
        takes_tables=True,
    ),
    client.Events(slices=b"slices", cursor=CURSOR, truncated=False, repairs=2, is_compressed=True),
    client.PageChannels(after="orders"),
    client.Channels(
        channels=[
            ChannelRow(
                name="orders",
                events=1,
                bytes=2,
                policy=RULE,
                waiting=3,
                waiting_for={"peer hub": 3},
                dropped_untaken=4,
            )
        ],
        more=True,
    ),
    client.GetStatus(after="orders", channels=False),
    client.Status(part=NODE_STATUS, more=True),
    client.GetPeers(),
    client.Sync(peer="hub", timeout_s=1.5),
    client.Synced(level=["hub"], unreached={"site": "silent"}, unshared=["logs"]),
    client.AwaitCopies(channel="orders", first=AT, last=LATER, copies=2, timeout_s=1.5),
    client.Copied(copies=2),
    client.Trim(before_ms=1),
    client.GetAudit(),
    client.AuditLines(lines=["{}"]),
    consumers.OpenConsumer(name="billing", filter=FILTER, cursor=CURSOR, repairs=1),
    consumers.Commit(name="billing", cursor=CURSOR),
    consumers.Hold(name="billing", holder="pool", release=False, running=RUNNING, renews=True),
    consumers.Held(granted=False, has_retries=True),
    consumers.GetBooks(name="billing"),
    consumers.Books(
        filter=FILTER,
        ledger=LEDGER,
        letters=Letters(asked=RangeSet([1, 2]), resolved=RangeSet([3, 4])),
        is_held=True,
    ),
    consumers.SaveLedger(
        name="billing",
        holder="pool",
        cursor=CURSOR,
        ledger=LEDGER,
        resolved=RangeSet([3, 4]),
        running=RUNNING,
    ),
    consumers.RetryLetters(name="billing", ranges=RangeSet([1, 2]), given_up=RangeSet([3, 4])),
    consumers.ResetConsumer(name="billing", after=CURSOR),
    consumers.GetConsumers(),
    consumers.PageConsumers(after="billing"),
    consumers.Consumers(
        consumers=[
            ConsumerStatus(
                name="billing",
                channel="orders",
                types=("order.*",),
                subject="alice",
                cursor=CURSOR,
                lag=1,
                problem="stuck",
                backlog=2,
                running=RUNNING,
            )
        ],
        more=True,
    ),
    catalog.SetType(
        name="order.placed", entry=EventType(owner="shop", version="2", status="draft")
    ),
    catalog.GetCatalog(),
    catalog.PageCatalog(after="order.paid"),
    catalog.Types(
        types=[
            TypeStatus(
                type="order.placed",
                owner="shop",
                version="2",
                status="draft",
                consumers=["billing"],
            )
        ],
        more=True,
    ),
]
PEERS = [
    joining.Redeem(key="KEY", name="gw7", attempt="0123456789abcdef"),
    joining.Joined(
        inviter="hub",
        listed=Peer(
            name="gw7",
            key="KEY",
            address="gw7.example:7400",
            send=("down",),
            receive=("up",),
            ping="5m",
            linger=1.5,
            budget=("1MB/1d",),
        ),
    ),
    peer.Greet(
        version="0.2.0",
        instance=9,
        send=("up",),
        receive=("down",),
        features=FEATURES,
        opening=peer.Opening(
            terms=Terms(
                ping_s=1.5,
                linger_s=2.5,
                budgets=(Budget(size=1000, period_s=3.5),),
                policies=(Policy(pattern="alarms", priority="high"),),
            ),
            spending=Spending(clock_s=4.5, slots=((3.5, 1, 2),)),
            bookmark=Bookmark(position=4, witness=AT, grants=6),
            is_only_source=False,
            is_fragile=True,
            condition=CONDITION,
            high_bookmark=Bookmark(position=5, witness=AT, grants=7),
        ),
    ),
    peer.Notice(
        head=9,
        position=8,
        seen=7,
        lacking=6,
        offered=some(3),
        gone=some(4),
        flush=5,
        flushed=4,
        push=PAGE,
        start=peer.Start(position=3, head=AT, epoch=8),
        wants_all=True,
        is_stretch=False,
        superseded=peer.Superseded(spans=some(5), head=2),
        names={8: "site"},
        declined=peer.Declined(firsts=some(6), passed=3),
        wants_holes=False,
        holes={"images": 3},
    ),
    peer.Ask(wanted=some(1), after=4, until=5, max_bytes=8192, goes_on=True, begun=CROSSING),
    PAGE,
    CROSSING,
    peer.Bye(reason="it is stopping"),
    peer.NewCondition(condition=CONDITION),
]
COMMANDS = [
    carrying.OpenParcel(**FOR_SITE, cover=b"cover"),
    carrying.ParcelOpened(lacking=1, missed=2, gone=3),
    carrying.StorePage(**FOR_SITE, page=b"page", refused=["logs"]),
    carrying.PageStored(events=1, faults={"logs": "forbidden"}, full=["images"]),
    carrying.CloseParcel(**FOR_SITE, cover=b"cover", refused=["logs"]),
    carrying.ParcelClosed(lacking=1, shown=b"shown"),
    carrying.PlanParcel(**FOR_SITE, shown=b"shown", earlier=[b"cover"]),
    carrying.ParcelPlanned(cover=b"cover", loads=[LOAD], replaces=[True]),
    carrying.ReadPage(**FOR_SITE, load=LOAD, after=2, max_bytes=3, takes_runs=True),
    carrying.PageRead(page=b"page", events=2, position=3, truncated=True),
    # These are internal, but an upgraded command says them to a node that has not restarted.
    GetCommittedEnd(),
    CommittedEnd(end=End(segment=1, offset=2)),
    Rename(name="gw7"),
]

SAMPLES = {type(sample).__name__: sample for sample in CLIENTS + PEERS + COMMANDS}
# It has three flags, and no two of them may be alike in every sample.
SAMPLES["Notice of a stretch"] = peer.Notice(
    head=9, position=8, seen=None, lacking=0, is_stretch=True
)
