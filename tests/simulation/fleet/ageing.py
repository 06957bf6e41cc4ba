"""P9: what a node holds and what its operations cost, at several ages. Nothing is timed."""

import gc
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import tidelog.model
from simulation.disk import SimulatedDisk, SimulatedFile
from simulation.node import Node
from simulation.world import Process, World
from tidelog.journal.state_log import part

_PRODUCT = tuple(
    str(Path(tidelog.model.__file__).parents[1] / layer) for layer in ("actors", "journal", "model")
)
_NOT_ITS_OWN = (type, ModuleType, CodeType, World, Process, Node, SimulatedDisk, SimulatedFile)
_NOISE = 1.3

_PER_RANGE = {
    "memory": 1500,
    "bytes on disk": 150,
    "lines run by a start": 150,
    "bytes moved by a start": 400,
}
"""A node remembers a range for each channel and restart, of its own and of its peers. This is what
each may add, and it adds nothing to what is not listed."""

_PER_PACK = {"memory": 3000, "lines run by a start": 400}
"""Its header, its summary, its keys, and how much of it is dropped. The number of files is itself
checked."""

_PER_CONNECTION = {"memory": 50_000}
"""A link that is down at the first samples may be up at the last."""

_SLACK = {
    "files": 10,
    "lines run by a publish": 700,
    "lines run by a read": 700,
    "memory": 10_000,
    "bytes on disk": 20_000,
    "bytes moved by a start": 20_000,
    "bytes moved by a read": 20_000,
    "bytes moved by a publish": 2000,
}
"""What comes and goes with a segment, or with upkeep that falls in a probe. Emptied packs stay
behind one that holds a latest event, until they are old enough to merge."""


def memory_of(node):
    """The bytes of all objects that its state machines can reach."""
    seen, size, found = {id(node.audit)}, 0, [actor.core for actor in node.actors.values()]
    while found:
        own = found.pop()
        if id(own) not in seen and not isinstance(own, _NOT_ITS_OWN):
            seen.add(id(own))
            size += sys.getsizeof(own)
            is_function = isinstance(own, FunctionType)  # Its globals are everything.
            found += (own.__closure__ or ()) if is_function else gc.get_referents(own)
    return size


def ranges_of(node):
    holdings = node.actors["peer-link"].core.mesh.holdings
    return sum(own.count_spans() for own in (holdings.held, holdings.holes, holdings.superseded))


def rewrite_state_log(node):
    """It doubles between rewrites, and a start reads all of it. Starts compare only at the same
    point of that cycle. Its size is checked on the nodes that are left alone."""
    history = node.actors["writer"].core._journal.history
    history._rewrite(state=part("state", 0, history.log.through, history.log.state()))


def bytes_moved(node):
    """To and from its disk, and between its actors."""
    ends = (end for actor in node.actors.values() for end in actor.ends)
    return node.disk.moved + sum(getattr(end, "bytes_sent", 0) for end in ends)


class Ageing:
    """Of one node."""

    def __init__(self, node):
        self.node = node
        self.samples = defaultdict(list)
        self._ranges, self._packs, self._connections = [], [], []

    def weigh(self):
        node = self.node
        self._ranges.append(ranges_of(node))
        self._packs.append(sum(name.endswith(".pack") for name in node.disk.files))
        self._connections.append(len(node.actors["peer-link"].wires))
        self.samples["memory"].append(memory_of(node))
        self.samples["files"].append(len(node.disk.files))
        self.samples["bytes on disk"].append(node.disk.capacity - node.disk.free_bytes())

    @contextmanager
    def counting(self, operation):
        node, lines = self.node, 0

        def on_call(frame, event, argument):
            is_own = node.world.running in node.actors.values()
            return on_line if is_own and frame.f_code.co_filename.startswith(_PRODUCT) else None

        def on_line(frame, event, argument):
            nonlocal lines
            lines += 1
            return on_line

        tracer, moved = sys.gettrace(), bytes_moved(node)
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(tracer)
        self.samples[f"lines run by {operation}"].append(lines)
        self.samples[f"bytes moved by {operation}"].append(bytes_moved(node) - moved)

    def keep_least(self, operation, tries):
        """Of its last samples. A roll or a sweep can fall in one, and is no sign of age."""
        for what in f"lines run by {operation}", f"bytes moved by {operation}":
            self.samples[what][-tries:] = [min(self.samples[what][-tries:])]

    def grown(self):
        """Describes what is larger through the last third of the samples than in the first."""
        ranges, packs = self._ranges, self._packs
        for what, values in self.samples.items():
            if values:
                third = len(values) // 3
                allowed = max(values[:third]) * _NOISE + _SLACK.get(what, 0)
                allowed += _PER_RANGE.get(what, 0) * (ranges[-1] - ranges[0])
                allowed += _PER_PACK.get(what, 0) * max(0, packs[-1] - packs[0])
                opened = min(self._connections[-third:]) - min(self._connections[:third])
                allowed += _PER_CONNECTION.get(what, 0) * max(0, opened)
                if min(values[-third:]) > allowed:
                    yield f"{what} on {self.node.name} went {values}, with {ranges} ranges"
