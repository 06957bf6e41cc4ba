"""`model=`: an event's data as the reader's own class."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import msgspec
from msgspec import Raw

from ..model.data import decode_data
from ..model.errors import InvalidConfigError, InvalidEventError
from ..model.event import Data, Event
from ..model.foreign import is_pydantic

Model: TypeAlias = type[Data] | Mapping[str, type[Any]] | None
"""A class for every event, or one for each event type."""

_Decode = Callable[[Any], Any]


class Converter:
    """Takes an event that was read raw. One whose type has no class gets plain data."""

    def __init__(self, model: Any) -> None:
        self._by_type: dict[str, Any] = dict(model) if isinstance(model, Mapping) else {}
        self._default: Any = None if isinstance(model, Mapping) else model
        for own in [*self._by_type.values()] if self._default is None else [self._default]:
            try:
                _decoder(own)
            except (TypeError, NameError) as error:
                raise InvalidConfigError(
                    f"model: {own!r:.80} cannot be made from JSON ({error}). "
                    "Give a dataclass, a msgspec struct or a pydantic model."
                ) from None

    def __call__(self, event: Event) -> Event:
        """Raises `InvalidEventError`, with the event's cursor, if its data does not fit."""
        model, data = self._by_type.get(event.type, self._default), event.data
        try:
            if model is None:
                data = decode_data(data) if isinstance(data, Raw) else data
            elif not isinstance(data, bytes):
                data = _decoder(model)(data if isinstance(data, Raw) else msgspec.json.encode(data))
            elif model is not bytes:
                raise ValueError("its data is bytes")
        except (ValueError, msgspec.DecodeError) as error:
            raise InvalidEventError(
                f"event {event.id} on {event.channel} is no {getattr(model, '__name__', model)}: "
                f"{error}. Reading can go on after {event.cursor}.",
                event.cursor,
            ) from error
        return msgspec.structs.replace(event, data=data)


def converter_for(model: Model[Any], raw: bool) -> Converter | None:
    if raw and model is not None:
        raise InvalidConfigError("model does not go with raw.")
    return None if model is None else Converter(model)


@lru_cache(1024)
def _decoder(model: Any) -> _Decode:
    if is_pydantic(model):
        from ..model.pydantic_json import decoder

        return decoder(model)
    if isinstance(msgspec.inspect.type_info(model), msgspec.inspect.CustomType):
        raise TypeError("it has no fields")
    decode = msgspec.json.Decoder(model, dec_hook=_decode_nested).decode
    if hasattr(model, "__pydantic_validator__"):
        from ..model.pydantic_json import validated

        return lambda text: validated(decode(text))
    return decode


def _decode_nested(model: Any, value: object) -> object:
    return _decoder(model)(msgspec.json.encode(value)) if is_pydantic(model) else value
