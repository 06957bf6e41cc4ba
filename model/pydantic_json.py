"""pydantic models as JSON that reads back equal. Only a program that has pydantic imports this.

pydantic's own JSON falls short of that in two ways. It writes bytes as UTF-8, which not all bytes
are, and it may write a field under a name that it does not read. For a model that has either, a
copy of its core schema is amended, and both the writer and the reader are built from that copy.
Whatever the model writes in a way of its own is left as it is, on both sides.
"""

import base64
import dataclasses
import sys
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

_Schema = dict[str, Any]

_core = sys.modules["pydantic_core"]
_schemas = _core.core_schema
_building = threading.Lock()

_PARTS = {"schema", "choices", "fields", "definitions"} | {
    f"{name}_schema"
    for name in ("items", "keys", "values", "extras", "lax", "strict", "json", "python")
}
_VALIDATORS = "function-before", "function-after", "function-wrap"
_FIELDS = "model-field", "typed-dict-field"
_NEVER_TEXT = {"none", "bool", "int", "float", "list", "tuple", "set", "frozenset", "dict"} | {
    "model",
    "dataclass",
    "typed-dict",
    "definition-ref",
}
_AMBIGUOUS = "bytes in a field that may also be text would come back as text. Give them their own"
_MASK = b'"**********"'


def encode(value: Any) -> bytes:
    amended = _amended(value.__class__)
    write = partial(amended[0].to_json, value) if amended else value.model_dump_json
    try:
        text = write(by_alias=True, round_trip=True)
    except _core.PydanticSerializationError as error:
        remedy = "Declare bytes as `bytes`, and give any other such field a field_serializer"
        cause = str(error).rpartition("Error: ")[2]
        raise ValueError(cause if cause == _AMBIGUOUS else f"{cause}. {remedy}") from None
    text = text.encode() if isinstance(text, str) else text
    if _MASK in text and _has_secret(value.model_dump()):
        raise ValueError(
            "pydantic writes a secret as asterisks. Exclude that field, or reveal it with a "
            "field_serializer"
        )
    return bytes(text)


def decoder(model: Any) -> Callable[[Any], Any]:
    read = amended[1].validate_json if (amended := _amended(model)) else model.model_validate_json
    return lambda text: read(bytes(text))


def validated(value: Any) -> Any:
    """A pydantic dataclass that msgspec has made, and so without its validators."""
    model = value.__class__
    validator = amended[1] if (amended := _amended(model)) else model.__pydantic_validator__
    fields = {own.name: getattr(value, own.name) for own in dataclasses.fields(value) if own.init}
    return validator.validate_python(fields, strict=False)


