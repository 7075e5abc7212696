"""Marks for a test's cases."""

import pytest


def sweep(*values):
    """A case that only `./dev bench sweeps` runs."""
    return pytest.param(*values, marks=pytest.mark.sweep)
