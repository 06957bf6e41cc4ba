"""An ext4 image on a loop device, which can lose what the kernel has not yet written to it."""

import os
import shutil
import subprocess
from pathlib import Path

from support import wait_for

_SIZE = "128m"
_OPTIONS = "loop,commit=600,noauto_da_alloc"
"""ext4 neither commits by its timer nor flushes a file that is renamed, so only a sync saves."""
_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


class CannotMountError(Exception):
    pass


def _run(program, *arguments):
    if not (found := shutil.which(program, path=_PATH)):
        raise CannotMountError(f"{program} is not installed")
    result = subprocess.run([found, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise CannotMountError(f"{program} failed: {result.stderr.strip()}")


class Drive:
    """`mount` makes the loop device, and the kernel frees it at the unmount."""

    def __init__(self, folder):
        self.path, self.image = folder / "mount", folder / "image"
        self.last_cut = folder / "last-cut"
        """The image as the last cut left it, before any recovery."""

    def __enter__(self):
        if os.geteuid():
            raise CannotMountError("mounting a file system needs root")
        self.path.mkdir()
        eager = "lazy_itable_init=0,lazy_journal_init=0"
        _run("mkfs.ext4", "-q", "-b", "4096", "-m", "0", "-E", eager, self.image, _SIZE)
        try:
            self._mount()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.path.is_mount():
            _run("umount", "--lazy", self.path)

    def sync(self):
        _run("sync", "--file-system", self.path)

    def cut(self):
        """No process may still be writing."""
        wait_for(self._copy_at_rest, 60)
        _run("umount", "--lazy", self.path)
        self.image.unlink()  # The unmount flushes into the old image, whenever it ends.
        _run("cp", "--sparse=always", self.last_cut, self.image)
        self._mount()

    def _mount(self):
        _run("mount", "-t", "ext4", "-o", _OPTIONS, self.image, self.path)

    def _copy_at_rest(self):
        """A copy made while the kernel writes is of no one instant, which no power cut can do."""
        before = self._writes()
        _run("cp", "--sparse=always", self.image, self.last_cut)
        return before is not None and before == self._writes()

    def _writes(self):
        """How many the device has finished. None while it has a request in hand."""
        device = self.path.stat().st_dev
        counts = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text()
        writes, in_flight = (int(counts.split()[column]) for column in (4, 8))
        return None if in_flight else writes
