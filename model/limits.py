"""Limits that no setting changes. docs/limits.md gives each, and what happens past it."""

KIB = 1 << 10
MIB = 1 << 20

# Part of the protocol, so that whatever one node accepts, all can relay.

MAX_BATCH_BYTES = 64 * MIB
MAX_BATCH_EVENTS = 500_000
MAX_BATCH_IDS = 100_000
"""No other write joins a group while a batch's given ids are looked up."""
MAX_BATCH_EXTENSIONS = 25_000_000
"""More than fit in a batch, unless its events share them. A reader makes a copy for each."""
MAX_MESSAGE_BYTES = 80 * MIB
MAX_ATTRIBUTE_LENGTH = 4096
MAX_NAME_LENGTH = 200
MAX_JSON_DEPTH = 200
MAX_PATTERNS = 256
MAX_POLICIES = 1024
MAX_EXTRAS_BYTES = 64 * KIB
MAX_NUMBER = 1 << 62
"""No event's number, and no count of events, is larger."""

# What a node takes from its clients. What an earlier release stored may be past these.

MAX_EXTENSIONS = 10_000
"""Of one event, which are decoded in one step."""
MAX_FILTER_LENGTH = 32 * KIB
MAX_FILTER_WILDCARDS = 1024
MAX_LOCAL_CONNECTIONS = 16_384
MAX_TYPES = 10_000
MAX_SUBJECTS = 1_000_000
"""Among which the latest events are sought at one time."""

MAX_TAIL_ENTRIES = 10_000
"""Until they are packed, entries are read one by one, and so is the tail at every start."""
