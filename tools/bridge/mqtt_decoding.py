"""paho hangs up on some things that Mosquitto sends, and it sends them again at each connection."""

from typing import Any

from paho.mqtt import properties
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

_paho_read_property: Any = Properties.readProperty
_paho_unpack_reason: Any = ReasonCode.unpack


def mend_decoders() -> None:
    properties.readUTF = _read_text
    setattr(Properties, "readProperty", _read_property)  # noqa: B010
    setattr(ReasonCode, "unpack", _unpack_reason)  # noqa: B010


def _read_text(buffer: bytes, most: int) -> tuple[str, int]:
    """Text may hold U+FEFF."""
    end = 2 + int.from_bytes(buffer[:2])
    return buffer[2:end].decode(errors="replace"), end


def _read_property(self: Properties, buffer: bytes, kind: int, most: int) -> tuple[object, int]:
    """A device may give a flag a value other than 0 or 1."""
    value, size = _paho_read_property(self, buffer, kind, most)
    return min(value, 1) if self.types[kind] == "Byte" else value, size


def _unpack_reason(self: ReasonCode, buffer: bytes) -> object:
    """A PUBACK may have a reason that the standard keeps for DISCONNECT."""
    try:
        return _paho_unpack_reason(self, buffer)
    except ValueError:
        self.packetType = PacketTypes.DISCONNECT
        return _paho_unpack_reason(self, buffer)
