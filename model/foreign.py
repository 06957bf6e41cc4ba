"""Values of pydantic, numpy and pandas as JSON. It imports none of the three.

pydantic writes bytes as UTF-8, which not all bytes are. A model with such a field is therefore
written and read with Base64 there, as a dataclass is.
"""

import base64
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

_Schema = dict[str, Any]
_REMEDIES = {"to_dict": "to_dict()", "tolist": "tolist()"}


def is_pydantic(kind: object) -> bool:
    return isinstance(kind, type) and hasattr(kind, "model_validate_json")


def plain(value: Any) -> object:
    """What msgspec can encode, for a value that it cannot."""
    if is_pydantic(model := value.__class__):
        if not _schema_with_bytes(model):
            return Raw(value.model_dump_json(by_alias=True, round_trip=True))
        return Raw(_encode_fields(value.model_dump(by_alias=True, round_trip=True)))
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if pandas and isinstance(value, pandas.Timestamp | pandas.Timedelta):
        return value.isoformat()
    if pandas and isinstance(value, pandas.Period | pandas.Interval):
        return str(value)
    if numpy and isinstance(value, numpy.generic):
        return _from_numpy(numpy, value)
    method = next((call for name, call in _REMEDIES.items() if hasattr(value, name)), None)
    remedy = f"its .{method}" if method else "text, a dict, a dataclass or a pydantic model"
    raise TypeError(f"a {type(value).__name__} is not JSON. Send {remedy}")


def _from_numpy(numpy: Any, value: Any) -> object:
    if isinstance(value, numpy.datetime64):
        return None if numpy.isnat(value) else str(value)
    if isinstance(value, numpy.timedelta64):
        return value.astype("timedelta64[us]").item()
    # As a double, a narrower float would gain digits.
    return float(str(value)) if isinstance(value, numpy.floating) else value.item()


def _encode_fields(fields: object) -> bytes:
    return msgspec.json.encode(fields, enc_hook=sys.modules["pydantic_core"].to_jsonable_python)


def pydantic_decoder(model: Any) -> Callable[[Any], Any]:
    if schema := _schema_with_bytes(model):
        return lambda text: model.model_validate(
            _with_bytes(msgspec.json.decode(text), schema, schema.get("$defs", {})), strict=False
        )
    return lambda text: model.model_validate_json(bytes(text))


@lru_cache(1024)
def _schema_with_bytes(model: Any) -> _Schema | None:
    try:
        schema: _Schema = model.model_json_schema()
    except sys.modules["pydantic"].PydanticUserError:  # It has a field of an arbitrary class.
        return None
    return schema if b'"format":"binary"' in msgspec.json.encode(schema) else None


def _with_bytes(value: Any, schema: _Schema | bool, named: dict[str, _Schema]) -> Any:
    """`value`, with bytes wherever the JSON Schema has them."""
    if not isinstance(schema, dict):
        return value
    if reference := schema.get("$ref"):
        return _with_bytes(value, named[reference.rpartition("/")[2]], named)
    for choice in schema.get("anyOf") or schema.get("oneOf") or ():
        value = _with_bytes(value, choice, named)
    if isinstance(value, str) and schema.get("format") == "binary":
        return base64.b64decode(value, validate=True)
    if isinstance(value, dict) and schema.get("type") == "object":
        fields, rest = schema.get("properties", {}), schema.get("additionalProperties", True)
        return {key: _with_bytes(own, fields.get(key, rest), named) for key, own in value.items()}
    if isinstance(value, list) and schema.get("type") == "array":
        places = [*schema.get("prefixItems", ()), *[schema.get("items", True)] * len(value)]
        return [_with_bytes(own, place, named) for own, place in zip(value, places)]
    return value
