"""Bugs written after the search was first finished, and reported apart. The registry finds every module here."""
