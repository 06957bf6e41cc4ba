"""`tidelog publish --file`: each row of a file becomes one event, in constant memory."""

from .options import Options
from .run import Summary, import_file

__all__ = ["Options", "Summary", "import_file"]
