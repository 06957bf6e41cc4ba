"""The command: the control, then lives until there have been enough cuts, then the report."""

import argparse
import secrets
import shutil
import sys
import tempfile
from collections import Counter
from itertools import cycle
from pathlib import Path

from support.release1 import install, why_absent
from tidelog.tools.chaos.history import Outcome, ViolationKind
from tidelog.tools.chaos.rewrites import Rewrite
from tidelog.tools.common.signals import exit_on_signal

from .drive import CannotMountError
from .life import AIMS, AIMS_OF_A_LONG_UPGRADE, ANYWHERE, Tally, live

_EXAMPLES = 10


def control(seed):
    """Whether the same check catches a node that never syncs."""
    tally = Tally()
    with tempfile.TemporaryDirectory(prefix="tidelog-soak-") as folder:
        live(Path(folder), seed, [ANYWHERE] * 3, tally, None, syncs=False)
    lost = sum(violation.kind is ViolationKind.LOST for violation in tally.violations)
    print(f"control     with syncs disabled, cut {tally.cuts} lost {lost:,} acknowledged events")
    if not lost:
        print_violations(tally.violations)
    return lost > 0


def soak(cuts, seed, release1):
    tally, plans = Tally(), cycle([AIMS, AIMS_OF_A_LONG_UPGRADE])
    while tally.cuts < cuts and not tally.violations:
        folder = Path(tempfile.mkdtemp(prefix="tidelog-soak-"))
        try:
            live(folder, seed + tally.cuts, next(plans)[: cuts - tally.cuts], tally, release1)
        finally:
            if not tally.violations:
                shutil.rmtree(folder)
        print(f"{tally.cuts} of {cuts} cuts", file=sys.stderr)
    activities = "release 1", "upgrade", *Rewrite
    print(f"cuts        {tally.cuts:,}")
    print("during     ", ", ".join(f"{tally.during[own]:,} {own}" for own in activities))
    print("publishes  ", ", ".join(f"{tally.publishes[own]:,} {own}" for own in Outcome))
    print(f"policies    {tally.events_dropped:,} events dropped")
    print_violations(tally.violations)
    if tally.violations:
        print(f"FAILED. The image as the last cut left it, and the ledger, are in {folder}")
    return not tally.violations


def print_violations(violations):
    counts = Counter(violation.kind for violation in violations)
    print("violations ", ", ".join(f"{n:,} {kind}" for kind, n in counts.items()) or "none")
    for violation in violations[:_EXAMPLES]:
        print(f"  {violation.kind}: {violation.detail}")


def main():
    parser = argparse.ArgumentParser(prog="python -m soak", description="Real power cuts.")
    parser.add_argument("cuts", type=int)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1_000_000))
    arguments = parser.parse_args()
    if arguments.cuts < 1:
        parser.error("cuts must be at least 1")
    if reason := why_absent():
        sys.exit(f"error: {reason}")
    print(f"seed        {arguments.seed}", flush=True)
    try:
        with exit_on_signal():
            if not control(arguments.seed):
                sys.exit("FAILED. The control lost nothing, so a cut here would prove nothing.")
            sys.exit(0 if soak(arguments.cuts, arguments.seed, install()) else 1)
    except CannotMountError as error:
        sys.exit(f"error: power cuts need a loop-mounted ext4 image, and {error}")


main()
