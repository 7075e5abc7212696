"""Bugs written after the search was finished, and never used to tune it. Every module here is found by the registry."""
