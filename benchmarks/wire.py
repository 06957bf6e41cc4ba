"""Counts what crosses a link, in both directions.

Each trial runs in a process with a network namespace of its own. Local clients use unix sockets, so
that namespace's loopback carries the link and nothing else. Where no namespace can be made, the
link runs through a relay, which sees only TCP payload.
"""

import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tidelog.tools.common.proxy import Proxy

MTU = 1500
_SET_UP = f'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up mtu {MTU} gso_max_segs 1'
"""Without the last setting, 64 kB would pass as one packet, with one header."""
_LOOK_S = 0.1


def _counter(file: str, name: str) -> int:
    rows = [line.split() for line in Path("/proc/self/net", file).read_text().splitlines()]
    names, values = next(pair for pair in zip(rows[::2], rows[1::2]) if name in pair[0])
    return int(values[names.index(name)])


class Loopback:
    def route(self, address: str) -> str:
        return address

    def carried(self) -> int:
        """By IP's own counters. Whether a device's include its header depends on the driver."""
        size, packets = _counter("netstat", "InOctets"), _counter("snmp", "InReceives")
        assert size <= MTU * packets, "these are not the packets that a real link would carry"
        return size


class Relays:
    def __init__(self) -> None:
        self._sizes: list[int] = []

    def route(self, address: str) -> str:
        return Proxy(lambda: address, lambda chunk: self._sizes.append(len(chunk))).address

    def carried(self) -> int:
        return sum(self._sizes)


Wire = Loopback | Relays
Trial = Callable[[Wire], float]


@cache
def namespace_command() -> list[str]:
    """What to put before a command to give it a namespace. Empty where that is not allowed."""
    for flags in ("-n", "-rn"):
        command = ["unshare", flags, "sh", "-c", f'{_SET_UP} && exec "$@"', "sh"]
        if subprocess.run(["env", *command, "true"], capture_output=True).returncode == 0:
            return command
    return []


def measure(trial: Trial) -> float:
    job = pickle.dumps((trial, Loopback() if namespace_command() else Relays()))
    command = [*namespace_command(), sys.executable, "-c", "import wire; wire.run_trial()"]
    return float(subprocess.check_output(command, input=job, cwd=Path(__file__).parent))


def run_trial() -> None:
    trial, wire = pickle.load(sys.stdin.buffer)
    print(trial(wire))


def side_by_side(trials: dict[str, Trial]) -> dict[str, float]:
    with ThreadPoolExecutor(len(trials)) as pool:
        return dict(zip(trials, pool.map(measure, trials.values())))


def whole_periods(
    wire: Wire, period_s: float, count: int, progress: Callable[[], float] = time.monotonic
) -> float:
    """Bytes for each unit of `progress`, on a link that speaks about once in a period.

    The window opens just before one burst and closes just before another, so it cuts no period
    short. It leaves out the start, when a link connects or its tries are still frequent.
    """

    def before_next_burst() -> tuple[int, float]:
        deadline = time.monotonic() + 3 * period_s
        carried, made, quiet_since = wire.carried(), progress(), time.monotonic()
        while (now := time.monotonic()) < deadline:
            time.sleep(_LOOK_S)
            made_now, carried_now = progress(), wire.carried()
            if carried_now != carried:
                if now - quiet_since > period_s / 6:
                    return carried, made
                quiet_since = now
            carried, made = carried_now, made_now
        raise AssertionError(f"the link does not speak in bursts, {period_s:g} s apart")

    time.sleep(period_s / 2)
    first_bytes, first_made = before_next_burst()
    time.sleep((count - 0.75) * period_s)
    last_bytes, last_made = before_next_burst()
    return (last_bytes - first_bytes) / (last_made - first_made)
