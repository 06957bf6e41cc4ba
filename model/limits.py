"""Limits that are part of the protocol, so that whatever one node accepts, all can relay."""

KIB = 1 << 10
MIB = 1 << 20

MAX_BATCH_BYTES = 64 * MIB
MAX_BATCH_EVENTS = 500_000
MAX_BATCH_IDS = 100_000
"""Given ids are hashed on the broker's loop, which must not be held up for long."""
MAX_MESSAGE_BYTES = 80 * MIB
MAX_ATTRIBUTE_LENGTH = 4096
MAX_NAME_LENGTH = 200
MAX_JSON_DEPTH = 200
MAX_PATTERNS = 256
MAX_EXTRAS_BYTES = 64 * KIB
MAX_NUMBER = 1 << 62
"""No event's number, and no count of events, is larger."""
