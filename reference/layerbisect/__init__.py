"""Writes layerbisect dumps from Python. Importing this package needs only NumPy."""

from ._folder import DumpError
from ._version import __version__
from ._writer import Writer

__all__ = ["DumpError", "Writer", "__version__"]
