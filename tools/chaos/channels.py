"""The channels of a run, and their policies.

Every node removes events after a few seconds. So whatever a run finds at its end, or gives to a
consumer that came late, was spared by a policy.
"""

from collections.abc import Callable

from ...model.limits import KIB

RETENTION_AGE_S = 2.0

KEPT = "kept.*"
KEPT_CHANNELS = "kept.orders", "kept.readings"
"""They wait for a consumer that never comes, so they must stay whole on every node."""
ALARMS = "alarms.*"
"""Each node has its own. They wait for its peers, and on each node for `PAGER`."""
STATE = "state"
"""Only each subject's latest is needed."""
LOGS = "logs"
"""Nothing spares them."""
END = "end"
"""It has no policy, and one event from each node after the run. Retention removes that last."""

PAGER = "pager"
SUBJECTS = "door", "pump", "valve", "fan"

_LIMIT_BYTES = 4 * KIB
_OWN_ALARMS_BYTES = 2 * KIB
"""Less, so that a publish often meets a full channel, and a peer only now and then."""


def alarms_of(node: str) -> str:
    return ALARMS.replace("*", node)


def set_policies(set_channel: Callable[..., None], name: str, has_peers: bool) -> None:
    set_channel(KEPT, until_consumer="nobody")
    set_channel(ALARMS, size=_LIMIT_BYTES, until_consumer=PAGER)
    set_channel(alarms_of(name), size=_OWN_ALARMS_BYTES, until_peer="*" if has_peers else None)
    set_channel(STATE, latest=True)
    set_channel(LOGS, size=_LIMIT_BYTES, age=RETENTION_AGE_S / 2)
