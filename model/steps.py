"""Long work, written so that its caller can turn to other things on the way.

A function that returns `Steps` is a generator. It yields after each bounded piece of work, and
returns its result. Yielding is cheap, so when in doubt it yields.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

from .limits import KIB

T = TypeVar("T")

Steps = Generator[None, None, T]

STEP_ITEMS = 1000
STEP_BYTES = 128 * KIB


def parts(items: Sequence[T], size: int = STEP_ITEMS) -> Iterable[Sequence[T]]:
    if 0 < len(items) <= size:
        return (items,)
    return (items[start : start + size] for start in range(0, len(items), size))


def advance(steps: Steps[object], most: int, is_late: Callable[[], bool] = lambda: False) -> None:
    """Takes at most `most` steps. Raises `StopIteration`, with the result, after the last."""
    for _ in range(most):
        next(steps)
        if is_late():
            return


def finish(steps: Steps[T]) -> T:
    """For a caller that has nothing else to do."""
    try:
        while True:
            next(steps)
    except StopIteration as finished:
        result: T = finished.value
        return result
