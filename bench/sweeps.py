"""Runs the tests marked `sweep`, which would take CI too long. Arguments go to pytest."""

import os
import sys

import pytest

if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.exit(pytest.main(["-m", "sweep", "--numprocesses", "auto", "--maxprocesses", "4", *sys.argv[1:]]))
