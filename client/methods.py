"""How the blocking and asyncio clients share one signature and one docstring for each method."""

from collections.abc import Awaitable, Callable
from functools import wraps
from inspect import iscoroutinefunction
from types import FunctionType
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args

from .flows import Flows

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
C = TypeVar("C", bound="Client")


class Client:
    _flows: Flows

    def __init_subclass__(cls) -> None:
        """Python takes the name that a bad argument's error blames from the function."""
        for name, member in vars(cls).items():
            if hasattr(member, "_is_shared"):
                for function in (member, member.__wrapped__):
                    function.__name__, function.__qualname__ = name, f"{cls.__name__}.{name}"

    def __reduce__(self) -> tuple[object, ...]:
        """A handler that closes over a client gets a new one, in its own process."""
        return type(self), (self._flows.target, self._flows.conversation.timeout_s)


def method(
    begin: Callable[Concatenate[Flows, P], T], finish: Callable[[C, T], R]
) -> Callable[Concatenate[C, P], R]:
    """It takes what `begin` takes, and returns what `finish` makes of that."""
    own = _copy(begin)
    own.__annotations__ = begin.__annotations__ | {"return": _result(begin, finish)}
    own.__annotations__.pop("self", None)

    @wraps(own)
    def call(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return finish(self, own(self._flows, *args, **kwargs))

    call.__dict__["_is_shared"] = True
    return call


def _copy(function: Any) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _result(begin: Any, finish: Any) -> Any:
    result = finish.__annotations__["return"]
    if isinstance(result, TypeVar):  # It runs a flow, and returns what that returns.
        result = get_args(begin.__annotations__["return"])[-1]
    return Awaitable[result] if iscoroutinefunction(finish) else result  # type: ignore[valid-type]
