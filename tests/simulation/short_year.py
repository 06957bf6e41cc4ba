"""`fleet` with two gateways and twelve shifts, which is quick enough for many seeds."""

from simulation import fleet


def run(seed):
    return fleet.run(seed, gateways=2, shifts=12)
