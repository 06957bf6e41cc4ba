"""What a link costs, beside a Mosquitto bridge and a Redis replica: `make bench-link`."""

import argparse
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import copying
import crossing
import hub
import metering
import report
from harness import Result
from systems import program, version
from wire import MTU, namespace_command

Workload = Callable[[], Iterator[Result]]

WAITING = metering.live, metering.linger, metering.idle, metering.failing
"""These take up to a quarter of an hour, nearly all of it asleep, so they run side by side."""
BUSY = metering.backlog, metering.reconnect, crossing.mesh
"""These run meanwhile, in turn."""
TIMED = copying.speed, hub.hub
"""These run afterwards, alone."""
WORKLOADS = {workload.__name__: workload for workload in (*WAITING, *BUSY, *TIMED)}


def setting() -> str:
    counted = (
        f"Bytes are IP bytes in both directions, with an MTU of {MTU:,}."
        if namespace_command()
        else "No network namespace can be made here, so bytes are TCP PAYLOAD in both directions. "
        "The targets are for IP bytes, which are more."
    )
    usage = subprocess.run([program("mosquitto"), "-h"], capture_output=True, text=True).stdout
    return (
        f"{report.machine()}. Mosquitto {usage.split()[2]}, bridged at QoS 1 without TLS; "
        f"Redis {version('redis-server')}.\n{counted} A month is 30 days."
    )


def results(chosen: list[Workload]) -> Iterator[Result]:
    with ThreadPoolExecutor(len(WAITING)) as together, ThreadPoolExecutor(1) as in_turn:
        runs = [
            (together if workload in WAITING else in_turn).submit(list, workload())
            for workload in chosen
            if workload not in TIMED
        ]
        for run in runs:
            yield from run.result()
    for workload in chosen:
        if workload in TIMED:
            yield from workload()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    names = parser.parse_args().names
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    print(setting(), report.HEADINGS, sep="\n\n", flush=True)
    for result in results([WORKLOADS[name] for name in names or WORKLOADS]):
        print(report.row(result), flush=True)


if __name__ == "__main__":
    main()
