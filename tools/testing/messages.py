"""What a test process and its fork server say: a line of JSON each way, in turn."""

from typing import Any

import msgspec
from msgspec import Struct

from ...transport.directory.launch import Report


class Start(Struct, tag=True):
    """Answered with a report for each node, in order, once all are ready or have failed."""

    settings_by_dir: dict[str, dict[str, Any]]


class Kill(Struct, tag=True):
    """Answered with no reports, once every process of these nodes is gone."""

    dirs: list[str]


def encode(message: Start | Kill | list[Report]) -> bytes:
    return msgspec.json.encode(message) + b"\n"


decode_request = msgspec.json.Decoder(Start | Kill).decode
decode_reports = msgspec.json.Decoder(list[Report]).decode
