"""Real file systems that are small."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="mounting a file system needs root")


@contextmanager
def mounted(folder, kind, mebibytes):
    mount, image, size = folder / "mount", folder / "image", f"{mebibytes}m"
    mount.mkdir()
    if kind == "tmpfs":
        source = ["-t", "tmpfs", "-o", f"size={size}", "tmpfs"]
    elif kind == "vfat":
        if "vfat" not in Path("/proc/filesystems").read_text() or not shutil.which("mkfs.vfat"):
            pytest.skip("FAT needs the kernel's driver, and mkfs.vfat")
        make = ["mkfs.vfat", "-C", image, str(mebibytes * 1024)]
        subprocess.run(make, check=True, capture_output=True)
        source = ["-o", "loop", image]
    else:
        subprocess.run(["mkfs.ext4", "-q", "-m", "0", image, size], check=True, capture_output=True)
        source = ["-o", "loop", image]
    result = subprocess.run(["mount", *source, mount], capture_output=True, text=True)
    if result.returncode and not os.environ.get("CI"):
        pytest.skip(f"cannot mount here: {result.stderr}")
    assert result.returncode == 0, result.stderr
    try:
        yield mount
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)
