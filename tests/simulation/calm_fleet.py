"""`fleet` with no crashes. A restart gives back memory, so only this shows a leak."""

from simulation import fleet

_WEATHERS = "clear", "flapping", "stall"


def run(seed):
    return fleet.run(seed, gateways=1, shifts=48, days=55, weather=_WEATHERS[seed % len(_WEATHERS)])
