"""Loaded into the control's node through PYTHONPATH."""

import os

os.fsync = os.fdatasync = lambda fd: None
