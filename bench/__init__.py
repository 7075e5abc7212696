"""Measures speed, memory and accuracy: `./dev bench`."""
