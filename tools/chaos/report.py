"""The result of a run, for people and as JSON."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from statistics import median

from msgspec import Struct

from ...model.errors import ChannelFullError
from ...model.files import FileName
from ..common.tables import print_table
from ..common.terminal import printable
from .history import NodeHistory, Outcome, PolicyHistory, Publish, Violation, ViolationKind
from .injector import Survived
from .rewrites import Rewrite
from .schedule import KILLS, ROLES, Actor, FaultKind

_EXAMPLES_PER_KIND = 5


class Faults(Struct):
    survived: int
    median_recovery_s: float | None
    worst_recovery_s: float | None


class Packing(Struct):
    """On all nodes together. A pack that was merged before anyone looked is not counted."""

    segments_packed: int
    packs: int
    merges: int
    """The packs that were made out of others."""


class Policies(Struct):
    """On all nodes together."""

    events_dropped: int
    """Each was acknowledged or delivered by a node, and was gone from it at the end."""
    events_spared: int
    """Each was still there after the node's retention had passed it."""
    alarms_delivered: int
    """Each had to wait for its consumer."""
    channel_full: int
    """Rejections."""


class Report(Struct):
    ok: bool
    seed: int
    nodes: int
    duration_s: float
    kills: Faults
    """Of actors and of whole nodes together."""
    kills_by_role: dict[str, int]
    """Of single actors."""
    kills_during: dict[Rewrite, int]
    """Those that struck a node while it was rewriting its history."""
    faults: dict[FaultKind, Faults]
    publishes: dict[Outcome, int]
    republishes: int
    errors: dict[str, int]
    """Why publishes were not acknowledged."""
    events_acknowledged: int
    packing: Packing
    policies: Policies
    violation_counts: dict[ViolationKind, int]
    violations: list[Violation]
    """The first few of each kind."""
    folder: str | None = None
    """Kept only after a failure."""


def make_report(
    seed: int,
    nodes: int,
    duration_s: float,
    survived: Sequence[Survived],
    ledger: Sequence[Publish],
    packs: Sequence[Collection[FileName]],
    policies: Policies,
    violations: Sequence[Violation],
) -> Report:
    """`packs` are all those that were seen, by node."""
    outcomes = Counter(publish.outcome for publish in ledger)
    acknowledged = {
        (publish.publisher, publish.serial): len(publish.events)
        for publish in ledger
        if publish.outcome is Outcome.ACKNOWLEDGED
    }
    killed = [it.fault.target for it in survived if it.fault.kind in KILLS]
    roles = Counter(target.role for target in killed if isinstance(target, Actor))
    counts: Counter[ViolationKind] = Counter()
    examples = []
    for violation in violations:
        counts[violation.kind] += 1
        if counts[violation.kind] <= _EXAMPLES_PER_KIND:
            examples.append(violation)
    return Report(
        ok=not violations,
        seed=seed,
        nodes=nodes,
        duration_s=round(duration_s, 1),
        kills=_summarise(survived, KILLS),
        kills_by_role={role: roles[role] for role in ROLES},
        kills_during={own: sum(own in it.during for it in survived) for own in Rewrite},
        faults={kind: _summarise(survived, [kind]) for kind in FaultKind},
        publishes={outcome: outcomes[outcome] for outcome in Outcome},
        republishes=len(ledger) - len({(it.publisher, it.serial) for it in ledger}),
        errors=dict(Counter(publish.error for publish in ledger if publish.error)),
        events_acknowledged=sum(acknowledged.values()),
        packing=Packing(
            segments_packed=sum(max((pack.last for pack in own), default=0) for own in packs),
            packs=sum(map(len, packs)),
            merges=sum(map(_count_merges, packs)),
        ),
        policies=policies,
        violation_counts=dict(counts),
        violations=examples,
    )


def count_policies(
    ledger: Sequence[Publish],
    histories: Sequence[NodeHistory],
    policy_histories: Sequence[PolicyHistory],
) -> Policies:
    """`ledger` is that of the channels that lose events."""
    acknowledged = [publish for publish in ledger if publish.outcome is Outcome.ACKNOWLEDGED]
    dropped = 0
    for history in policy_histories:
        had = {sent.label for it in acknowledged if it.node == history.node for sent in it.events}
        had.update(delivery.label for delivery in history.paged)
        dropped += len(had - {delivery.label for delivery in history.left})
    remains = [*(it.replay for it in histories), *(it.left for it in policy_histories)]
    return Policies(
        events_dropped=dropped,
        events_spared=sum(map(len, remains)),
        alarms_delivered=sum(len(history.paged) for history in policy_histories),
        channel_full=sum(publish.error == ChannelFullError.code for publish in ledger),
    )


def _count_merges(packs: Iterable[FileName]) -> int:
    """A merge is known by a smaller pack that it covers."""
    merges = reached = 0
    for pack in sorted(packs, key=lambda pack: (pack.last, -pack.first)):
        merges += pack.first <= reached
        reached = pack.last
    return merges


def _summarise(survived: Iterable[Survived], kinds: Sequence[FaultKind]) -> Faults:
    chosen = [it for it in survived if it.fault.kind in kinds]
    if times := [it.recovery_s for it in chosen if it.recovery_s is not None]:
        return Faults(len(chosen), round(median(times), 3), round(max(times), 3))
    return Faults(len(chosen), None, None)


def print_report(report: Report) -> None:
    rows = [(kind.replace("_", " "), faults) for kind, faults in report.faults.items()]
    print_table(
        ("fault", "survived", "median recovery", "worst recovery"),
        [
            (name, it.survived, _seconds(it.median_recovery_s), _seconds(it.worst_recovery_s))
            for name, it in [*rows, ("all kills", report.kills)]
        ],
    )
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in report.publishes.items())
    roles = ", ".join(f"{count:,} {role}" for role, count in report.kills_by_role.items())
    during = ", ".join(f"{count:,} {rewrite}" for rewrite, count in report.kills_during.items())
    print(f"\nkills      {roles}; of all kills, during a rewrite: {during}")
    print(f"publishes  {outcomes}; {report.republishes:,} repeated an earlier one")
    print(f"events     {report.events_acknowledged:,} acknowledged")
    packing = report.packing
    print(
        f"history    {packing.segments_packed:,} segments went into {packing.packs:,} packs; "
        f"{packing.merges:,} of those merged earlier ones"
    )
    policies = report.policies
    print(
        f"policies   {policies.events_dropped:,} events dropped, {policies.events_spared:,} "
        f"spared; {policies.alarms_delivered:,} alarms delivered, and {policies.channel_full:,} "
        "publishes met a full channel"
    )
    print(f"seed       {report.seed}\n")
    if report.ok:
        print("No violations: every promise was kept.")
        return
    for kind, count in report.violation_counts.items():
        print(f"violation: {kind} ({count:,})")
        for violation in report.violations:
            if violation.kind is kind:
                print(printable(f"  {violation.node or 'all nodes'}: {violation.detail}"))
    print(printable(f"\nFAILED. The nodes' directories and the ledger are in {report.folder}"))


def _seconds(value: float | None) -> str | None:
    return None if value is None else f"{value:.2f} s"
