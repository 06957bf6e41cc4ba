"""A request's query."""

from collections.abc import Collection

from starlette.datastructures import QueryParams

from ...model.errors import InvalidConfigError


def check_parameters(query: QueryParams, known: Collection[str]) -> None:
    """A misspelt filter or id must not be passed over in silence."""
    for name in query:
        if name not in known:
            remedy = f"Use {', '.join(known)}" if known else "This route takes none"
            raise InvalidConfigError(f"{name!r:.80} is not a parameter. {remedy}.")


def count(query: QueryParams, name: str) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 18):
        raise InvalidConfigError(f"{name}: {text!r:.40} is not a count.")
    return None if text is None else int(text)
