"""One drive's life: a start on release 1, an upgrade, and cuts aimed at each kind of upkeep.

Every copy is verified before a node recovers it, and checked against the ledger once the node is
up. Where the next cut falls in the upgrade, the node gets no time for that, and one check serves
both.
"""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from random import Random

import msgspec

from support.releases import OURS
from tidelog.client import TidelogError
from tidelog.tools.chaos.history import Outcome, Violation, ViolationKind
from tidelog.tools.chaos.member import PATIENCE_S

from .box import Box, NotRecoveredError
from .clients import Clients, unexpected
from .drive import Drive

ANYWHERE = "anywhere"
AIMS = (
    *("release 1", "upgrade", "packing", "merging", "thinning"),
    *(ANYWHERE, "packing", "merging", "thinning", ANYWHERE),
)
"""The cuts of a whole life."""
AIMS_OF_A_LONG_UPGRADE = ("release 1", "release 1", "upgrade", "upgrade", "upgrade", *AIMS[2:7])

_LEAST_PUBLISHES, _MOST_PUBLISHES = 20, 200
"""Acknowledged between a start and its cut."""
_OLD_PUBLISHES = 300
_OLD_SEGMENTS_LEFT = 5
_LOOK_S = 0.001
_REWRITE_S, _UPGRADE_S = 0.01, 0.3
"""A cut comes up to this long after its aim is seen, so that it falls on every step."""


@dataclass
class Tally:
    cuts: int = 0
    during: Counter = field(default_factory=Counter)
    """By what the node was found to be doing, whatever the aim. A cut can count under several."""
    publishes: Counter = field(default_factory=Counter)
    events_dropped: int = 0
    violations: list = field(default_factory=list)


def live(folder, seed, aims, tally, release1, syncs=True):
    """Adds to `tally`, and ends at the first violation. With no `release1` it starts on ours."""
    with ExitStack() as stack:
        drive = stack.enter_context(Drive(folder))
        box = stack.enter_context(Box(drive, folder / "node.log", release1 or OURS, syncs))
        if not release1:
            box.upgrade()
        box.switch_on()
        box.wait_until_ready()
        if not syncs:
            drive.sync()  # The control must fail by what it loses, not by having no directory.
        clients = stack.enter_context(Clients(box, seed))
        try:
            _Life(box, clients, Random(seed), tally).go_through(aims)
        except NotRecoveredError as error:
            tally.violations.append(Violation(ViolationKind.NOT_RECOVERED, box.name, str(error)))
        except TidelogError as error:
            tally.violations.append(unexpected(error))
    ledger = clients.ledger + clients.policy_ledger
    tally.publishes.update(publish.outcome for publish in ledger)
    tally.events_dropped += len(clients.dropped)
    if tally.violations:
        (folder / "ledger.json").write_bytes(msgspec.json.encode(ledger))


class _Life:
    def __init__(self, box, clients, random, tally):
        self._box, self._clients, self._random, self._tally = box, clients, random, tally

    def go_through(self, aims):
        box, clients, tally = self._box, self._clients, self._tally
        files = box.files()
        for aim, following in zip(aims, [*aims[1:], None]):
            clients.start()
            self._wait_for_the_moment(aim, files)
            clients.stop()
            tally.during.update(box.cut_power())
            tally.cuts += 1
            if complaint := box.verify():
                tally.violations.append(Violation(ViolationKind.ALTERED, box.name, complaint))
            if following == "upgrade" and box.release != OURS:
                box.upgrade()
            files = box.files()
            box.switch_on()
            if following != "upgrade" or tally.violations:
                box.wait_until_ready()
                tally.violations += clients.check()
            if tally.violations:
                return

    def _wait_for_the_moment(self, aim, files_at_start):
        box, random = self._box, self._random
        if aim == "upgrade":
            self._watch(lambda: box.files() != files_at_start or aim not in box.activities())
            self._wait_within_the_upgrade()
            return
        count = random.randint(_LEAST_PUBLISHES, _MOST_PUBLISHES)
        self._wait_for_publishes(count + (_OLD_PUBLISHES if aim == "release 1" else 0))
        if aim != ANYWHERE:
            self._watch(lambda: aim in box.activities() and self._is_caught_in(aim))

    def _wait_within_the_upgrade(self):
        """Mostly not for long, since its first steps are the ones that come only once."""
        until = time.monotonic() + _UPGRADE_S * self._random.random() ** 3
        old = self._box.old_segments
        self._watch(lambda: time.monotonic() >= until or old() <= _OLD_SEGMENTS_LEFT)

    def _wait_for_publishes(self, count):
        ledger, before = self._clients.ledger, len(self._clients.ledger)
        if not self._watch(
            lambda: sum(it.outcome is Outcome.ACKNOWLEDGED for it in ledger[before:]) >= count
        ):
            self._clients.join()
            raise NotRecoveredError(f"it took under {count} publishes in {PATIENCE_S:g} s")

    def _is_caught_in(self, aim):
        """If so, it is left frozen."""
        time.sleep(self._random.uniform(0, _REWRITE_S))
        self._box.freeze()
        if not (is_caught := aim in self._box.activities()):
            self._box.thaw()
        return is_caught

    def _watch(self, condition):
        """False if it never came true."""
        deadline = time.monotonic() + PATIENCE_S
        while not (is_true := condition()) and time.monotonic() < deadline:
            self._box.check_running()
            time.sleep(_LOOK_S)
        return is_true
