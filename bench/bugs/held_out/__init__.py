"""Bugs written without a look at the search, and reported apart. The registry finds every module here."""
