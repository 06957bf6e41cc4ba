"""A request's query."""

from collections.abc import Collection

from starlette.datastructures import QueryParams

from ...client.period import milliseconds, timestamp
from ...model.errors import InvalidConfigError

EXTENSION = "ext."
ANY_EXTENSION = f"{EXTENSION}NAME"
_FLAGS = {"": True, "true": True, "1": True, "false": False, "0": False}


def check_parameters(query: QueryParams, known: Collection[str]) -> None:
    """A misspelt filter or id must not be passed over in silence."""
    for name in query:
        if (ANY_EXTENSION if name.startswith(EXTENSION) else name) not in known:
            remedy = f"Use {', '.join(known)}" if known else "This route takes none"
            raise InvalidConfigError(f"{name!r:.80} is not a parameter. {remedy}.")


def count(query: QueryParams, name: str) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 18):
        raise InvalidConfigError(f"{name}: {text!r:.40} is not a count.")
    return None if text is None else int(text)


def is_set(query: QueryParams, name: str) -> bool:
    text = query.get(name, "false")
    if (flag := _FLAGS.get(text.lower())) is None:
        raise InvalidConfigError(f"{name}: {text!r:.40} is neither true nor false.")
    return flag


def moment_ms(query: QueryParams, name: str) -> int | None:
    text = query.get(name)
    return None if text is None else milliseconds(timestamp(name, text))