def _has_secret(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return any(map(_has_secret, value.values() if isinstance(value, dict) else value))
    return hasattr(value, "get_secret_value")


@lru_cache(1024)
def _amended(model: Any) -> tuple[Any, Any] | None:
    """A serializer and a validator, unless the model's own will do."""
    if hasattr(model, "model_rebuild"):
        model.model_rebuild()  # It raises NameError for a class that is still not defined.
    amender = _Amender()
    schema = amender.amend(dict(model.__pydantic_core_schema__), {})
    if not amender.is_needed:
        return None
    # For a class that is complete, pydantic would reuse what it built before, and not the copy.
    with _building:
        complete = [own for own in amender.classes if vars(own).get("__pydantic_complete__")]
        try:
            for own in complete:
                own.__pydantic_complete__ = False
            return _core.SchemaSerializer(schema), _core.SchemaValidator(schema)
        finally:
            for own in complete:
                own.__pydantic_complete__ = True


class _Amender:
    def __init__(self) -> None:
        self.is_needed = False
        self.classes: set[Any] = set()

    def amend(self, part: Any, config: _Schema) -> Any:
        if isinstance(part, list | tuple):
            return type(part)(self.amend(own, config) for own in part)
        if not isinstance(part, dict):
            return part
        if not isinstance(part.get("type"), str):  # Fields by name, or choices by tag.
            return {key: self._field(key, self.amend(own, config)) for key, own in part.items()}
        if _writes_itself(part):
            schema = dict(part)
        elif _is_bytes(part) and config.get("val_json_bytes", "utf8") == "utf8":
            self.is_needed = True
            writer = _schemas.plain_serializer_function_ser_schema(_to_base64, when_used="json")
            schema = _schemas.no_info_before_validator_function(
                _from_base64, part, serialization=writer
            )
        else:
            schema = self._amend_parts(part, part.get("config", config))
        return schema | {"ref": f"{part['ref']}'"} if "ref" in part else schema

    def _amend_parts(self, part: _Schema, config: _Schema) -> _Schema:
        schema = part | {key: self.amend(part[key], config) for key in part.keys() & _PARTS}
        if "schema" in (writer := part.get("serialization", {})):
            schema["serialization"] = writer | {"schema": self.amend(writer["schema"], config)}
        if part.get("config", {}).get("validate_by_alias") is False:
            self.is_needed, schema["config"] = True, config | {"validate_by_alias": True}
        match part["type"]:
            case "model" | "dataclass":
                self.classes.add(part["cls"])
            case "definitions":  # What is left as it is refers to the originals.
                schema["definitions"] += part["definitions"]
            case "definition-ref":
                schema["schema_ref"] += "'"
            case "dataclass-field":  # msgspec writes a dataclass by its fields' names.
                for key in (part["name"], part.get("serialization_alias") or part["name"]):
                    schema = self._read_as(key, part["name"], schema)
            case "union" if _is_text_or_bytes(choices := [*map(_unlabelled, part["choices"])]):
                schema["choices"] = self.amend([c for c in choices if not _is_bytes(c)], config)
                schema["serialization"] = _schemas.wrap_serializer_function_ser_schema(_text_only)
        return schema

    def _field(self, name: str, field: Any) -> Any:
        if isinstance(field, dict) and field["type"] in _FIELDS:
            return self._read_as(field.get("serialization_alias", name), name, field)
        return field

    def _read_as(self, key: str, name: str, field: _Schema) -> _Schema:
        alias = field.get("validation_alias", name)
        path = [alias] if isinstance(alias, str) else alias
        paths = path if isinstance(path[0], list) else [path]
        if [key] in paths:
            return field
        self.is_needed = True
        return field | {"validation_alias": [[key], *paths]}


def _writes_itself(schema: _Schema) -> bool:
    """A class with an `__init__` of its own is read through that, and so by pydantic's rules."""
    writer = schema.get("serialization", {})
    if writer.get("type") == "function-wrap" and writer.get("schema", {}).get("type") != "any":
        writer = {}
    return bool(writer or schema.get("custom_init"))


def _is_bytes(schema: _Schema) -> bool:
    """Perhaps with validators around it, which are to see the bytes."""
    while "serialization" not in schema and schema["type"] in _VALIDATORS:
        schema = schema["schema"]
    return schema["type"] == "bytes" and "serialization" not in schema


def _unlabelled(choice: Any) -> Any:
    return choice[0] if isinstance(choice, tuple) else choice


def _is_text_or_bytes(choices: list[_Schema]) -> bool:
    others = [own["type"] for own in choices if not _is_bytes(own)]
    return len(others) < len(choices) and not _NEVER_TEXT.issuperset(others)


def _text_only(value: object, write: Callable[[object], object]) -> object:
    if isinstance(value, bytes):
        raise ValueError(_AMBIGUOUS)
    return write(value)


def _to_base64(value: object) -> str:
    if not isinstance(value, bytes | bytearray):  # A union then tries its next choice.
        raise _core.PydanticSerializationUnexpectedValue("expected bytes")
    return base64.b64encode(value).decode()


def _from_base64(value: object) -> object:
    if not isinstance(value, str):
        return value
    return base64.b64decode(value.replace("-", "+").replace("_", "/"), validate=True)
