"""What the demo prints. A claim is shown as true only once it has been checked."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from ...model.errors import TidelogError

_BEAT_S = 0.8
"""A pause between steps, so that a person can follow."""


class DemoFailedError(TidelogError):
    code = "demo_failed"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with a failure, where every other command ends in silence."""
        raise BrokenPipeError


class Narrator:
    def __init__(self) -> None:
        self._console = _Console(highlight=False, soft_wrap=True)
        self._steps = 0

    def step(self, title: str) -> None:
        if self._steps and self._console.is_terminal:
            time.sleep(_BEAT_S)
        self._steps += 1
        self._console.print(Text(f"\n{self._steps}. {title}", "bold"))

    def say(self, text: str) -> None:
        self._console.print(Text(text))

    def note(self, text: str) -> None:
        self._console.print(Text(f"   {text}", "dim"))

    def command(self, machine: str, line: str) -> None:
        self._console.print(Text.assemble((f"   {machine}$ ", "dim"), (line, "cyan")))

    def check(self, holds: bool, claim: str) -> None:
        if not holds:
            raise DemoFailedError(f"this should be true, and is not: {claim}. Please report it.")
        self._console.print(Text.assemble(("   ok ", "bold green"), claim))

    @contextmanager
    def bar(self, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """Yields `show(done)`. It draws only on a terminal."""
        if not self._console.is_terminal:
            yield lambda done: None
            return
        columns = "  ", BarColumn(), TextColumn(f"{{task.completed:,}} of {total:,} {unit}")
        with Progress(*columns, console=self._console, transient=True) as bar:
            task = bar.add_task("", total=total)
            yield lambda done: bar.update(task, completed=done)
