"""Tells from the names in a journal's folder what it is rewriting, without asking its node."""

from enum import StrEnum

from ...journal.disk import Disk, staged
from ...journal.files import parse_name, without_leftovers
from ...model.files import FOLDER, FileName


class Rewrite(StrEnum):
    PACKING = "packing"
    """Segments become a pack."""
    MERGING = "merging"
    """Packs become one."""
    THINNING = "thinning"
    """One pack is made again, without what policies have dropped."""


def rewrites_under_way(disk: Disk) -> set[Rewrite]:
    """Each lasts from the creation of the new pack until the files that it replaces are gone."""
    listed = disk.list(FOLDER)
    names = [name for text in listed if (name := parse_name(text))]
    counting = without_leftovers(names)
    leftovers = set(names) - set(counting)
    rewrites = {_rewrite_of(pack, leftovers) for pack in counting if pack.is_pack}
    for text in listed:
        name = parse_name(text.removesuffix(staged("")))
        if name and name.is_pack and text.endswith(staged("")):
            rewrites.add(_rewrite_of(name, set(counting)))
    return {rewrite for rewrite in rewrites if rewrite}


def _rewrite_of(pack: FileName, others: set[FileName]) -> Rewrite | None:
    sources = [name for name in others if pack.first <= name.first and name.last <= pack.last]
    if not sources:
        return None
    if not all(name.is_pack for name in sources):
        return Rewrite.PACKING
    is_same_span = all((name.first, name.last) == (pack.first, pack.last) for name in sources)
    return Rewrite.THINNING if is_same_span else Rewrite.MERGING
