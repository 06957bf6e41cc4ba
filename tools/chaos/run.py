"""One run from start to end: break, heal, check, report. However it ends, no process is left."""

import secrets
import shutil
import tempfile
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import msgspec

from ..common.signals import exit_on_signal
from ..common.terminal import print_json, progress_bar, say
from .checker import check
from .cluster import Cluster
from .history import Violation
from .injector import Injector
from .member import PATIENCE_S
from .policy_checker import check_policies
from .report import Report, count_policies, make_report, print_report
from .schedule import KILLS, make_schedule
from .workload import Workload

_TICK_S = 0.2
_MOST_UNRECOVERED_KILLS = 3
_MOST_THREADS = 1000
"""They are started as needed. Neither a client nor a fault should have to wait for one."""


def run_chaos(nodes: int, duration_s: float, seed: int | None, as_json: bool) -> bool:
    """Returns whether every promise was kept."""
    seed = secrets.randbelow(1_000_000) if seed is None else seed
    with exit_on_signal():
        folder = Path(tempfile.mkdtemp(prefix="tidelog-chaos-"))
        report = None
        try:
            report = _Run(seed, nodes, duration_s, folder).perform()
        finally:
            if report is None or report.ok:
                shutil.rmtree(folder, ignore_errors=True)
    if as_json:
        print_json(msgspec.to_builtins(report))
    else:
        print_report(report)
    return report.ok


class _Run:
    def __init__(self, seed: int, nodes: int, duration_s: float, folder: Path) -> None:
        self._seed, self._duration_s, self._folder = seed, duration_s, folder
        self._schedule = make_schedule(seed, nodes, duration_s)
        self._violations: list[Violation] = []
        self._cluster = Cluster(self._schedule, folder)
        self._workload = Workload(self._cluster.members.values(), self._violations)
        self._injector = Injector(self._cluster, self._violations)
        self._faults: list[Future[None]] = []

    def perform(self) -> Report:
        nodes, workload = self._schedule.nodes, self._workload
        with ExitStack() as stack:
            threads = stack.enter_context(ThreadPoolExecutor(_MOST_THREADS))
            stack.callback(self._cluster.stop)
            stack.callback(self._injector.abandon)
            stack.callback(self._workload.abandon)

            say(f"Starting {', '.join(nodes)} with seed {self._seed}")
            self._cluster.start()
            self._workload.start(self._seed, threads)
            say(f"Breaking things for {self._duration_s:g}s")
            lasted_s = self._break_things(threads)
            say("Healing, and waiting for the nodes to converge")
            self._heal(lasted_s)
            say("Checking every node")
            workload.stop_following()
            policy_histories = workload.policy_histories()
            histories = workload.histories()
            self._cluster.note_packs()
            violations = [
                *self._violations,
                *(own for own in self._cluster.quitters() if own not in self._violations),
                *check(workload.ledger, histories),
                *check_policies(workload.policy_ledger, policy_histories),
            ]

        survived = self._injector.survived
        packs = [member.packs for member in self._cluster.members.values()]
        ledger = workload.ledger + workload.policy_ledger
        policies = count_policies(workload.policy_ledger, histories, policy_histories)
        report = make_report(
            self._seed, len(nodes), lasted_s, survived, ledger, packs, policies, violations
        )
        if not report.ok:
            evidence = {
                "ledger": ledger,
                "histories": histories,
                "policy_histories": policy_histories,
                "schedule": self._schedule,
            }
            for name, value in evidence.items():
                (self._folder / f"{name}.json").write_bytes(msgspec.json.encode(value))
            report.folder = str(self._folder)
        return report

    def _break_things(self, threads: Executor) -> float:
        """Returns how long it went on. It ends early once the run has failed.

        The schedule stands still while many kills await recovery. Otherwise a slow machine falls
        ever further behind, and the faults strike nodes that never got to do any work.
        """
        waiting = self._schedule.faults[::-1]
        began_at, now_s, scheduled_s = time.monotonic(), 0.0, 0.0
        kills: list[Future[None]] = []
        with progress_bar("chaos") as show:
            while now_s < self._duration_s and not (self._violations or self._cluster.quitters()):
                show(now_s, self._duration_s, self._progress())
                self._cluster.note_packs()
                next_s = waiting[-1].at_s if waiting else self._duration_s
                time.sleep(max(0.0, min(_TICK_S, next_s - scheduled_s)))
                before_s, now_s = now_s, time.monotonic() - began_at
                kills = [kill for kill in kills if not kill.done()]
                if len(kills) >= _MOST_UNRECOVERED_KILLS:
                    time.sleep(_TICK_S)
                    now_s = time.monotonic() - began_at
                    continue
                scheduled_s += now_s - before_s
                while waiting and waiting[-1].at_s <= scheduled_s:
                    fault = waiting.pop()
                    self._faults.append(threads.submit(self._injector.inject, fault))
                    if fault.kind in KILLS:
                        kills.append(self._faults[-1])
        return now_s

    def _progress(self) -> str:
        survived = self._injector.survived
        kills = sum(it.fault.kind in KILLS for it in survived)
        publishes = len(self._workload.ledger) + len(self._workload.policy_ledger)
        return f"{len(survived):,} faults, {kills:,} kills, {publishes:,} publishes"

    def _heal(self, lasted_s: float) -> None:
        """The nodes of a slow machine fall behind for as long as the faults last."""
        patience_s = PATIENCE_S + lasted_s
        self._injector.heal(patience_s)
        self._workload.stop_publishing()
        if self._violations or self._cluster.quitters():
            self._injector.abandon()  # Some recoveries may never come.
        for fault in self._faults:
            fault.result()
        self._violations += self._cluster.quitters() or self._cluster.converge(patience_s)
