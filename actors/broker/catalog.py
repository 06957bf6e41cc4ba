"""Holds local publishes and subscriptions to the catalog. Peers' events are never judged by it."""

from itertools import cycle, islice

from ...model.catalog import CATALOG, decode_event_type
from ...model.errors import LifecycleViolationError, UnregisteredEventTypeError
from ...model.event import Extensions
from ...model.filter import Filter, matches
from ...model.payload import Payload
from ...model.state import JournalState


class Catalog:
    def __init__(self, state: JournalState, is_strict: bool) -> None:
        self._types = state.controls.setdefault(CATALOG, {})
        self._is_strict = is_strict

    def stamp(self, payload: Payload) -> bool:
        """Gives events of a listed type its owner and version. Returns whether any were."""
        if not (self._types or self._is_strict):
            return False
        stamps = {type: self._stamp_of(type) for type in set(payload.type)}
        if not any(stamps.values()):
            return False
        length = max(len(payload.type), len(payload.extensions))
        pairs = islice(zip(cycle(payload.type), cycle(payload.extensions)), length)
        payload.extensions = tuple([(given or {}) | stamps[type] for type, given in pairs])
        return True

    def _stamp_of(self, type: str) -> Extensions:
        if type not in self._types:
            if self._is_strict:
                raise _unregistered(type)
            return {}
        entry = decode_event_type(self._types[type])
        if entry.status != "active":
            raise LifecycleViolationError(
                f"type {type} is {entry.status} in the catalog, so it cannot be published. "
                f"Its owner is {entry.owner}."
            )
        return {"owner": entry.owner, "version": entry.version}

    def check_filter(self, filter: Filter) -> None:
        for pattern in filter.types if self._is_strict else ():
            if not any(matches(pattern, type) for type in self._types):
                raise _unregistered(pattern)


def _unregistered(type: str) -> UnregisteredEventTypeError:
    return UnregisteredEventTypeError(
        f"the catalog is strict, and has no type {type:.200}. Add it with `tidelog catalog add`."
    )
