"""What a user's tests cost with the pytest fixtures, and what the plugin adds to pytest's start."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from harness import WORK, Result, medians, percentile, timed

TESTS = """
import pytest

@pytest.mark.parametrize("number", range(101))
def test_handler(tidelog_bus, number):
    seen = []
    tidelog_bus.publish("orders", number)
    tidelog_bus.work("orders", seen.append, consumer="mailer", processes=0, drain=True)
    assert [event.data for event in seen] == [number]

@pytest.mark.parametrize("number", range(11))
def test_partition(tidelog_fleet, number):
    fleet = tidelog_fleet("a", "b")
    fleet.sync()
    fleet.cut("a")
    fleet["a"].publish("orders", number)
    fleet.heal()
    fleet.sync()
    assert [event.data for event in fleet["b"].read("orders")] == [number]
"""


def user_tests() -> Iterator[Result]:
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        (folder / "pytest.ini").touch()  # Or the checkout's settings would apply.
        (folder / "test_shop.py").write_text(TESTS)
        (folder / "test_nothing.py").write_text("def test_nothing(): pass")

        def pytest(*flags: str) -> None:
            command = [sys.executable, "-m", "pytest", "--basetemp=nodes", *flags]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        pytest("test_shop.py", "--junit-xml=times.xml")
        cases = list(ElementTree.parse(folder / "times.xml").iter("testcase"))
        trials = {"with the plugin": (), "without": ("-p", "no:tidelog")}
        starts = medians(
            {name: partial(timed, pytest, "test_nothing.py", *own) for name, own in trials.items()},
            15,
        )

    def times_ms(test: str) -> list[float]:
        """Each has its setup and teardown in it."""
        return [float(own.get("time")) * 1000 for own in cases if own.get("name").startswith(test)]

    first, *others = times_ms("test_handler")
    title = "A test that publishes, drains a handler and asserts"
    yield Result(f"{title}: the first", "ms", {"tidelog": first})
    for which, figure in (("median", statistics.median(others)), ("p95", percentile(others, 0.95))):
        figures = {"tidelog": figure, "the limit": 300}
        yield Result(f"The next 100, back to back: {which}", "ms", figures, {"the limit": 1})
    partition = statistics.median(times_ms("test_partition"))
    yield Result("A test that cuts and heals two nodes", "ms", {"tidelog": partition})
    yield Result("pytest with one empty test", "ms", {n: s * 1000 for n, s in starts.items()})
