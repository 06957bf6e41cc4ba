"""Values of pydantic, numpy and pandas as JSON. It imports none of the three."""

import sys
from typing import Any

from msgspec import Raw

_REMEDIES = {"to_dict": "to_dict()", "tolist": "tolist()"}


def is_pydantic(kind: object) -> bool:
    marks = "model_validate_json", "__pydantic_validator__"
    return isinstance(kind, type) and all(hasattr(kind, own) for own in marks)


def plain(value: Any) -> object:
    """What msgspec can encode, for a value that it cannot."""
    if is_pydantic(type(value)):
        from .pydantic_json import encode

        return Raw(encode(value))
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
