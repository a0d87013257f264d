"""`load`: opens what gradtap saved."""

import os

from gradtap._output import files
from gradtap._trace import Trace


def load(path: str | os.PathLike[str]) -> Trace:
    """Open a saved trace, with no model at hand. Nothing in the file is run as code."""
    return Trace(files.load_trace(path), None)
