"""Measures how often `compare` and `probe --explain` are right, on ports whose bugs are known."""
