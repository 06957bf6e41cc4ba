"""A small fleet's year, in a dozen shifts. `make simulate` runs a shift for every day."""

import errno
from contextlib import closing
from random import Random

import pytest

from simulation import calm_fleet, fleet, short_year
from simulation.disk import SimulatedDisk
from simulation.fleet.sabotage import IN_A_FLEET, hoarding, leaking
from simulation.fleet.year import WEATHERS

_TWO_DAYS = {"gateways": 1, "shifts": 2, "days": 9, "weather": "clear"}


def test_fleet_keeps_every_promise_for_a_year():
    happened = short_year.run(0)
    assert happened["days"] >= 365
    assert happened.keys() >= {
        *(f"shifts with weather: {weather}" for weather in WEATHERS),
        *("alarms in time", "budget_spent", "clocks set wrong", "packs"),
        *("restores of the hub", "parcels carried", "journal_write_timeout", "power cuts"),
        *("events expired", "events superseded", "events in holes"),
    }


def test_images_cross_a_link_that_never_lasts_for_a_whole_one():
    assert fleet.run(0, **_TWO_DAYS | {"weather": "flapping"})["images in time"]


@pytest.mark.parametrize("name", IN_A_FLEET)
def test_broken_fleet_fails_its_own_check(name):
    sabotage, complaint, options = IN_A_FLEET[name]
    with sabotage, pytest.raises(AssertionError, match=f"^{complaint}"):
        fleet.run(0, **_TWO_DAYS | options)


def test_whatever_grows_with_age_is_named():
    with hoarding(), pytest.raises(AssertionError, match=r"^a node has aged") as raised:
        fleet.run(0, gateways=1, shifts=12, days=19, weather="clear")
    assert {own.rpartition(" on ")[0] for own in str(raised.value).split(": ")[1].split("; ")} >= {
        *("memory", "files", "bytes on disk", "lines run by a read"),
        *("lines run by a publish", "bytes moved by a publish"),
        *("lines run by a start", "bytes moved by a start"),
    }


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(3))
def test_nodes_that_never_restart_do_not_age(seed):
    assert calm_fleet.run(seed)["acknowledged"] > 300


@pytest.mark.soak
def test_leak_in_a_node_that_never_restarts_is_named():
    with leaking(), pytest.raises(AssertionError, match=r"^a node has aged: .*memory on g0"):
        calm_fleet.run(0)


def test_simulated_disk_takes_no_more_than_its_capacity():
    disk = SimulatedDisk(Random(0))
    disk.capacity = 1000
    with closing(disk.open("a.seg", "create")) as file:
        file.write(0, bytes(900))
        with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
            file.write(900, bytes(5000))
        assert 900 <= file.size() <= 1000
