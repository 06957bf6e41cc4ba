"""Services that need libraries which the core install leaves out."""

from importlib.util import find_spec

from ...model.errors import UnsupportedError

_MODULES = {
    "carry": ("nacl",),
    "http": ("starlette", "uvicorn", "prometheus_client"),
    "mqtt": ("paho",),
    "nats": ("nats",),
}


def require_extra(extra: str) -> None:
    if not all(map(find_spec, _MODULES[extra])):
        raise UnsupportedError(
            f"this command needs the extra tidelog[{extra}]. "
            f"In tidelog's source folder, run: pip install '.[{extra}]'"
        )
