"""What the index files a run under, and what a search looks for. The two must agree."""

from collections.abc import Collection, Iterable, Iterator

from ...model.columns import labels_of
from ...model.filter import Filter
from ...model.ranges import Inventory, Span
from ...model.run import OpenRun

Needs = Collection[Collection[str]]
"""A run must have one key from each of these."""

UNKNOWN = "?"
"""A run that could not be read. Every search visits it, and so reports it."""

_PREFIXES = 4
_FINE_BITS, _COARSE_BITS = 10, 16
_FINE_KEYS = 8
_MOST_KEYS = 1024


def keys_of(run: OpenRun) -> set[str]:
    if run.is_table:
        table = run.table
        channels, types, subjects, tokens = table.channel, table.type, table.subject, table.token
    else:
        (entry,) = run.entries()
        labels = labels_of(entry.batch)
        channels, types, subjects = (entry.batch.channel,), labels.type, labels.subject
        tokens = (labels.token,)
    keys = {f"s{subject}" for subject in set(subjects) if subject is not None}
    keys.update(token_keys(tokens))
    for kind, names in (("c", channels), ("t", types)):
        for name in set(names):
            keys.add(kind + name)
            keys.update(_prefix_keys(kind, name))
    for span in run.held():
        keys.update(_span_keys(span, _FINE_BITS), _span_keys(span, _COARSE_BITS))
    return keys


def token_keys(tokens: Iterable[str]) -> set[str]:
    """A client's tokens count up in hex, so one key stands for 256 of them."""
    return {f"k{stem}" for stem in {token[:-2] for token in tokens}}


def filter_needs(filters: Collection[Filter]) -> Needs:
    """For the events that any of `filters` selects. What is likely to be rarest comes first."""
    subjects = {f.subject and f"s{f.subject}" for f in filters}
    types = {_pattern_key("t", type) for f in filters for type in f.types or "*"}
    channels = {_pattern_key("c", channel) for f in filters for channel in f.patterns}
    return [
        {key for key in keys if key}
        for keys in (subjects, types, channels)
        if all(keys) and len(keys) <= _MOST_KEYS
    ]


def inventory_needs(wanted: Inventory) -> Needs:
    keys: set[str] = set()
    for span in wanted:
        events = span[3] - span[2]
        if len(keys) + (events >> _COARSE_BITS) > _MOST_KEYS:
            return []  # So much is wanted that reading everything is no slower.
        keys.update(
            _span_keys(span, _COARSE_BITS if events >> _FINE_BITS > _FINE_KEYS else _FINE_BITS)
        )
    return [keys]


def _pattern_key(kind: str, pattern: str) -> str | None:
    prefix, star, _ = pattern.partition("*")
    return [None, *_prefix_keys(kind, prefix)][-1] if star else kind + pattern


def _prefix_keys(kind: str, name: str) -> Iterator[str]:
    """One for what stands before each of the first few dots."""
    words = name.split(".", _PREFIXES)
    return (f"{kind.upper()}{'.'.join(words[:count])}" for count in range(1, len(words)))


def _span_keys(span: Span, bits: int) -> Iterator[str]:
    channel, origin_id, start, stop = span
    return (
        f"o{channel} {origin_id} {bits} {n}" for n in range(start >> bits, (stop - 1 >> bits) + 1)
    )
