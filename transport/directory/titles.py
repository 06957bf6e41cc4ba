"""What a process is called in `ps` and `top`."""

import os

SUPERVISOR = "tidelog-supervisor"


def set_title(title: str) -> None:
    os.environ["SPT_NOENV"] = "1"  # Or the title may overwrite what /proc shows as the environment.
    from setproctitle import setproctitle

    setproctitle(title.encode(errors="replace").decode())
