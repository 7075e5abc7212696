"""Finds where a ported vision-language model leaves its reference."""
