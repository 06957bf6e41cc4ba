"""Listings that grow with the node are made a row at a time, and handed over in pages."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import TypeVar

from msgspec import msgpack

from .errors import TooLargeError
from .limits import KIB, MAX_BATCH_BYTES
from .steps import Steps

Row = TypeVar("Row")

Rows = Iterator[Row | None]
"""Rows in the order of their names. None stands for work that gave no row."""

_PAGE_BYTES = 256 * KIB


def names_after(names: Iterable[str], after: str | None) -> list[str]:
    in_order = sorted(names)
    return in_order[bisect_right(in_order, after or "") :]


def take_page(rows: Rows[Row], is_paged: bool) -> Steps[tuple[list[Row], bool]]:
    """A page, and whether rows may follow it. A client of release 1 takes all in one page."""
    page, size = [], 0
    for row in rows:
        if row is not None:
            page.append(row)
            size += len(msgpack.encode(row))
            if is_paged and size > _PAGE_BYTES:
                return page, True
            if size > MAX_BATCH_BYTES:
                raise TooLargeError("the listing is too long for one message. Upgrade the client.")
        yield
    return page, False
