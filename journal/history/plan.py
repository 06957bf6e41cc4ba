"""Which files to pack or merge next.

Retention and `trim` remove whole files, so a merge must leave them fine enough. A pack is no larger
than a segment may be, and spans no more time than a segment may or than an eighth of its age. A
year of ten-minute segments ends as about a hundred files, plus one for every 16 MiB.
"""

from collections.abc import Callable, Collection, Sequence

from ...model.files import FileName, Sealed
from ...model.limits import KIB, MIB
from ...model.settings import Settings
from ..retention.limits import largest_segment, longest_segment_s
from .wear import Wear

MOST_FILES = 256

_PACK_BYTES = 16 * MIB
_AGES_PER_SPAN = 8
_SMALL_BYTES = 64 * KIB


def plan(
    files: Sequence[Sealed],
    settings: Settings,
    now_s: float,
    unpackable: Collection[FileName],
    has_summary: Callable[[Sealed], bool],
    most_files: int = MOST_FILES,
) -> Sequence[Sealed]:
    """Segments come first, and the oldest of them first. Empty if there is nothing to do."""

    def extended(start: int, most_bytes: int, joins: Callable[[Sealed, int], bool]) -> int:
        """Where the longest stretch from `start` that may become one pack ends."""
        end, size = start + 1, files[start].size
        for file in files[end : start + most_files]:
            span_s, age_s = file.closed_s - files[start].header.opened_s, now_s - file.closed_s
            if (
                file.name in unpackable
                or size + file.size > most_bytes
                or span_s > max(longest_segment_s(settings), age_s / _AGES_PER_SPAN)
                or not joins(file, size)
            ):
                break
            end, size = end + 1, size + file.size
        return end

    # A segment without a summary leans on the next one's checkpoint, until it is packed itself.
    leans = False
    for start, file in enumerate(files):
        if not (file.name.is_pack or file.name in unpackable or leans):
            is_alike = _alike(has_summary, file)
            return files[start : extended(start, largest_segment(settings), is_alike)]
        leans = not has_summary(file)
    for start, file in enumerate(files):
        if file.name.is_pack and file.name not in unpackable:
            joins = _is_worth_adding_to_thinned if file.shed else _is_worth_merging
            end = extended(start, min(largest_segment(settings), _PACK_BYTES), joins)
            if end > start + 1:
                return files[start:end]
    return ()


def _alike(has_summary: Callable[[Sealed], bool], first: Sealed) -> Callable[[Sealed, int], bool]:
    return lambda file, _: not file.name.is_pack and has_summary(file) == has_summary(first)


def _is_worth_merging(file: Sealed, size_before: int) -> bool:
    """A large pack is rewritten only to grow by half, so each byte is copied few times."""
    return file.name.is_pack and size_before <= max(2 * file.size, _SMALL_BYTES)


def _is_worth_adding_to_thinned(file: Sealed, size_before: int) -> bool:
    """A large pack after a thinned one is about to be thinned itself."""
    return _is_worth_merging(file, size_before) and file.size <= max(2 * size_before, _SMALL_BYTES)


def is_worth_thinning(file: Sealed, wear: Wear, settings: Settings, now_s: float) -> bool:
    """Once half of it is dropped, or else as rarely as it would be merged."""
    pause_s = max(settings.segment_age, (now_s - file.closed_s) / _AGES_PER_SPAN)
    return wear.dropped > 0 and (wear.dropped >= wear.live or now_s - file.made_s >= pause_s)
