"""Holds local publishes and subscriptions to the catalog. Peers' events are never judged by it."""

from itertools import cycle, islice

from msgspec import Raw, msgpack

from ...model.batch import Control
from ...model.catalog import CATALOG, check_catalog_change, decode_event_type, type_rows
from ...model.columns import NodePayload, decode_extensions
from ...model.errors import LifecycleViolationError, TooLargeError, UnregisteredEventTypeError
from ...model.event import Extensions
from ...model.filter import Filter, matches
from ...model.limits import MAX_BATCH_BYTES
from ...model.listing import take_page
from ...model.state import JournalState
from ...model.steps import STEP_BYTES, Steps, parts
from ...transport.messages.catalog import SetType, Types
from ...transport.messages.client import Done
from ...transport.messages.envelope import Body
from .control_write import ControlWrite
from .draft import Draft


class Catalog:
    def __init__(self, state: JournalState, is_strict: bool) -> None:
        self._state, self._is_strict = state, is_strict
        self._types = state.controls.setdefault(CATALOG, {})
        self._has_refused = False

    @property
    def applies(self) -> bool:
        return self._is_strict or bool(self._types)

    @property
    def problem(self) -> str | None:
        if self._has_refused and not self._types:
            return "the catalog is strict and empty, so it refuses every publish"
        return None

    def change(self, request: SetType) -> ControlWrite:
        check_catalog_change(self._state, request.name, request.entry)

        def decide(draft: Draft) -> Steps[Body]:
            draft.set_control(Control.of(CATALOG, request.name, request.entry))
            yield
            return Done()

        return ControlWrite(decide)

    def list(self, after: str | None) -> Steps[Types]:
        return Types(*(yield from take_page(type_rows(self._state, after), after is not None)))

    def stamp(self, payload: NodePayload) -> Steps[bool]:
        """Gives events of a listed type its owner and version. Returns whether any were."""
        types = set(payload.type)
        if self._is_strict and (unlisted := types - self._types.keys()):
            self._has_refused = True
            raise _unregistered(min(unlisted))
        stamps: dict[str, Extensions] = {}
        for part in parts(sorted(types & self._types.keys())):
            stamps.update({type: self._stamp_of(type) for type in part if type in self._types})
            yield
        if not stamps:
            return False
        stamped, size, pause_at = [], 0, STEP_BYTES
        length = max(len(payload.type), len(payload.extensions))
        for type, given in islice(zip(cycle(payload.type), cycle(payload.extensions)), length):
            if stamp := stamps.get(type):
                given = Raw(msgpack.encode((decode_extensions(given) or {}) | stamp))
            stamped.append(given)
            if (size := size + len(given)) > pause_at:
                if size > MAX_BATCH_BYTES:
                    raise TooLargeError("with its owners and versions, the batch is too large.")
                pause_at = size + STEP_BYTES
                yield
        payload.extensions = tuple(stamped)
        return True

    def _stamp_of(self, type: str) -> Extensions:
        entry = decode_event_type(self._types[type])
        if entry.status != "active":
            raise LifecycleViolationError(
                f"type {type} is {entry.status} in the catalog, so it cannot be published. "
                f"Its owner is {entry.owner}."
            )
        return {"owner": entry.owner, "version": entry.version}

    def check_filter(self, filter: Filter) -> Steps[None]:
        for pattern in filter.types if self._is_strict else ():
            if pattern not in self._types and not (yield from self._has_match(pattern)):
                raise _unregistered(pattern)

    def _has_match(self, pattern: str) -> Steps[bool]:
        for types in parts(tuple(self._types)):
            yield
            if any(matches(pattern, type) for type in types):
                return True
        return False


def _unregistered(type: str) -> UnregisteredEventTypeError:
    return UnregisteredEventTypeError(
        f"the catalog is strict, and has no type {type:.200}. Add it with `tidelog catalog add`."
    )
