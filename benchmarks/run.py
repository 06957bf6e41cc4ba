"""tidelog beside Redis Streams, NATS JetStream and SQLite: `make bench`."""

import argparse
from pathlib import Path

import ageing
import bridging
import crowding
import fixtures
import policies
import reading
import report
import storing
import writing

WORKLOADS = {
    workload.__name__: workload
    for workload in (
        *(
            writing.single,
            writing.busy_cores,
            writing.slow_sync,
            writing.sixteen,
            writing.batch,
            writing.stream,
        ),
        *(writing.latency, reading.large, reading.dedup_memory),
        *(reading.written_singly, crowding.idle, crowding.crowded, crowding.during_replay),
        *(crowding.pattern_subscribers, crowding.commands, policies.hundred_policies),
        *(storing.readings_on_disk, storing.during_packing, storing.device, ageing.year),
        *(bridging.mqtt_inbound, fixtures.user_tests),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--chart", type=Path, help="draw the comparisons into this file")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    print(report.setting(), report.HEADINGS, sep="\n\n")
    results = []
    for name in options.names or WORKLOADS:
        for result in WORKLOADS[name]():
            results.append(result)
            print(report.row(result), flush=True)
    if options.chart:
        report.chart(results, options.chart)


if __name__ == "__main__":
    main()
