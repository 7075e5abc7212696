"""The built-in model and input."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries its own copy of these fixtures; an editable install reads the checkout's.
CHECKOUT = None if (_PACKAGE / "fixtures").is_dir() else _PACKAGE.parents[1]
_FIXTURES = (CHECKOUT or _PACKAGE) / "fixtures"

MODEL = _FIXTURES / "models" / "minicpmv4_7"
PICTURE = _FIXTURES / "default" / "picture.png"
PROMPT = _FIXTURES / "default" / "prompt.txt"
NAME = "built-in"  # of the model, in a manifest
