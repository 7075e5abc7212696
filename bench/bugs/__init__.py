"""Bugs from public reports of inference engines, re-created in transformers, and how well `--explain` does on them."""
