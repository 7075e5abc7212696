"""Healthy ports of real models, on which neither `compare` nor `probe --explain` may raise an alarm."""
