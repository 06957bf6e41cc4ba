"""Pickles a handler together with the models that its script or notebook defines.

Such classes cannot be imported, so cloudpickle copies them: it makes an empty class, and then sets
its attributes. Left to itself, that gives a msgspec struct no fields and every field of a dataclass
a default, fails on what msgspec has put in a class, and leaves annotations that are written as text
naming what the worker's `__main__` lacks.
"""

import dataclasses
import inspect
import io
import types
import typing
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import msgspec

_STRUCT_OPTIONS = (
    *("frozen", "eq", "order", "array_like", "gc", "weakref", "dict", "cache_hash"),
    *("omit_defaults", "repr_omit_defaults", "forbid_unknown_fields", "tag", "tag_field"),
)


def dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, msgspec.Meta):
            return partial(msgspec.Meta, **dict(value.__rich_repr__())), ()
        reduced = super().reducer_override(value)
        if not (isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2):
            return reduced
        attributes, *_ = reduced[2]
        attributes.pop("__msgspec_cache__", None)
        is_struct = issubclass(value, msgspec.Struct)
        if is_struct or dataclasses.is_dataclass(value):
            with suppress(NameError, TypeError):  # Then it is no model, and nothing reads them.
                hints = typing.get_type_hints(value, include_extras=True)
                attributes["__annotations__"] = {
                    n: hints[n] for n in inspect.get_annotations(value)
                }
        return (_make_struct, _outline(value), *reduced[2:]) if is_struct else reduced


def _outline(struct: Any) -> tuple[Any, ...]:
    """All that must be known when the class is made. Types can follow, and so can refer to it."""
    own, defaults = inspect.get_annotations(struct), struct.__struct_defaults__
    names = struct.__struct_fields__
    defaults = (msgspec.NODEFAULT,) * (len(names) - len(defaults)) + defaults
    fields = {
        name: {"name": encoded}
        | ({"default_factory": default.factory} if _is_factory(default) else {"default": default})
        for name, encoded, default in zip(names, struct.__struct_encode_fields__, defaults)
        if name in own
    }
    options = {name: getattr(struct.__struct_config__, name) for name in _STRUCT_OPTIONS}
    options["kw_only"] = any(name not in struct.__match_args__ for name in fields)
    bases = vars(struct).get("__orig_bases__", struct.__bases__)
    return struct.__name__, bases, fields, options, "__post_init__" in vars(struct)


def _is_factory(default: object) -> bool:
    return type(default) is msgspec._core.Factory


def _make_struct(
    name: str, bases: Any, fields: dict[str, Any], options: dict[str, Any], has_post_init: bool
) -> type:
    body: dict[str, Any] = {own: msgspec.field(**field) for own, field in fields.items()}
    body["__annotations__"] = dict.fromkeys(fields, Any)
    if has_post_init:  # msgspec keeps this one, and the class gets the real one later.
        body["__post_init__"] = lambda self: type(self).__post_init__(self)
    return types.new_class(name, bases, options, lambda namespace: namespace.update(body))
