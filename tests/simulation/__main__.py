"""Runs many seeds, and prints what they went through."""

import argparse
import importlib
import os
import sys
from collections import Counter
from multiprocessing import get_context


def attempt(job):
    scenario, seed = job
    try:
        return importlib.import_module(f"simulation.{scenario}").run(seed)
    except Exception as error:
        raise AssertionError(f"{scenario} fails with seed {seed}") from error


def main():
    if os.environ.get("PYTHONHASHSEED") != "0":  # The order of a set can change a search's steps.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--scenario", default="one_node")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    jobs = [(options.scenario, options.first + n) for n in range(options.seeds)]
    with get_context("fork").Pool(options.processes) as pool:
        happened = sum(
            pool.imap_unordered(attempt, jobs, chunksize=1 + len(jobs) // 1000), Counter()
        )
    print(f"{options.seeds:,} seeds kept every promise, through:")
    for kind, count in happened.most_common():
        print(f"{count:>12,} {kind}")


if __name__ == "__main__":
    main()
