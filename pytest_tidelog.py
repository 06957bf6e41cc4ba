"""The pytest fixtures `tidelog_bus` and `tidelog_fleet`.

pytest loads this at every start, so it imports nothing of tidelog until a fixture is used. It is
installed beside the package, and not in it: for a plugin that has no top-level module, pytest
rewrites the asserts of every module named like one of our subpackages, the user's `model` too.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tidelog.client import Bus
    from tidelog.tools.testing.fleet import Fleet
    from tidelog.tools.testing.launcher import Launcher


@pytest.fixture(scope="session")
def _tidelog_launcher() -> Iterator["Launcher"]:
    from tidelog.tools.testing.launcher import Launcher

    with closing(Launcher()) as launcher:
        yield launcher


@pytest.fixture
def tidelog_fleet(
    _tidelog_launcher: "Launcher", tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., "Fleet"]]:
    """`tidelog_fleet("a", "b")` gives fresh nodes of those names, each linked to every other."""
    from tidelog.tools.testing.fleet import Fleet

    with ExitStack() as fleets:

        def make(*names: str) -> Fleet:
            folder = tmp_path_factory.mktemp("tidelog")
            return fleets.enter_context(closing(Fleet(_tidelog_launcher, folder, names)))

        yield make


@pytest.fixture
def tidelog_bus(tidelog_fleet: Callable[..., "Fleet"], monkeypatch: pytest.MonkeyPatch) -> "Bus":
    """A client of a fresh node. `TIDELOG_DIR` names that node, so `connect()` finds it too."""
    fleet = tidelog_fleet("test")
    monkeypatch.setenv("TIDELOG_DIR", str(fleet.dir("test")))
    return fleet["test"]
