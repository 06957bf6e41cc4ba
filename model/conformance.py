"""Attributes as the CloudEvents type system allows them.

A node accepts more than that, and keeps it as it was given. It is rewritten only where it leaves as
a CloudEvent. What is already valid never changes.
"""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import msgspec

_INTEGERS = range(-(1 << 31), 1 << 31)
_NONCHARACTERS = "".join(chr(plane << 16 | end) for plane in range(17) for end in (0xFFFE, 0xFFFF))
_NOT_IN_A_STRING = f"[\x00-\x1f\x7f-\x9f\ufdd0-\ufdef{_NONCHARACTERS}]"

# RFC 3986. These are compiled on first use, which most commands never come to.
_CHARACTER = r"(?:[\w.~!$&'()*+,;=%s-]|%%[0-9A-Fa-f]{2})"
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*:"
_HOST = rf"(?:\[[0-9A-Fa-f]*:[0-9A-Fa-f:.]+\]|{_CHARACTER % ''}*)"
_AUTHORITY = rf"//(?:{_CHARACTER % ':'}*@)?{_HOST}(?::\d*)?(?![^/?#])"
_REST = rf"(?:{_AUTHORITY}|(?!//)){_CHARACTER % ':@/?'}*(?:#{_CHARACTER % ':@/?'}*)?"
_URI = rf"(?a){_SCHEME}{_REST}"
_REFERENCE = rf"(?a)(?:{_SCHEME}|(?![^/?#]*:)){_REST}"
_MEDIA_TYPE = r"(?a)[\w!#$&^.+-]+/[\w!#$&^.+-]+ *(;.*)?"


def conform(attributes: dict[str, Any]) -> dict[str, Any]:
    """Rewrites them in place."""
    for name, value in () if _is_plain_text(attributes) else attributes.items():
        if type(value) is str:
            if not value.isprintable():
                attributes[name] = as_string(value)
        elif type(value) is float or (type(value) is int and value not in _INTEGERS):
            attributes[name] = _text(value)
    if source := attributes["source"]:
        attributes["source"] = _fit(source, _REFERENCE)
    if "dataschema" in attributes:
        attributes["dataschema"] = _fit(_text(attributes["dataschema"]), _URI, "tidelog:")
    if "datacontenttype" in attributes and not _is_media_type(attributes["datacontenttype"]):
        attributes.setdefault("givencontenttype", attributes.pop("datacontenttype"))
    return attributes


def as_string(text: str) -> str:
    return re.sub(_NOT_IN_A_STRING, lambda found: quote(found[0]), text)


def _is_plain_text(attributes: dict[str, Any]) -> bool:
    """Most are, and this tells far sooner than a look at each."""
    try:
        return "".join(attributes.values()).isprintable()
    except TypeError:
        return False


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


@lru_cache(1024)
def _fit(text: str, syntax: str, scheme: str = "") -> str:
    gently = quote(text, safe="%:/?#[]@!$&'()*+,;=")
    return gently if re.fullmatch(syntax, gently) else scheme + quote(text, safe="")


@lru_cache(1024)
def _is_media_type(text: str) -> bool:
    return re.fullmatch(_MEDIA_TYPE, text) is not None
