"""A disk that keeps only the promises that a real one makes.

At a power cut, each sector written since its file's last sync is kept or lost by itself, and so is
each change to a folder since that folder's last sync. A failed sync loses its sectors for good,
though they can still be read until the power goes.
"""

import errno
import os
from dataclasses import dataclass, field

SECTOR = 512


def failure(code):
    return OSError(code, os.strerror(code))


@dataclass(eq=False)
class Inode:
    cache: bytearray = field(default_factory=bytearray)
    durable: bytearray = field(default_factory=bytearray)
    dirty: set = field(default_factory=set)

    def resize(self, data, size):
        data[size:] = b""
        data += bytes(size - len(data))

    def write_back(self, sectors, size):
        self.resize(self.durable, size)
        for sector in sectors:
            start, stop = sector * SECTOR, min((sector + 1) * SECTOR, size, len(self.cache))
            self.durable[start:stop] = self.cache[start:stop]
        self.dirty.clear()


class SimulatedDisk:
    def __init__(self, random, step=lambda operation, name: None):
        """`step` is called before each change, and may raise to fail it or end the process."""
        self.random, self.step = random, step
        self.capacity = 1 << 40
        self.moved = 0
        """Bytes read and written."""
        self.files = {}
        self.durable_files = {}
        self.removed = {}
        """For the checks alone."""
        self.unsynced = []
        """Changes to folders: each is a folder, and the names that it sets or clears as one."""

    def open(self, name, mode="read"):
        if mode == "create":
            self.step("create", name)
            self._change({name: Inode()})
        if name not in self.files:
            raise failure(errno.ENOENT)
        return SimulatedFile(self, name, self.files[name])

    def list(self, folder):
        return sorted(os.path.basename(n) for n in self.files if os.path.dirname(n) == folder)

    def rename(self, name, new_name):
        self.step("rename", name)
        if name not in self.files:
            raise failure(errno.ENOENT)
        self._change({name: None, new_name: self.files[name]})

    def remove(self, name):
        if name in self.files:
            self.step("remove", name)
            self.removed[name] = self.files[name]
            self._change({name: None})

    def sync_folder(self, folder):
        self.step("sync", folder)
        for changed, names in self.unsynced:
            if changed == folder:
                apply(self.durable_files, names)
        self.unsynced = [change for change in self.unsynced if change[0] != folder]

    def free_bytes(self):
        return self.capacity - sum(len(inode.cache) for inode in self.files.values())

    def describe(self, name):
        return name

    def _change(self, names):
        apply(self.files, names)
        self.unsynced.append((os.path.dirname(next(iter(names))), names))

    def cut_power(self):
        random = self.random
        for _, names in self.unsynced:
            if random.random() < 0.5:
                apply(self.durable_files, names)
        self.unsynced, self.files = [], dict(self.durable_files)
        for inode in self.files.values():
            if inode.dirty or len(inode.cache) != len(inode.durable):
                sizes = sorted((len(inode.durable), len(inode.cache)))
                size = random.choice((*sizes, random.randint(*sizes)))
                inode.write_back([s for s in sorted(inode.dirty) if random.random() < 0.6], size)
            inode.cache = inode.durable.copy()


def apply(files, names):
    for name, inode in names.items():
        if inode is None:
            files.pop(name, None)
        else:
            files[name] = inode


@dataclass
class SimulatedFile:
    disk: SimulatedDisk
    name: str
    inode: Inode

    def read(self, offset, size):
        data = bytes(self.inode.cache[offset : offset + size])
        self.disk.moved += len(data)
        return data

    def write(self, offset, data):
        try:
            self.disk.step("write", self.name)
            self._check_room(offset + len(data))
        except BaseException:
            if len(data) > 2 * SECTOR or self.name.endswith(".seg"):
                written = min(self.disk.random.randint(0, len(data)), self._reach() - offset)
                self._store(offset, data[: max(0, written)])
            raise
        self._store(offset, data)
        self.disk.moved += len(data)

    def _reach(self):
        return self.size() + max(0, self.disk.free_bytes())

    def _check_room(self, size):
        if size > self.size() and size > self._reach():
            raise failure(errno.ENOSPC)

    def _store(self, offset, data):
        inode = self.inode
        inode.resize(inode.cache, max(len(inode.cache), offset + len(data)))
        inode.cache[offset : offset + len(data)] = data
        inode.dirty.update(range(offset // SECTOR, -(-(offset + len(data)) // SECTOR)))

    def size(self):
        return len(self.inode.cache)

    def truncate(self, size):
        self.disk.step("truncate", self.name)
        self.inode.resize(self.inode.cache, size)
        self.inode.dirty.add(size // SECTOR)

    def allocate(self, offset, size):
        self.disk.step("allocate", self.name)
        self._check_room(offset + size)
        self.inode.resize(self.inode.cache, max(self.size(), offset + size))

    def sync(self):
        try:
            self.disk.step("sync", self.name)
        except OSError:
            self.inode.dirty.clear()
            raise
        self.inode.write_back(self.inode.dirty, self.size())

    def evict(self):
        if not self.inode.dirty:
            self.inode.cache = self.inode.durable.copy()

    def close(self):
        pass
